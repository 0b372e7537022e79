"""Workers of a Dask cluster, which must have the images under the same paths as this process."""

import pickle
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from daemon.config.schema import WorkersConfig
from daemon.system.errors import DependencyError
from daemon.system.filesystem import is_present
from daemon.workers.errors import WorkerLostError
from daemon.workers.tasks import call_function, configure_process
from dicom_io.writers.series_metadata import SOFTWARE_VERSION
from pipeline.core.errors import InvalidInputError

_CONNECT_TIMEOUT_SECONDS = 3
_REQUEST_TIMEOUT_SECONDS = 5
# Each thread only waits for one task.
_THREADS_PER_WORKER = 4


def _run_task(expected_version: str, shared_directory: Path, task: bytes) -> tuple[Any, Exception | None]:
    """Return the result or the exception. Raising it would make Dask log the arguments, which name the patient."""
    try:
        if expected_version != SOFTWARE_VERSION:
            raise InvalidInputError(f"a Dask worker has regfuse {SOFTWARE_VERSION}, not {expected_version}")
        if not is_present(shared_directory):
            raise InvalidInputError(f"a Dask worker cannot access {shared_directory}; share it under this path")
        configure_process()
        return call_function(*pickle.loads(task)), None
    except Exception as error:
        return None, error


class DaskWorkers:
    """An `Executor` over a Dask client, which connects when it is first used."""

    def __init__(self, settings: WorkersConfig, shared_directory: Path, high_priority: bool) -> None:
        try:
            import distributed
        except ImportError:
            raise InvalidInputError('workers.dask needs the "dask" extra: pip install ".[dask]"') from None
        self._distributed = distributed
        self._settings = settings
        self._shared_directory = shared_directory
        self._priority = int(high_priority)
        self._client: Any = None
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._threads = ThreadPoolExecutor(_THREADS_PER_WORKER * settings.count, "dask")

    def _create_client(self) -> Any:
        tls = self._settings.tls
        assert tls is not None
        security = self._distributed.Security(
            require_encryption=True,
            tls_ca_file=str(tls.ca),
            tls_client_cert=str(tls.certificate),
            tls_client_key=str(tls.key),
        )
        return self._distributed.Client(
            self._settings.dask, security=security, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False
        )

    def _close_client(self) -> None:
        client = self._client
        self._client = None
        if client:
            with suppress(OSError):
                client.close(timeout=_REQUEST_TIMEOUT_SECONDS)

    def _get_client(self, deadline: float) -> Any:
        """Return a connected client, waiting until `deadline` for a scheduler that is down."""
        while not self._closed.is_set():
            with self._lock, suppress(OSError):
                if self._client is None or self._client.status != "running":
                    self._close_client()
                    self._client = self._create_client()
                return self._client
            if time.monotonic() > deadline:
                break
            self._closed.wait(1)
        raise WorkerLostError(self.get_failure_reason())

    def _run_remotely(self, task: bytes) -> Any:
        timeout_seconds = self._settings.timeout.total_seconds()
        client = self._get_client(time.monotonic() + timeout_seconds)
        key = f"regfuse-{secrets.token_hex(8)}"
        try:
            future = client.submit(
                _run_task, SOFTWARE_VERSION, self._shared_directory, task, key=key, priority=self._priority
            )
            value, error = future.result(timeout_seconds)
        except TimeoutError:
            future.cancel()
            raise WorkerLostError(f"no Dask worker finished the task within {timeout_seconds:g} s") from None
        except self._distributed.KilledWorker, CancelledError, OSError:
            raise WorkerLostError("the Dask workers of the task died, or the scheduler disconnected") from None
        if error:
            raise error
        return value

    def submit_task(self, reference: str, *arguments: Any) -> Future[Any]:
        """Queue a call of the function "module:name"."""
        return self._threads.submit(self._run_remotely, pickle.dumps((reference, *arguments)))

    def restart_if_broken(self) -> None:
        """Do nothing, because Dask's nannies replace its workers."""

    def check_health(self, on_progress: Callable[[], None], stopping: threading.Event) -> None:
        """Ask the scheduler for its workers. Raises `DependencyError`."""
        try:
            client = self._get_client(time.monotonic())
            thread_counts = client.sync(client.scheduler.ncores, callback_timeout=_REQUEST_TIMEOUT_SECONDS)
        except WorkerLostError, OSError, CancelledError, RuntimeError, AttributeError:  # the last two: closed meanwhile
            raise DependencyError(self.get_failure_reason()) from None
        if not thread_counts:
            raise DependencyError("the Dask scheduler has no workers")

    def get_failure_reason(self) -> str:
        """Return why there is no connection."""
        return "the Dask scheduler does not respond, or does not accept the certificate"

    def close(self) -> None:
        """Disconnect, and cancel the tasks that were not yet submitted."""
        self._closed.set()
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._close_client()
