"""The definition of the liver workflow."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, override

from daemon.config.routes import Role
from daemon.domain.job import Job, SeriesInput
from daemon.domain.series import SeriesRecord
from daemon.reporting.report_tables import MetricRow
from daemon.workflows.liver.settings import LiverRoute
from daemon.workflows.protocol import REPORT_SPEC, OutputSpec, Workflow
from daemon.workflows.trials import Trial
from pipeline.core.stage import Stage
from pipeline.liver.checks import LIVER_CHECKS
from pipeline.liver.metrics import LiverMetrics

if TYPE_CHECKING:
    from daemon.workflows.liver.computation import PreparedLiver
    from daemon.workflows.liver.outputs import LiverOutputs
    from daemon.workflows.result_builder import CaseRegistration, ResultBuilder
    from pipeline.visualization.case_view import CaseView

DEFAULT_LIVER_ROUTE = LiverRoute.model_validate(
    {
        "name": "liver",
        "workflow": "liver-ultrasound",
        "inputs": {"fixed": {"modality": "CT"}, "moving": {"modality": "US"}},
    }
)
_OUTPUTS: tuple[OutputSpec[LiverOutputs], ...] = (
    OutputSpec("resampled_ct", 3, "CT onto", lambda outputs: outputs.write_resampled_ct()),
    OutputSpec("rigid_registration", 11, "REG", lambda outputs: outputs.write_rigid_registration()),
    OutputSpec("fusion", 31, "fusion", lambda outputs: outputs.captures.write_fusion()),
    OutputSpec("side_by_side", 44, "side by side", lambda outputs: outputs.captures.write_side_by_side()),
    REPORT_SPEC,
)


class LiverWorkflow(Workflow[LiverRoute, "PreparedLiver", LiverMetrics]):
    """Finds the rigid pose of a 3D liver ultrasound in a contrast CT, without an initial transform."""

    name = "liver-ultrasound"
    route_type = LiverRoute
    metrics_type = LiverMetrics
    checks = LIVER_CHECKS
    outputs = _OUTPUTS
    default_outputs = tuple(spec.name for spec in _OUTPUTS)
    body_part = "LIVER"
    worker_modules = ("daemon.workflows.liver.computation",)

    @override
    def create_default_route(self, patient_series: Sequence[SeriesRecord]) -> LiverRoute | None:
        return DEFAULT_LIVER_ROUTE if any(series.header.modality == "US" for series in patient_series) else None

    @override
    def prepare_series(self, series_input: SeriesInput) -> PreparedLiver:
        from daemon.workflows.liver.computation import prepare_series

        return prepare_series(series_input)

    @override
    def run_warm_up(self, route: LiverRoute) -> None:
        from daemon.workflows.liver.computation import run_warm_up

        run_warm_up(route)

    @override
    def register_series(self, prepared: Mapping[Role, PreparedLiver], builder: ResultBuilder) -> CaseRegistration:
        from daemon.workflows.liver.computation import register_series

        return register_series(prepared, builder)

    @override
    def create_view(self, prepared: Mapping[Role, PreparedLiver], job: Job) -> CaseView:
        from daemon.workflows.liver.computation import create_view

        return create_view(prepared, job)

    @override
    def iter_metric_rows(self, metrics: LiverMetrics) -> Iterator[MetricRow]:
        yield MetricRow("Overlap of the liver boundaries", {Stage.RIGID: metrics.boundary_overlap_fraction})
        yield MetricRow("LC2 similarity", {Stage.RIGID: metrics.lc2})
        yield MetricRow("Distance from the probe to the skin (mm)", {Stage.RIGID: metrics.probe_to_skin_mm})

    @override
    def iter_trials(self, route: LiverRoute, resolution: str) -> Iterator[Trial]:
        from daemon.workflows.liver.trials import iter_liver_trials

        return iter_liver_trials()

    @override
    def get_commissioning_route(self, route: LiverRoute) -> LiverRoute:
        outputs = (*self.get_output_names(route), "rigid_registration")
        contours = route.inputs.contours and route.inputs.contours.model_copy(update={"roi": None})
        inputs = route.inputs.model_copy(update={"contours": contours})
        return super().get_commissioning_route(route.model_copy(update={"inputs": inputs, "send": {"tps": outputs}}))
