"""Loading networks in a worker. TensorFlow is imported only when a route runs one."""

import os
import sys
from importlib import import_module
from pathlib import Path

from daemon.config.routes import Route
from pipeline.learning.model_file import Model, load_model

_STDERR_DESCRIPTOR = 2


def load_route_model(route: Route) -> Model | None:
    """Read the model of `route` again, so that a replaced file is never used under its old name."""
    return load_model(route.model_path, route.task) if route.model_path else None


def import_tensorflow() -> None:
    """Import TensorFlow without the notices that it writes to standard error, which would break the JSON log."""
    if "tensorflow" in sys.modules:
        return
    import_module("pipeline.learning")  # sets the environment variables that TensorFlow reads
    with os.fdopen(os.dup(_STDERR_DESCRIPTOR), "wb") as original_stderr, Path(os.devnull).open("wb") as null_device:
        os.dup2(null_device.fileno(), _STDERR_DESCRIPTOR)
        try:
            import_module("tensorflow")
        finally:
            os.dup2(original_stderr.fileno(), _STDERR_DESCRIPTOR)
