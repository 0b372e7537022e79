"""The content of quality.json: what was computed from which series, its metrics, and the verdict."""

from pathlib import Path
from typing import Any, Self

from pydantic import ConfigDict, Field, ValidationError, model_validator

from daemon.config.routes import DEFAULT_WORKFLOW, Role
from daemon.domain.job import QUALITY_FILE, RESULT_FORMAT
from pipeline.core.errors import InvalidInputError
from pipeline.core.stage import Stage
from pipeline.quality.checks import CheckResult, StoredModel, Verdict, has_failed_check
from pipeline.quality.metrics import DeformationMetrics


def _is_none(value: object) -> bool:
    return value is None


class SeriesSummary(StoredModel):
    """An input series."""

    label: str
    series_instance_uid: str = Field(alias="uid")
    description: str = ""
    study_date: str | None = Field(None, alias="date")
    dimensions: str = Field("", alias="size")


class RigidSummary(StoredModel):
    """The transform of the rigid stage, from fixed to moving, in LPS."""

    matrix: list[list[float]] = Field(alias="fixed_to_moving_matrix")
    translation_mm: list[float] = Field(alias="shift_mm")  # at the center of the registered organ
    rotation_vector_degrees: list[float]
    rotation_degrees: float


class CommissioningStatus(StoredModel):
    """How a case differs from the last commissioning of its route."""

    date: str
    differences: list[str]


class QualityRecord[MetricsT = Any](StoredModel):
    """Every field has a default, because a case has no record until it is computed, and older ones lack some keys."""

    model_config = ConfigDict(frozen=False)

    format: int = RESULT_FORMAT
    software_version: str = Field("", alias="version")
    verdict: Verdict | None = None
    reason: str | None = None
    outcome: Stage | None = None  # the stage that is sent
    pending_stage: Stage | None = Field(None, exclude_if=_is_none)  # of a held case: what `ReleaseScope.ALL` sends
    computed_at: str = Field("", alias="computed")
    series: dict[Role, SeriesSummary] = {}
    days_between: int | None = None
    notes: list[str] = []
    settings: dict[str, Any] = {}
    method: str = ""
    model_name: str | None = Field(None, alias="model")
    gate_verdict: Verdict = Field(Verdict.HELD, alias="gate")  # before any review
    is_overridden: bool = Field(False, alias="overruled")
    stage_seconds: dict[str, float] = Field({}, alias="seconds")
    commissioning: CommissioningStatus | None = None
    metrics: MetricsT | None = Field(None, alias="figures", exclude_if=_is_none)
    rigid: RigidSummary | None = Field(None, exclude_if=_is_none)
    fusion_metrics: list[dict[str, Any]] = Field([], alias="fusion")
    mapped_roi_signatures: list[tuple[float, ...]] = []
    report_uids: tuple[str, str] | None = Field(None, exclude_if=_is_none)  # of the instance and of its series
    checks: list[CheckResult] = []

    @property
    def workflow_name(self) -> str:
        """The workflow that wrote the record."""
        return self.settings.get("workflow", DEFAULT_WORKFLOW)

    @property
    def has_registration(self) -> bool:
        """Whether a transform was found."""
        return self.metrics is not None

    @property
    def deformation(self) -> DeformationMetrics | None:
        """The metrics of the deformable stage, which a workflow that has one stores under this name."""
        if isinstance(self.metrics, dict):
            values = self.metrics.get("deformation")
            return DeformationMetrics.model_validate(values) if values else None
        return getattr(self.metrics, "deformation", None)

    @property
    def has_deformation(self) -> bool:
        """Whether a displacement field was found, even if it is not sent."""
        return self.deformation is not None

    @property
    def has_failed_deformable_check(self) -> bool:
        """Whether an enabled gate found the displacement field out of tolerance."""
        is_gate_enabled = self.settings.get("gate.enabled", True)
        return is_gate_enabled and has_failed_check(self.checks, Stage.DEFORMABLE)

    @property
    def selected_stage(self) -> Stage:
        """The stage that is sent or, for a held case, the one that `ReleaseScope.ALL` would send."""
        is_field_accepted = self.has_deformation and not self.has_failed_deformable_check
        return self.outcome or self.pending_stage or (Stage.DEFORMABLE if is_field_accepted else Stage.RIGID)

    @model_validator(mode="after")
    def _complete_older_record(self) -> Self:
        """Derive the method and the targets of the checks, which release 0.1.0 did not store."""
        if self.method:
            return self
        self.method = self.settings.get("deformable") or self.settings.get("search.cost") or ""
        for key in ("max_target_shift_mm", "max_target_volume_change"):
            indices = [index for index, check in enumerate(self.checks) if check.key == key]
            target_names = self.deformation.targets if indices and self.deformation else ()
            for index, target_name in zip(indices, target_names):
                self.checks[index] = self.checks[index].model_copy(update={"target_name": target_name})
        return self


def read_quality_record(directory: Path) -> QualityRecord:
    """Read the record of the case in `directory`, with untyped metrics. Raises `InvalidInputError` or OSError."""
    try:
        return QualityRecord.model_validate_json((directory / QUALITY_FILE).read_bytes())
    except FileNotFoundError, ValidationError:
        raise InvalidInputError(f"{QUALITY_FILE} of the stored result {directory.name} is missing or damaged") from None
