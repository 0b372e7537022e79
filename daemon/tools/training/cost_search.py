"""Random search over the parameters of the ultrasound's cost function, on cases with known landmarks."""

import json
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from daemon.config.routes import Route
from daemon.config.schema import Config
from daemon.domain.candidate import CaseCandidate
from daemon.domain.enums import CaseState
from daemon.domain.job import NewJob
from daemon.matching.matcher import match_series
from daemon.reporting.csv_files import LANDMARKS_FILE, read_landmarks, write_table
from daemon.system.filesystem import is_present
from daemon.system.hashing import compute_fingerprint
from daemon.tools.directory_scan import scan_directories
from daemon.tools.training.dataset import FIRST_TRAINING_PHANTOM_SEED
from daemon.tools.training.run_environment import (
    SWEEP_TABLE_FILE,
    TRIALS_DIRECTORY_NAME,
    WORK_DIRECTORY_NAME,
    MessageCallback,
    get_concurrent_task_count,
    get_liver_route,
    init_work_directory,
    open_training_pool,
    save_trial_result,
)
from daemon.workers.pool import WorkerPool
from pipeline.core.errors import InvalidInputError
from pipeline.liver.settings import PARAMETER_RANGES, SearchSettings

# The directory of a patient, or the seed of a phantom.
type _Case = Path | int

# Errors are clipped here, since all larger ones equally mean a failed registration.
_MAX_ERROR_MM = 30.0
_MIN_CASE_COUNT = 2
_SETTINGS_SEED = 0
_PARAMETER_DECIMALS = 3
# These are taken from the route and are not varied.
_SEARCH_SIZE_FIELDS = {"sample_count", "population_size", "generation_count", "restart_count", "learning_period"}
_TRIAL_MODULE = "daemon.tools.training.cost_trial"


def _generate_trial_settings(
    route_settings: SearchSettings, cost_names: Sequence[str], trial_count: int
) -> Iterator[SearchSettings]:
    """Generate the default settings of each cost function, followed by `trial_count` random ones."""
    rng = np.random.default_rng(_SETTINGS_SEED)
    search_size = route_settings.model_dump(include=_SEARCH_SIZE_FIELDS)
    for cost_name in cost_names:
        defaults = SearchSettings.model_validate(search_size | {"cost": cost_name})
        yield defaults
        for _ in range(trial_count):
            parameters = {
                name: round(rng.uniform(low, high), _PARAMETER_DECIMALS)
                for name, (low, high) in PARAMETER_RANGES[defaults.cost].items()
            }
            yield defaults.model_copy(update=parameters)


def _match_single_case(directory: Path, route: Route) -> CaseCandidate:
    patients = scan_directories([directory]).patients.values()
    candidates = [candidate for series in patients for candidate in match_series(series, [route]).candidates]
    if len(candidates) != 1 or candidates[0].state is not CaseState.QUEUED:
        reasons = "; ".join(candidate.reason for candidate in candidates) or "no CT was found"
        raise InvalidInputError(f"{directory} must contain one CT with a liver contour and one ultrasound ({reasons})")
    return candidates[0]


def _evaluate_case(
    pool: WorkerPool, case: _Case, route: Route, trial_settings: Sequence[SearchSettings], work_directory: Path
) -> Any:
    if isinstance(case, int):
        return pool.wait_for_result(pool.submit_task(f"{_TRIAL_MODULE}:evaluate_phantom", case, route, trial_settings))
    landmarks = read_landmarks(case / LANDMARKS_FILE)
    job = NewJob.from_candidate(_match_single_case(case, route), work_directory)
    return pool.run_job_task(job, f"{_TRIAL_MODULE}:evaluate_patient", landmarks, trial_settings)


def _compute_leave_one_out_error(errors_mm: np.ndarray) -> float:
    """Average each case's error under the settings that are best on the other cases. `errors_mm` is (settings, cases).

    This estimates the error of the best settings on new cases.
    """
    held_out_errors_mm = []
    for case_index in range(errors_mm.shape[1]):
        best_index = np.delete(errors_mm, case_index, axis=1).mean(axis=1).argmin()
        held_out_errors_mm.append(errors_mm[best_index, case_index])
    return float(np.mean(held_out_errors_mm))


def _create_row(settings: SearchSettings, search_errors_mm: np.ndarray, final_errors_mm: np.ndarray) -> dict[str, Any]:
    return {
        "cost": settings.cost.value,
        "search_error_mm": round(float(search_errors_mm.mean()), 2),
        "final_error_mm": round(float(final_errors_mm.mean()), 2),
        **settings.model_dump(include=set(PARAMETER_RANGES[settings.cost])),
    }


def search_cost_parameters(
    case_directories: Sequence[Path],
    output_directory: Path,
    *,
    phantom_count: int,
    cost_names: Sequence[str],
    trial_count: int,
    node_config: Config | None,
    print_message: MessageCallback,
) -> list[dict[str, Any]]:
    """Evaluate random settings on every case, write `sweep.csv`, and return its rows, lowest search error first.

    Cases whose results are already in `output_directory` are not repeated.
    """
    route = get_liver_route(node_config)
    trial_settings = list(_generate_trial_settings(route.search, cost_names, trial_count))
    # The segmentation network was not trained on these phantoms.
    phantom_seeds = range(FIRST_TRAINING_PHANTOM_SEED - phantom_count, FIRST_TRAINING_PHANTOM_SEED)
    cases: list[_Case] = [*(directory.resolve() for directory in case_directories), *phantom_seeds]
    if len(cases) < _MIN_CASE_COUNT:
        raise InvalidInputError(
            f"at least {_MIN_CASE_COUNT} cases or phantoms are required, but {len(cases)} were given; "
            "add case directories or use --phantoms"
        )

    work_directory = output_directory / WORK_DIRECTORY_NAME
    trials_directory = output_directory / TRIALS_DIRECTORY_NAME
    plan = {"settings": [settings.model_dump() for settings in trial_settings], "model": str(route.model_path)}
    init_work_directory(trials_directory, plan)
    result_paths = {case: trials_directory / f"{compute_fingerprint([str(case)])}.json" for case in cases}
    pending_cases = [case for case, path in result_paths.items() if not is_present(path)]
    with (
        open_training_pool(node_config, work_directory) as pool,
        ThreadPoolExecutor(get_concurrent_task_count(node_config)) as executor,
    ):

        def run_case(case: _Case) -> None:
            errors = _evaluate_case(pool, case, route, trial_settings, work_directory)
            save_trial_result(errors, result_paths[case], work_directory)

        for case_number, _ in enumerate(executor.map(run_case, pending_cases), 1):
            print_message(f"case {case_number} finished")
    shutil.rmtree(work_directory)

    errors_by_case_mm = np.array([json.loads(path.read_text()) for path in result_paths.values()])
    # Each has shape (settings, cases).
    search_errors_mm, final_errors_mm = errors_by_case_mm.clip(0, _MAX_ERROR_MM).T
    expected_error_mm = _compute_leave_one_out_error(search_errors_mm)
    print_message(f"cross-validated error of the best settings before refinement: {expected_error_mm:.1f} mm")
    rows = list(map(_create_row, trial_settings, search_errors_mm, final_errors_mm))
    rows.sort(key=lambda row: row["search_error_mm"])
    write_table(rows, output_directory / SWEEP_TABLE_FILE)
    return rows
