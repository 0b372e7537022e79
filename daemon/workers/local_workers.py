"""Worker processes on this machine, which stay warm and can be killed one by one."""

import multiprocessing
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import suppress
from typing import Any

from pebble import ProcessPool

from daemon.config.schema import WorkersConfig
from daemon.system.errors import ServiceError
from daemon.system.logs import logger
from daemon.workers.tasks import WorkerPlan, call_function, initialize_worker

# A start may compile every kernel, so it gets this multiple of the stall timeout.
_START_TIMEOUT_FACTOR = 5
_CLOSE_TIMEOUT_SECONDS = 10
_LOG_FIELDS = {"event": "fault", "part": "workers"}


class LocalWorkers:
    """An `Executor` over a pebble pool."""

    def __init__(self, settings: WorkersConfig, plan: WorkerPlan, stall_seconds: float) -> None:
        self._settings = settings
        self._plan = plan
        self._stall_seconds = stall_seconds
        self._lock = threading.RLock()
        self._is_closed = False
        self._unfinished_futures: set[Future[Any]] = set()
        self._heartbeat_reader, self._heartbeat_writer = multiprocessing.Pipe(duplex=False)
        self._heartbeat_times: dict[int, float] = {}
        self._progress_time = time.monotonic()
        self._startup_error: str | None = None
        self._pool = self._create_pool()

    def _create_pool(self) -> ProcessPool:
        # A fork after numba has started its threads kills the child.
        context: Any = multiprocessing.get_context("spawn")
        arguments = [self._plan, self._heartbeat_writer]
        return ProcessPool(self._settings.count, initializer=initialize_worker, initargs=arguments, context=context)

    def _stop_pool(self, reason: str) -> threading.Thread:
        """Join the pool in a thread of its own, since a broken pool can wait for ever for a worker that is gone."""
        self._pool.stop()
        thread = threading.Thread(target=self._pool.join, daemon=True)
        thread.start()
        for future in list(self._unfinished_futures):
            with suppress(InvalidStateError):
                future.set_exception(RuntimeError(reason))
        return thread

    def _read_heartbeats(self) -> None:
        while self._heartbeat_reader.poll():
            process_id, startup_error = self._heartbeat_reader.recv()
            self._heartbeat_times[process_id] = time.monotonic()
            self._startup_error = startup_error or self._startup_error

    def _kill_stalled_workers(self) -> None:
        self._read_heartbeats()
        for process_id, heartbeat_time in list(self._heartbeat_times.items()):
            if time.monotonic() - heartbeat_time <= self._stall_seconds:
                continue
            del self._heartbeat_times[process_id]
            for process in multiprocessing.active_children():
                if process.pid == process_id:
                    message = f"worker {process_id} sent no heartbeat for {self._stall_seconds:g} s and is killed"
                    logger.error(message, extra=_LOG_FIELDS)
                    process.kill()

    def _record_progress(self, future: Future[Any]) -> None:
        self._unfinished_futures.discard(future)
        self._progress_time = time.monotonic()

    def restart_if_broken(self) -> None:
        """Replace the pool if needed: pebble stops when a worker dies outside a task, and times out no queued task."""
        with self._lock:
            if self._is_closed:
                return
            self._kill_stalled_workers()
            futures = list(self._unfinished_futures)
            if not futures or any(future.running() for future in futures):
                self._progress_time = time.monotonic()
            start_seconds = _START_TIMEOUT_FACTOR * self._stall_seconds
            if not self._pool.active:
                logger.error("a worker exited outside a task; the pool is restarted", extra=_LOG_FIELDS)
                self._stop_pool("a worker process exited")
            elif time.monotonic() - self._progress_time > start_seconds:
                self._startup_error = f"no worker accepted a task within {start_seconds:g} s"
                self._stop_pool(self._startup_error)
            else:
                return
            self._pool = self._create_pool()

    def submit_task(self, reference: str, *arguments: Any) -> Future[Any]:
        """Queue a call of the function "module:name", which is killed after `workers.timeout`."""
        with self._lock:
            self.restart_if_broken()
            timeout_seconds = self._settings.timeout.total_seconds()
            future = self._pool.schedule(call_function, [reference, *arguments], timeout=timeout_seconds)
            self._unfinished_futures.add(future)
            future.add_done_callback(self._record_progress)
            return future

    def check_health(self, on_progress: Callable[[], None], stopping: threading.Event) -> None:
        """Run an empty task, behind any that are queued. Raises `ServiceError`."""
        probe = self.submit_task("builtins:int")
        while not wait([probe], timeout=0.25).done:
            if stopping.is_set():
                return
            on_progress()
            self.restart_if_broken()
        if probe.exception() is not None:
            raise ServiceError(self.get_failure_reason())
        self._startup_error = None

    def get_failure_reason(self) -> str:
        """Return why the pool last stopped."""
        with self._lock:
            self._read_heartbeats()
        if self._startup_error:
            return f"the workers cannot start: {self._startup_error}"
        return "a worker process exited while it was starting or idle"

    def close(self) -> None:
        """Stop the workers, and fail the unfinished tasks."""
        with self._lock:
            self._is_closed = True
            self._stop_pool("the pool was closed").join(_CLOSE_TIMEOUT_SECONDS)
