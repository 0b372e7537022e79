"""The node's service threads, and the supervisor that restarts them or ends the process."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from daemon.config.schema import SupervisionConfig
from daemon.system.errors import DependencyError, ServiceError
from daemon.system.logs import format_exception_location, logger

# A failure is reported only after this many consecutive attempts, however long they took.
MIN_FAILURE_COUNT = 3
_RETRY_SECONDS = 1.0


class NodeFailureError(Exception):
    """A service keeps failing, so the process must exit."""


class _ThreadReplaced(BaseException):
    """Unwinds a stalled thread that resumes after another has taken over its service."""


class _ServiceThread(threading.Thread):
    def __init__(self, name: str, target: Callable[[], None]) -> None:
        super().__init__(name=name, target=target, daemon=True)
        self.is_replaced = False
        self.heartbeat_time = time.monotonic()
        self.exit_reason = "the thread ended"


def raise_if_replaced() -> None:
    """Stop the current thread if it was replaced, so that two threads never act for one service."""
    thread = threading.current_thread()
    if isinstance(thread, _ServiceThread) and thread.is_replaced:
        raise _ThreadReplaced


def send_heartbeat() -> None:
    """Tell the supervisor that the current thread makes progress within a long poll."""
    thread = threading.current_thread()
    if isinstance(thread, _ServiceThread):
        thread.heartbeat_time = time.monotonic()
    raise_if_replaced()


@dataclass(frozen=True)
class Failure:
    """An uninterrupted sequence of failed attempts. An external failure is that of a dependency, such as the disk."""

    message: str
    is_external: bool
    start_time: float
    attempt_count: int


class PollingService:
    """Calls `poll_once` in a thread: again immediately if it returns true, otherwise after `poll_interval_seconds`.

    `get_blocking_seconds` gives the time for which a poll may legitimately block, such as a network timeout.
    Setting `wakeup` ends the current interval.
    """

    def __init__(
        self,
        name: str,
        poll_once: Callable[[], object],
        poll_interval_seconds: float,
        get_blocking_seconds: Callable[[], float] = lambda: 0.0,
    ) -> None:
        self.name = name
        self.wakeup = threading.Event()
        self.failure: Failure | None = None
        self._poll_once = poll_once
        self._poll_interval_seconds = poll_interval_seconds
        self._get_blocking_seconds = get_blocking_seconds
        self.stopping = threading.Event()

    def start_thread(self) -> None:
        """Start polling in a new thread."""
        thread = _ServiceThread(self.name, lambda: self._run_thread(thread))
        thread.start()
        self._thread = thread

    def request_stop(self) -> None:
        """Make the thread end after its current poll."""
        self.stopping.set()
        self.wakeup.set()

    def join_thread(self, deadline: float) -> None:
        """Wait for the thread to end, at most until `time.monotonic` reaches `deadline`."""
        self._thread.join(max(deadline - time.monotonic(), 0))

    def _record_failure(self, message: str, *, is_external: bool = False) -> None:
        previous = self.failure
        if previous is None or previous.message != message:
            logger.error(message, extra={"event": "fault", "part": self.name})
        if previous is None or previous.is_external != is_external:
            self.failure = Failure(message, is_external, time.monotonic(), 1)
        else:
            self.failure = Failure(message, is_external, previous.start_time, previous.attempt_count + 1)

    def _poll_and_wait(self, thread: _ServiceThread) -> None:
        self.wakeup.clear()
        send_heartbeat()
        try:
            has_more_work = self._poll_once()
            raise_if_replaced()
        except Exception as error:
            raise_if_replaced()
            has_safe_message = isinstance(error, DependencyError | ServiceError)  # others may quote patient data
            message = str(error) if has_safe_message else format_exception_location(error)
            self._record_failure(message, is_external=isinstance(error, DependencyError))
            wait_seconds = _RETRY_SECONDS
            interrupt = self.stopping  # a wakeup must not shorten the retry interval
        else:
            if self.failure:
                logger.info("the service has recovered", extra={"event": "recovered", "part": self.name})
            self.failure = None
            wait_seconds = 0 if has_more_work else self._poll_interval_seconds
            interrupt = self.wakeup
        thread.heartbeat_time = time.monotonic() + wait_seconds
        if wait_seconds and not self.stopping.is_set():
            interrupt.wait(wait_seconds)

    def _run_thread(self, thread: _ServiceThread) -> None:
        try:
            while not self.stopping.is_set():
                self._poll_and_wait(thread)
        except BaseException as error:
            thread.exit_reason = f"the thread ended with {format_exception_location(error)}"

    def get_thread_problem(self, stall_seconds: float) -> str | None:
        """Return why the thread must be restarted, or None."""
        if self.stopping.is_set():
            return None
        if not self._thread.is_alive():
            return self._thread.exit_reason
        timeout_seconds = stall_seconds + self._get_blocking_seconds()
        if time.monotonic() - self._thread.heartbeat_time > timeout_seconds:
            return f"the thread made no progress for {timeout_seconds:g} s"
        return None

    def restart_thread(self, problem: str) -> None:
        """Start a new thread. A stalled one cannot be killed; it ends at its next heartbeat or database access."""
        self._thread.is_replaced = True
        self._record_failure(problem)
        self.start_thread()


class Supervisor:
    """Restarts the threads of services and detects persistent failures.

    `on_persistent_failure` is called once for each failure that lasts longer than `failure_timeout`.
    """

    def __init__(
        self, get_settings: Callable[[], SupervisionConfig], on_persistent_failure: Callable[[str], None]
    ) -> None:
        self.services: dict[str, PollingService] = {}
        self._get_settings = get_settings
        self._on_persistent_failure = on_persistent_failure
        self._reported_start_times: dict[str, float] = {}

    def start_service(self, service: PollingService) -> None:
        """Start `service` and supervise it from now on."""
        service.start_thread()
        self.services[service.name] = service

    def get_problems(self) -> list[str]:
        """Return the cause for each service that is not working. Never blocks."""
        stall_seconds = self._get_settings().stall_timeout.total_seconds()
        problems = []
        for service in list(self.services.values()):
            failure = service.failure
            if thread_problem := service.get_thread_problem(stall_seconds):
                problems.append(f"{service.name}: {thread_problem}")
            elif failure and failure.message:
                problems.append(f"{service.name}: {failure.message}")
        return problems

    def check_services(self) -> None:
        """Restart dead and stalled threads. Raises `NodeFailureError` if restarting has not helped."""
        settings = self._get_settings()
        for service in list(self.services.values()):
            if problem := service.get_thread_problem(settings.stall_timeout.total_seconds()):
                service.restart_thread(problem)
            failure = service.failure
            if failure is None or failure.attempt_count < MIN_FAILURE_COUNT:
                continue
            duration_seconds = time.monotonic() - failure.start_time
            if duration_seconds < settings.failure_timeout.total_seconds():
                continue
            message = f"{service.name} has been failing for {duration_seconds:.0f} s: {failure.message}"
            if self._reported_start_times.get(service.name) != failure.start_time:
                self._reported_start_times[service.name] = failure.start_time
                self._on_persistent_failure(message)
            if not failure.is_external:
                raise NodeFailureError(message)
