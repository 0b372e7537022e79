"""The functions that run in a worker process. They import the numerical libraries, which the node does not."""

import gc
import multiprocessing
import os
import secrets
import signal
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from daemon.config.routes import Role, Route
from daemon.domain.job import Job, JobResult, SeriesInput
from daemon.system.filesystem import delete_directory, is_present
from daemon.system.logs import format_exception_location, silence_library_logs
from daemon.workers.errors import WorkerInternalError
from daemon.workflows.protocol import AnyWorkflow
from pipeline.core.errors import InvalidInputError

_HEARTBEAT_INTERVAL_SECONDS = 0.5
_MAX_ERROR_LENGTH = 300

# The workflows that a worker loads, each with the routes to warm up.
type WorkerPlan = Sequence[tuple[AnyWorkflow, Sequence[Route]]]


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _send_heartbeats(connection: Connection) -> None:
    with suppress(OSError):  # the pool was closed
        while True:
            connection.send((os.getpid(), None))
            time.sleep(_HEARTBEAT_INTERVAL_SECONDS)


@cache
def configure_process() -> None:
    """Set up logging and threading, once in each worker."""
    silence_library_logs()
    import_module("scipy.linalg")
    # BLAS threads would only compete with those of numba, and their sums would depend on their number.
    import_module("threadpoolctl").threadpool_limits(1, "blas")


def _load_workflows(plan: WorkerPlan) -> None:
    configure_process()
    import_module("daemon.workflows.processing")
    for workflow, routes in plan:
        for module_name in workflow.worker_modules:
            import_module(module_name)
        for route in {route.model_path: route for route in routes}.values():
            import_module("daemon.reporting.report")
            with suppress(InvalidInputError):  # the first case of the route reports what is wrong with its model
                workflow.run_warm_up(route)
            gc.collect()
    gc.freeze()  # otherwise each full collection traverses the libraries, which takes a tenth of a second


def initialize_worker(plan: WorkerPlan, connection: Connection) -> None:
    """Initialize a local worker. `connection` carries (process ID, startup error or None) to the parent."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    threading.Thread(target=_send_heartbeats, args=[connection], daemon=True).start()
    try:
        _load_workflows(plan)
    except Exception as error:
        # No patient data have been read, so the text of the error may be shown.
        connection.send((os.getpid(), f"{type(error).__name__}: {error}"[:_MAX_ERROR_LENGTH]))
        os._exit(1)


def call_function(reference: str, *arguments: Any) -> Any:
    """Call the function that `reference` names as "module:name", so that the caller need not import it."""
    module_name, function_name = reference.split(":")
    try:
        return getattr(import_module(module_name), function_name)(*arguments)
    except InvalidInputError, MemoryError, OSError:
        raise
    except Exception as error:
        raise WorkerInternalError(format_exception_location(error)) from None


def prepare_series(workflow: AnyWorkflow, series_input: SeriesInput, cache_path: Path) -> None:
    """Read and preprocess a series into the file `cache_path`."""
    import joblib

    try:
        prepared = workflow.prepare_series(series_input)
    except InvalidInputError as error:
        raise InvalidInputError(f"{series_input.label}: {error}") from None
    partial_path = cache_path.with_name(f"{cache_path.name}.{secrets.token_hex(4)}")
    try:
        joblib.dump(prepared, partial_path)
        partial_path.rename(cache_path)
    finally:
        partial_path.unlink(missing_ok=True)
    if not is_present(series_input.instances[0].path):  # the patient was purged meanwhile
        cache_path.unlink(missing_ok=True)


def load_prepared_series(cache_paths: Mapping[Role, Path]) -> dict[Role, Any]:
    """Load the results of `prepare_series`, with their arrays memory-mapped."""
    import joblib

    return {role: joblib.load(path, mmap_mode="c") for role, path in cache_paths.items()}


def process_job(cache_paths: Mapping[Role, Path], job: Job, workflow: AnyWorkflow) -> JobResult:
    """Compute a case into a new output directory."""
    from daemon.workflows.processing import process_case

    delete_directory(job.output_directory)  # Dask runs the task of a lost worker again
    job.output_directory.mkdir(parents=True)
    return process_case(workflow, load_prepared_series(cache_paths), job)


def write_job_report(cache_paths: Mapping[Role, Path], job: Job, workflow: AnyWorkflow, keep_view: bool) -> None:
    """Write the report of a case that `process_job` has computed."""
    from daemon.workflows.processing import write_report

    write_report(workflow, load_prepared_series(cache_paths), job, keep_view)
