"""Running jobs on local or Dask workers, with each series preprocessed only once."""

import shutil
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from pebble import ProcessExpired

from daemon.config.routes import DEFAULT_WORKFLOW, Route
from daemon.config.schema import SupervisionConfig, WorkersConfig
from daemon.domain.job import Job, JobResult, SeriesInput
from daemon.workers.dask_workers import DaskWorkers
from daemon.workers.errors import CaseFailedError, WorkerInternalError, WorkerLostError
from daemon.workers.local_workers import LocalWorkers
from daemon.workers.tasks import WorkerPlan
from daemon.workflows.registry import get_workflow
from pipeline.core.errors import InvalidInputError

_MAX_CACHE_BYTES = 2e9
_DEFAULT_STALL_SECONDS = SupervisionConfig().stall_timeout.total_seconds()
_TASK_MODULE = "daemon.workers.tasks"


class Executor(Protocol):
    """Runs functions in other processes."""

    def submit_task(self, reference: str, *arguments: Any) -> Future[Any]:
        """Queue a call of the function "module:name"."""

    def restart_if_broken(self) -> None:
        """Replace workers that have died or stalled. Called regularly while a result is awaited."""

    def check_health(self, on_progress: Callable[[], None], stopping: threading.Event) -> None:
        """Raise `ServiceError` or `DependencyError` if no task can run. `on_progress` is called while waiting."""

    def get_failure_reason(self) -> str:
        """Return why the workers last stopped."""

    def close(self) -> None:
        """Release the workers."""


def _create_worker_plan(routes: Sequence[Route], warm_up: bool) -> WorkerPlan:
    names = {route.workflow for route in routes} or {DEFAULT_WORKFLOW}
    warm_up_routes = routes if warm_up else ()
    return [(get_workflow(name), [route for route in warm_up_routes if route.workflow == name]) for name in names]


class WorkerPool:
    """Workers for `routes`. The newest preprocessed series are kept in `cache_directory`."""

    def __init__(
        self,
        settings: WorkersConfig,
        cache_directory: Path,
        routes: Sequence[Route] = (),
        *,
        warm_up: bool = False,
        stall_seconds: float = _DEFAULT_STALL_SECONDS,
    ) -> None:
        self.is_healthy = True
        self._settings = settings
        self._cache_directory = cache_directory
        self._lock = threading.Lock()
        self._cache_futures: dict[Path, Future[None]] = {}  # least recently used first
        cache_directory.mkdir(parents=True, exist_ok=True)
        self._executor: Executor
        if settings.dask:
            self._executor = DaskWorkers(settings, cache_directory, any(route.is_high_priority for route in routes))
        else:
            self._executor = LocalWorkers(settings, _create_worker_plan(routes, warm_up), stall_seconds)
        self._executor.restart_if_broken()  # starts the local processes

    def check_health(self, on_progress: Callable[[], None], stopping: threading.Event) -> None:
        """Update `is_healthy`. Raises `ServiceError` or `DependencyError` with the cause."""
        try:
            self._executor.check_health(on_progress, stopping)
        except Exception:
            self.is_healthy = False
            raise
        self.is_healthy = True

    def submit_task(self, reference: str, *arguments: Any) -> Future[Any]:
        """Queue a call of the function "module:name". Get its result with `wait_for_result`."""
        return self._executor.submit_task(reference, *arguments)

    def wait_for_result(self, future: Future[Any]) -> Any:
        """Wait for a task, whose executor enforces the timeouts."""
        while not wait([future], timeout=0.5).done:
            self._executor.restart_if_broken()
        return future.result()

    def _get_cache_path(self, route: Route, series_input: SeriesInput) -> Path:
        return self._cache_directory / f"{route.workflow}-{series_input.fingerprint}.prepared"

    def _trim_cache(self) -> None:
        """Delete the oldest files beyond the size limit. Those of running cases are among the newest, which stay.

        The cache is never larger than the free space, so that it gives way to results on a full disk.
        """
        max_bytes = _MAX_CACHE_BYTES
        with suppress(FileNotFoundError):
            max_bytes = min(max_bytes, shutil.disk_usage(self._cache_directory).free)
        protected_count = 2 * self._settings.count + 3
        total_bytes = 0
        for index, (path, future) in enumerate(reversed(list(self._cache_futures.items()))):
            file_bytes = 0
            with suppress(FileNotFoundError):
                file_bytes = path.stat().st_size
            total_bytes += file_bytes
            if index >= protected_count and future.done() and (total_bytes > max_bytes or not file_bytes):
                del self._cache_futures[path]
                path.unlink(missing_ok=True)

    def prepare_series(self, route: Route, series_input: SeriesInput) -> Future[None]:
        """Start preprocessing a series, unless that is done or in progress."""
        path = self._get_cache_path(route, series_input)
        with self._lock:
            future = self._cache_futures.pop(path, None)
            if future is None or (future.done() and not path.exists()):
                workflow = get_workflow(route.workflow)
                future = self.submit_task(f"{_TASK_MODULE}:prepare_series", workflow, series_input, path)
            self._cache_futures[path] = future
            self._trim_cache()
            return future

    def run_job_task(self, job: Job, reference: str, *arguments: Any) -> Any:
        """Preprocess the series of `job`, then call `reference` with their cache paths, `job` and `arguments`.

        Blocks until the task has ended. Raises `CaseFailedError`.
        """
        try:
            for future in [self.prepare_series(job.route, series_input) for series_input in job.inputs.values()]:
                self.wait_for_result(future)
            cache_paths = {role: self._get_cache_path(job.route, item) for role, item in job.inputs.items()}
            return self.wait_for_result(self.submit_task(reference, cache_paths, job, *arguments))
        except (InvalidInputError, WorkerInternalError) as error:
            raise CaseFailedError(str(error), is_retryable=False) from None
        except WorkerLostError as error:
            reason = str(error)
        except TimeoutError:
            reason = f"the worker took more than {self._settings.timeout.total_seconds():g} s and was replaced"
        except ProcessExpired as error:
            reason = f"the worker died (exit code {error.exitcode}) and was replaced"
        except MemoryError:
            reason = "the worker ran out of memory"
        except OSError as error:
            reason = f"the worker could not read or write a file: {error.strerror or 'the disk may be full'}"
        except RuntimeError:
            reason = self._executor.get_failure_reason()
        raise CaseFailedError(reason, is_retryable=True)

    def process_job(self, job: Job) -> JobResult:
        """Compute a case. Raises `CaseFailedError`."""
        return self.run_job_task(job, f"{_TASK_MODULE}:process_job", get_workflow(job.route.workflow))

    def write_report(self, job: Job, *, keep_view: bool) -> None:
        """Write the report of a computed case and, with `keep_view`, its viewer files. Raises `CaseFailedError`."""
        self.run_job_task(job, f"{_TASK_MODULE}:write_job_report", get_workflow(job.route.workflow), keep_view)

    def close(self) -> None:
        """Release the workers."""
        self._executor.close()
