"""The ways in which a task fails other than by its input. No message contains patient data."""


class WorkerInternalError(Exception):
    """A task raised an unexpected exception. The message gives its type and location."""


class WorkerLostError(Exception):
    """The workers could not be reached, or stopped before the task ended."""


class CaseFailedError(Exception):
    """A job failed. `is_retryable` is set if the cause may pass: a crash, a timeout, or lack of memory or disk."""

    def __init__(self, reason: str, is_retryable: bool) -> None:
        super().__init__(reason)
        self.is_retryable = is_retryable
