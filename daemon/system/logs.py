"""Logging. No line contains a patient's name or ID."""

import logging
import threading
import traceback
import warnings
from pathlib import Path
from typing import override

logger = logging.getLogger("regfuse")
_TRACEBACK_FRAME_COUNT = 4


def format_exception_location(error: BaseException) -> str:
    """Format the type of `error` and where it was raised, without its text, which may quote patient data."""
    frames = traceback.extract_tb(error.__traceback__)[-_TRACEBACK_FRAME_COUNT:]
    location = " < ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in reversed(frames))
    return f"internal error: {type(error).__name__} at {location}"


class _DicomExceptionHandler(logging.Handler):
    """Logs the exceptions that pynetdicom catches, such as those of event handlers, without their text."""

    @override
    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        is_socket_error = isinstance(error, OSError) and record.name in ("pynetdicom.dul", "pynetdicom.transport")
        if error is not None and not is_socket_error:
            logger.error(format_exception_location(error), extra={"event": "fault", "part": "DICOM association"})


def silence_library_logs() -> None:
    """Suppress the warnings and logs of libraries, which quote invalid values that may be patient names."""
    warnings.simplefilter("ignore")
    for name in ("pydicom", "highdicom", "httpx", "httpcore"):
        logging.getLogger(name).setLevel(logging.CRITICAL + 1)
    dicom_logger = logging.getLogger("pynetdicom")
    dicom_logger.setLevel(logging.ERROR)
    dicom_logger.handlers = [_DicomExceptionHandler()]
    dicom_logger.propagate = False


def _log_thread_exception(arguments: threading.ExceptHookArgs) -> None:
    if arguments.exc_value is not None:
        logger.error(format_exception_location(arguments.exc_value), extra={"event": "fault", "part": "thread"})


def configure_json_logging() -> None:
    """Log one JSON object per line to standard error."""
    from pythonjsonlogger.json import JsonFormatter

    handler = logging.StreamHandler()
    field_names = {"asctime": "time", "levelname": "level"}
    handler.setFormatter(JsonFormatter("{asctime}{levelname}{message}", style="{", rename_fields=field_names))
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=True)
    threading.excepthook = _log_thread_exception
    silence_library_logs()
