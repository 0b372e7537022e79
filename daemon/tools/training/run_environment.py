"""The work directory, the workers and the routes of a resumable training run or sweep."""

import json
import shutil
from collections.abc import Callable, Mapping
from contextlib import closing
from datetime import timedelta
from pathlib import Path
from typing import Any

from daemon.config.schema import Config, WorkersConfig
from daemon.system.filesystem import is_present
from daemon.workers.pool import WorkerPool
from daemon.workflows.liver.definition import DEFAULT_LIVER_ROUTE
from daemon.workflows.liver.settings import LiverRoute
from pipeline.core.errors import InvalidInputError

type MessageCallback = Callable[[str], None]

WORK_DIRECTORY_NAME = "work"
TRIALS_DIRECTORY_NAME = "trials"
SWEEP_TABLE_FILE = "sweep.csv"
_PLAN_FILE = "plan.json"
# One task can be a whole training run, which takes far longer than the timeout of a case.
_TASK_TIMEOUT = timedelta(days=30)


def init_work_directory(directory: Path, plan: Mapping[str, Any]) -> None:
    """Create `directory` and record the settings of the run, or verify that an interrupted run had the same `plan`."""
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    plan_path = directory / _PLAN_FILE
    plan_json = json.dumps(plan)
    if is_present(plan_path) and json.loads(plan_path.read_text()) != json.loads(plan_json):
        raise InvalidInputError(f"{directory} belongs to a run with different settings; delete it to start a new run")
    plan_path.write_text(plan_json)


def save_trial_result(result: Any, path: Path, work_directory: Path) -> None:
    """Write `result` as JSON atomically, so that an existing `path` always means a finished trial."""
    partial_path = work_directory / path.name
    partial_path.write_text(json.dumps(result))
    partial_path.replace(path)


def get_concurrent_task_count(config: Config | None) -> int:
    """Return the number of cases to submit to the workers at the same time."""
    return config.workers.count if config else 1


def open_training_pool(config: Config | None, work_directory: Path) -> closing[WorkerPool]:
    """Start the configured workers, with an empty cache in `work_directory`."""
    workers_config = config.workers if config else WorkersConfig()
    cache_directory = work_directory / "cache"
    shutil.rmtree(cache_directory, ignore_errors=True)
    return closing(WorkerPool(workers_config.model_copy(update={"timeout": _TASK_TIMEOUT}), cache_directory))


def get_liver_route(config: Config | None) -> LiverRoute:
    """Return the first liver-ultrasound route of `config`, or the default route."""
    routes = config.routes if config else ()
    return next((route for route in routes if isinstance(route, LiverRoute)), DEFAULT_LIVER_ROUTE)
