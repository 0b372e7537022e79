"""Building the record of a case, and reading the result that a release or a follow-up builds on."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from daemon.config.routes import Role
from daemon.domain.job import PROGRESS_FILE, QUALITY_FILE, TRANSFORM_FILE, FollowUpJob, Job, JobResult, ReleaseJob
from daemon.domain.quality_record import (
    CommissioningStatus,
    QualityRecord,
    RigidSummary,
    SeriesSummary,
    read_quality_record,
)
from daemon.domain.series import count_days_between
from daemon.reporting.transform_files import get_stage_path, load_stage_transforms, save_transform
from daemon.workflows.networks import load_route_model
from daemon.workflows.output_context import OutputContext
from daemon.workflows.protocol import AnyWorkflow
from daemon.workflows.release_policy import Decision, decide_result
from daemon.workflows.series_metadata import SeriesMetadataFactory
from dicom_io.readers.series import ImageSeries
from dicom_io.writers.files import InstanceFile
from dicom_io.writers.series_metadata import SOFTWARE_VERSION
from pipeline.core.errors import InvalidInputError
from pipeline.core.stage import Stage
from pipeline.core.transforms import RigidTransform, Transform
from pipeline.core.vectors import compute_norms
from pipeline.quality.checks import GateResult

type OutputContextFactory = Callable[
    [Mapping[Role, ImageSeries], Transform, RigidTransform, SeriesMetadataFactory], OutputContext
]


@dataclass(frozen=True)
class CaseRegistration:
    """What a workflow's registration returns."""

    transforms: Mapping[Stage, Transform]  # from fixed to moving; the deformable stage is optional
    metrics: BaseModel
    center_mm: np.ndarray  # the fixed point at which the translation is reported
    create_output_context: OutputContextFactory = OutputContext
    iter_notes: Callable[[Stage], Iterable[str]] | None = None  # called with the stage that is sent


def _get_previous_directory(job: Job) -> Path | None:
    if isinstance(job, FollowUpJob):
        return job.parent.directory
    return job.release.reviewed_directory if isinstance(job, ReleaseJob) else None


def _summarize_rigid(rigid: RigidTransform, center_mm: np.ndarray) -> RigidSummary:
    rotation_vector = rigid.rotation.as_rotvec(degrees=True)
    return RigidSummary(
        matrix=rigid.matrix.tolist(),
        translation_mm=(rigid.transform_points(center_mm) - center_mm).tolist(),
        rotation_vector_degrees=rotation_vector.tolist(),
        rotation_degrees=float(compute_norms(rotation_vector)),
    )


def _summarize_series(series: ImageSeries, label: str) -> SeriesSummary:
    header = series.header
    grid = series.volume.grid
    voxel_size = " x ".join(f"{spacing_mm:.2g}" for spacing_mm in grid.spacing_mm[::-1])
    return SeriesSummary(
        label=label,
        series_instance_uid=header.series_instance_uid,
        description=header.series_description,
        study_date=str(header.study_date) if header.study_date else None,
        dimensions=f"{grid.shape[0]} slices, {voxel_size} mm",
    )


def _compare_with_commissioning(record: QualityRecord, commissioning: Mapping[str, Any]) -> CommissioningStatus:
    current = {"version": record.software_version, "model": record.model_name, **record.settings}
    commissioned = {"version": commissioning["version"], "model": commissioning["model"], **commissioning["settings"]}
    differences = [
        f"{key} is {current.get(key)}, was {commissioned.get(key)}"
        for key in sorted(current.keys() | commissioned.keys())
        if current.get(key) != commissioned.get(key)
    ]
    return CommissioningStatus(date=commissioning["date"], differences=differences)


class ResultBuilder:
    """Collects the record of one job. A transform that was reviewed or sent before is never computed again."""

    def __init__(self, workflow: AnyWorkflow, series: Mapping[Role, ImageSeries], job: Job) -> None:
        self.job = job
        self.model = load_route_model(job.route)
        self._previous_directory = _get_previous_directory(job)
        self._previous_record = read_quality_record(self._previous_directory) if self._previous_directory else None
        self._metrics_type = workflow.metrics_type
        self.record = self._create_record(series)

    def _create_record(self, series: Mapping[Role, ImageSeries]) -> QualityRecord:
        job = self.job
        series_notes = (f"{job.inputs[role].label}: {note}" for role in Role for note in series[role].notes)
        record = QualityRecord(
            software_version=SOFTWARE_VERSION,
            computed_at=datetime.now().astimezone().isoformat(" ", "minutes"),
            series={role: _summarize_series(series[role], job.inputs[role].label) for role in Role},
            days_between=count_days_between(*(series[role].header.study_date for role in Role)),
            notes=[*job.notes, *series_notes],
            settings=job.route.get_settings(),
            method=job.route.method,
            model_name=self.model.name if self.model else None,
        )
        if isinstance(job, FollowUpJob):
            record.notes.insert(0, "mapped through the transform that was sent before, whose verdict applies")
        if previous := self._previous_record:
            record.software_version = previous.software_version
            record.method = previous.method or record.method
            record.model_name = previous.model_name
            # The gate runs again, with the current tolerances.
            record.settings |= {key: value for key, value in previous.settings.items() if not key.startswith("gate.")}
        if job.commissioning_record is not None:
            record.commissioning = _compare_with_commissioning(record, job.commissioning_record)
        return record

    @contextmanager
    def track_step(self, name: str) -> Iterator[None]:
        """Show `name` as the progress of the case, and record the duration of the step."""
        (self.job.output_directory / PROGRESS_FILE).write_text(name)
        start_time = time.perf_counter()
        yield
        self.record.stage_seconds[name] = time.perf_counter() - start_time

    def load_previous_transforms(self) -> dict[Stage, Transform]:
        """Load the stages of the parent (follow-up) or of the reviewed result (release). A new job has none."""
        if not (self._previous_directory and self._previous_record):
            return {}
        transforms = load_stage_transforms(self._previous_directory)
        last_stage = Stage.DEFORMABLE if self._previous_record.has_deformation else Stage.RIGID
        if not {Stage.RIGID, last_stage} <= transforms.keys():
            name = self._previous_directory.name
            raise InvalidInputError(f"a transform of the stored result {name} is missing; retry to register again")
        return transforms

    def get_previous_metrics(self) -> Any:
        """Return the metrics of the transforms that `load_previous_transforms` returns, or None for a new job."""
        return self._metrics_type.model_validate(self._previous_record.metrics) if self._previous_record else None

    def apply_release_policy(self, gate: GateResult, last_stage: Stage) -> Decision:
        """Decide the result from the gate, the parent's result, the route's review setting and any release."""
        decision = decide_result(gate, self.job, last_stage, self._previous_record)
        self.record.gate_verdict = decision.gate_verdict
        self.record.is_overridden = decision.is_overridden
        return decision

    def save_registration(self, registration: CaseRegistration, selected_stage: Stage) -> None:
        """Save the transform of each stage and that of `selected_stage`, and record the metrics and notes."""
        directory = self.job.output_directory
        for stage, transform in registration.transforms.items():
            save_transform(transform, get_stage_path(directory, stage))
        save_transform(registration.transforms[selected_stage], directory / TRANSFORM_FILE)
        self.record.metrics = registration.metrics
        if registration.iter_notes:
            self.record.notes.extend(registration.iter_notes(selected_stage))
        if isinstance(self.job, FollowUpJob) and self._previous_record:
            # The matrix that was sent. In a parent that release 0.1.0 stored, it differs from the rigid stage.
            self.record.rigid = self._previous_record.rigid
        else:
            self.record.rigid = _summarize_rigid(registration.transforms[Stage.RIGID].rigid, registration.center_mm)

    def finish_result(
        self, decision: Decision, files: dict[str, list[InstanceFile]], substitutes: dict[str, str]
    ) -> JobResult:
        """Write quality.json, and return the result of the job."""
        self.record.verdict = decision.verdict
        self.record.reason = decision.reason
        self.record.checks = list(decision.checks)
        quality_json = self.record.model_dump_json(indent=1, ensure_ascii=True)
        (self.job.output_directory / QUALITY_FILE).write_text(quality_json)
        (self.job.output_directory / PROGRESS_FILE).unlink(missing_ok=True)
        return JobResult(decision.verdict, decision.reason, self.record.outcome, files, quality_json, substitutes)
