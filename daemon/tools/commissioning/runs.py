"""Running a route's phantom trials through a loopback node, and the site's own cases as a batch."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np

from daemon.config.routes import Route
from daemon.config.schema import Config
from daemon.domain.enums import CaseState
from daemon.domain.job import TRANSFORM_FILE
from daemon.reporting.csv_files import LANDMARKS_FILE, read_landmarks
from daemon.reporting.transform_files import load_transform
from daemon.system.filesystem import is_present
from daemon.tools.batch import BatchRunner
from daemon.tools.batch_results import BatchStatus
from daemon.tools.loopback import LoopbackEnvironment, start_loopback_environment
from daemon.workflows.networks import load_route_model
from daemon.workflows.registry import get_workflow
from daemon.workflows.trials import GROUND_TRUTH_DIRECTORY, MAX_TOLERANCE_MM, MEAN_TOLERANCE_MM, Measurement, Trial
from dicom_io.writers.series_metadata import SOFTWARE_VERSION
from pipeline.core.vectors import compute_norms
from pipeline.quality.checks import Verdict

# The subdirectory of a trial with its ground truth, which is not sent to the node.


@dataclass(frozen=True)
class TrialResult:
    """The result of a phantom trial or a site case. `verdict` is the gate's, or says that the gate was not reached."""

    name: str
    verdict: str
    reason: str
    measurements: Sequence[Measurement]
    expected_verdict: Verdict = Verdict.PASSED

    @property
    def passed(self) -> bool:
        """Whether the verdict is the expected one and every measurement is within its tolerance."""
        return self.verdict == self.expected_verdict and all(measurement.passed for measurement in self.measurements)


def get_commissioning_state(route: Route) -> dict[str, Any]:
    """Return the date, version, model and settings that later cases of the route are compared with."""
    model = load_route_model(route)
    return {
        "date": date.today().isoformat(),
        "version": SOFTWARE_VERSION,
        "model": model.name if model else None,
        "settings": route.get_settings(),
    }


def _run_trial(environment: LoopbackEnvironment, trial: Trial, directory: Path) -> TrialResult:
    """Write the inputs to `directory`, send them, and move what the mock TPS received to its `received`."""
    trial.write_inputs(directory)
    input_paths = [path for path in sorted(directory.rglob("*.dcm")) if path.parent.name != GROUND_TRUTH_DIRECTORY]
    case, received_paths = environment.run_case(input_paths)
    quality = environment.node.context.database.cases.get_quality_record(case.id)
    verdict = "failed" if case.state is CaseState.FAILED else quality.verdict or "not computed"
    measurements = []
    if trial.measure_results and case.state is CaseState.DONE:
        measurements = list(trial.measure_results(directory, received_paths))
    (directory / "received").mkdir()
    for path in received_paths:
        path.rename(directory / "received" / path.name)
    expected_verdict = Verdict.PASSED if trial.measure_results else Verdict.HELD
    return TrialResult(trial.name, verdict, case.reason, measurements, expected_verdict)


def run_phantom_trials(
    config: Config, route: Route, output_directory: Path, resolution: str, *, keep_phantoms: bool
) -> Iterator[TrialResult]:
    """Run the trials of the route's workflow, with the route's settings and the site's workers."""
    workflow = get_workflow(route.workflow)
    phantoms_directory = output_directory.absolute() / f"{route.name}-phantoms"
    received_directory = phantoms_directory / "inbox"
    shutil.rmtree(phantoms_directory, ignore_errors=True)
    phantoms_directory.mkdir(parents=True)
    node_section = {"ae_title": config.node.ae_title, "uid_root": config.node.uid_root}
    with start_loopback_environment(
        [workflow.get_commissioning_route(route)],
        received_directory,
        scratch_directory=phantoms_directory,
        config_sections={"workers": config.workers, "node": node_section},
    ) as environment:
        for trial in workflow.iter_trials(route, resolution):
            trial_directory = phantoms_directory / trial.name.replace(" ", "-")
            yield _run_trial(environment, trial, trial_directory)
            if not keep_phantoms:
                shutil.rmtree(trial_directory)
    shutil.rmtree(received_directory if keep_phantoms else phantoms_directory)


def _measure_landmarks(result_directory: Path, fixed_mm: np.ndarray, moving_mm: np.ndarray) -> list[Measurement]:
    transform = load_transform(result_directory / TRANSFORM_FILE)
    errors_mm = compute_norms(transform.transform_points(fixed_mm) - moving_mm)
    return [
        Measurement(f"mean TRE at {len(errors_mm)} landmarks (mm)", errors_mm.mean(), MEAN_TOLERANCE_MM),
        Measurement("maximum TRE (mm)", errors_mm.max(), MAX_TOLERANCE_MM),
    ]


def run_site_case(config: Config, route: Route, case_directory: Path, output_directory: Path) -> Iterator[TrialResult]:
    """Register a case of the site, and measure it by its landmarks.csv and its contours, even if it is held.

    The contours do not guide the registration here, so that they are an independent check.
    """
    workflow = get_workflow(route.workflow)
    landmarks_path = case_directory / LANDMARKS_FILE
    landmarks = read_landmarks(landmarks_path) if is_present(landmarks_path) else None
    site_config = config.model_copy(update={"routes": (workflow.get_site_case_route(route),)})
    runner = BatchRunner(site_config, output_directory, report_progress=lambda _: None)
    for result in runner.process_paths([case_directory]):
        if result.status is BatchStatus.SKIPPED:
            continue
        measurements = []
        if result.directory and result.quality and result.quality.has_registration:
            if landmarks:
                measurements += _measure_landmarks(result.directory, *landmarks)
            measurements += workflow.iter_site_measurements(result.quality)
        yield TrialResult(f"{case_directory.name}: {result.subject}", result.status, result.reason, measurements)
