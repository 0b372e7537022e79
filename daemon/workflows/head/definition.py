"""The definition of the head workflow."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, override

from daemon.config.routes import Role
from daemon.domain.candidate import DOSE_ROLE
from daemon.domain.job import Job, SeriesInput
from daemon.domain.quality_record import QualityRecord
from daemon.domain.series import SeriesRecord
from daemon.reporting.report_tables import MetricRow
from daemon.workflows.head.settings import HeadRoute
from daemon.workflows.protocol import REPORT_SPEC, OutputSpec, Workflow
from daemon.workflows.trials import CONTOUR_TOLERANCE_MM, MIN_DICE, Measurement, Trial
from dicom_io.readers.mr_classification import Weighting
from pipeline.core.stage import Stage
from pipeline.head.checks import HEAD_CHECKS
from pipeline.head.metrics import AUTOMATIC_EYE_NAMES, HeadMetrics
from pipeline.learning.enums import Task
from pipeline.quality.checks import Bound

if TYPE_CHECKING:
    from daemon.workflows.head.computation import PreparedHead
    from daemon.workflows.head.outputs import HeadOutputs
    from daemon.workflows.result_builder import CaseRegistration, ResultBuilder
    from pipeline.visualization.case_view import CaseView

_OUTPUTS: tuple[OutputSpec[HeadOutputs], ...] = (
    OutputSpec("original_mr", 0, "MR", lambda outputs: outputs.write_original_mr()),
    OutputSpec("deformed_mr", 1, "MR", lambda outputs: outputs.write_deformed_mr()),
    OutputSpec("rigid_mr", 2, "MR", lambda outputs: outputs.write_rigid_mr(), is_rigid=True),
    OutputSpec("rigid_registration", 11, "REG", lambda outputs: outputs.write_rigid_registration(), is_rigid=True),
    OutputSpec("deformable_registration", 12, "REG", lambda outputs: outputs.write_deformable_registration()),
    OutputSpec(
        "structures",
        21,
        "ROIs from",
        lambda outputs: outputs.write_structures("structures", Role.MOVING),
        dependencies=frozenset({Role.MOVING}),
    ),
    OutputSpec(
        "structures_on_mr",
        22,
        "ROIs onto",
        lambda outputs: outputs.write_structures("structures_on_mr", Role.FIXED),
        dependencies=frozenset({Role.FIXED}),
    ),
    OutputSpec("fusion", 31, "fusion", lambda outputs: outputs.captures.write_fusion()),
    OutputSpec("overlay", 41, "overlay", lambda outputs: outputs.captures.write_overlay()),
    OutputSpec("checkerboard", 42, "checkerboard", lambda outputs: outputs.captures.write_checkerboard()),
    OutputSpec("dose", 43, "dose view", lambda outputs: outputs.write_dose(), dependencies=frozenset({DOSE_ROLE})),
    REPORT_SPEC,
)
# The outputs that the commissioning trials measure.
_MEASURED_OUTPUTS = ("deformed_mr", "rigid_registration", "deformable_registration", "structures")


def _update_inputs(route: HeadRoute, **changes_by_input: dict[str, Any]) -> HeadRoute:
    """Change fields of those of the named inputs that `route` has."""
    sections = {
        name: section.model_copy(update=changes)
        for name, changes in changes_by_input.items()
        if (section := getattr(route.inputs, name))
    }
    return route.model_copy(update={"inputs": route.inputs.model_copy(update=sections)})


def _create_metric_row(label: str, metrics_by_stage: Mapping[Stage, object], attribute: str) -> MetricRow:
    return MetricRow(label, {stage: getattr(metrics, attribute) for stage, metrics in metrics_by_stage.items()})


class HeadWorkflow(Workflow[HeadRoute, "PreparedHead", HeadMetrics]):
    """Registers a head MR to a CT or to another MR, rigidly and then deformably."""

    name = "head"
    route_type = HeadRoute
    metrics_type = HeadMetrics
    checks = HEAD_CHECKS
    outputs = _OUTPUTS
    default_outputs = (*_MEASURED_OUTPUTS, "fusion", "report")
    body_part = "HEAD"
    model_stage = Stage.DEFORMABLE
    worker_modules = ("daemon.workflows.head.computation",)

    @override
    def get_default_output_names(self, route: HeadRoute) -> tuple[str, ...]:
        return (*self.default_outputs, "dose") if route.uses_dose else self.default_outputs

    @override
    def create_default_route(self, patient_series: Sequence[SeriesRecord]) -> HeadRoute | None:
        """Register each MR weighting to the CT or, without a CT, to the T2 or else the first MR series."""
        modalities = {series.header.modality for series in patient_series}
        if "US" in modalities and "MR" not in modalities:
            return None
        fixed_input: dict[str, Any] = {"modality": "CT"}
        mr_series = [item for item in patient_series if item.header.modality == "MR" and not item.rejection_reason]
        if len(mr_series) > 1 and "CT" not in modalities:
            fixed = min(mr_series, key=lambda item: (item.weighting != "T2", item.header.series_number or 0, item.uid))
            fixed_input = {"modality": "MR", "tags": {"SeriesInstanceUID": f"^{re.escape(fixed.uid)}$"}}
        inputs = {"fixed": fixed_input, "moving": {"modality": "MR"}, "contours": {}}
        return HeadRoute.model_validate({"name": "head", "inputs": inputs})

    @override
    def prepare_series(self, series_input: SeriesInput) -> PreparedHead:
        from daemon.workflows.head.computation import prepare_series

        return prepare_series(series_input)

    @override
    def run_warm_up(self, route: HeadRoute) -> None:
        from daemon.workflows.head.computation import run_warm_up

        run_warm_up(route)

    @override
    def register_series(self, prepared: Mapping[Role, PreparedHead], builder: ResultBuilder) -> CaseRegistration:
        from daemon.workflows.head.computation import register_series

        return register_series(prepared, builder)

    @override
    def create_view(self, prepared: Mapping[Role, PreparedHead], job: Job) -> CaseView:
        from daemon.workflows.head.computation import create_view

        return create_view(prepared, job)

    @override
    def iter_metric_rows(self, metrics: HeadMetrics) -> Iterator[MetricRow]:
        yield _create_metric_row("Mutual information (nats)", metrics.image_similarity, "mutual_information")
        yield _create_metric_row("Local normalized cross-correlation", metrics.image_similarity, "ncc")
        for name, agreement in metrics.structure_agreement.items():
            subject = f"{name} (guiding ROI)" if name in metrics.guided_by else name
            yield _create_metric_row(f"Dice: {subject}", agreement, "dice")
            yield _create_metric_row(f"Mean distance to agreement (mm): {subject}", agreement, "mean_distance_mm")

    @override
    def iter_trials(self, route: HeadRoute, resolution: str) -> Iterator[Trial]:
        from daemon.workflows.head.trials import iter_head_trials

        return iter_head_trials(route, resolution)

    @override
    def get_commissioning_route(self, route: HeadRoute) -> HeadRoute:
        outputs = (*self.get_output_names(route), *_MEASURED_OUTPUTS)
        route = super().get_commissioning_route(route.model_copy(update={"send": {"tps": outputs}}))
        if route.task is Task.MR_TO_MR:
            route = _update_inputs(route, fixed={"weighting": (Weighting.T2,)}, moving={"weighting": (Weighting.T1,)})
        return _update_inputs(route, contours={"required": False})

    @override
    def get_site_case_route(self, route: HeadRoute) -> HeadRoute:
        return _update_inputs(route, contours={"guide": False})

    @override
    def iter_site_measurements(self, record: QualityRecord[HeadMetrics]) -> Iterator[Measurement]:
        for name, by_stage in record.metrics.structure_agreement.items() if record.metrics else ():
            agreement = by_stage.get(record.outcome or Stage.RIGID) or by_stage.get(Stage.RIGID)
            if agreement and name not in AUTOMATIC_EYE_NAMES:  # the program's own contours are no independent check
                distance_name = f"{name}: mean distance to agreement (mm)"
                yield Measurement(distance_name, agreement.mean_distance_mm, CONTOUR_TOLERANCE_MM)
                yield Measurement(f"{name}: Dice", agreement.dice, MIN_DICE, Bound.MIN)
