"""What a workflow defines. Matching, workers, reports, the console and commissioning know no more about it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Protocol

from pydantic import BaseModel

from daemon.config.routes import Role, Route
from daemon.domain.job import REPORT_OUTPUT, Job, SeriesInput
from daemon.domain.quality_record import QualityRecord
from daemon.domain.series import SeriesRecord
from daemon.reporting.report_tables import MetricRow
from daemon.workflows.trials import Measurement, Trial
from dicom_io.readers.series import ImageSeries
from dicom_io.writers.files import InstanceFile
from pipeline.core.errors import InvalidInputError
from pipeline.core.stage import Stage
from pipeline.quality.checks import CheckSpec

if TYPE_CHECKING:
    from daemon.workflows.output_context import OutputContext
    from daemon.workflows.result_builder import CaseRegistration, ResultBuilder
    from pipeline.visualization.case_view import CaseView


@dataclass(frozen=True, eq=False)
class PreparedSeries:
    """A series that was read. A workflow adds the results of its preprocessing in a subclass."""

    series: ImageSeries


@dataclass(frozen=True)
class OutputSpec[ContextT: OutputContext]:
    """The definition of one output."""

    name: str  # under `send` in the config
    series_number: int  # the last two digits of SeriesNumber
    description: str  # a part of SeriesDescription
    writer: Callable[[ContextT], list[InstanceFile]]
    # The attachment roles whose later arrival makes a follow-up case write this output again.
    dependencies: frozenset[str] = frozenset()
    is_rigid: bool = False  # even if the case is deformable


REPORT_SPEC = OutputSpec[Any](REPORT_OUTPUT, 51, "report", lambda context: context.reserve_report())


class Workflow[RouteT: Route, PreparedT: PreparedSeries, MetricsT: BaseModel](Protocol):
    """A kind of registration. A subclass sets the attributes and implements `register_series`; the rest has defaults.

    An instance is stateless and is pickled to the workers.
    """

    name: str
    route_type: type[RouteT]
    metrics_type: type[MetricsT]
    checks: Sequence[CheckSpec[MetricsT]]
    # In sending order: a planning system needs the images before the objects that reference them.
    outputs: Sequence[OutputSpec[Any]]
    # Written for a route without `send`.
    default_outputs: tuple[str, ...]
    body_part: str  # BodyPartExamined of the outputs
    # The first stage to which a network contributes.
    model_stage: Stage = Stage.RIGID
    # The modules that a worker imports when it starts.
    worker_modules: tuple[str, ...] = ()

    def get_output_names(self, route: RouteT) -> tuple[str, ...]:
        """Return the outputs that `route` needs, in sending order."""
        requested = {name for names in route.send.values() for name in names} or self.get_default_output_names(route)
        return tuple(spec.name for spec in self.outputs if spec.name in requested)

    def get_default_output_names(self, route: RouteT) -> tuple[str, ...]:
        """Return the outputs for a route that sends to no peer."""
        return self.default_outputs

    def create_default_route(self, patient_series: Sequence[SeriesRecord]) -> RouteT | None:
        """Return the route that `regfuse run` uses for these series without a config, if the workflow applies."""
        return None

    def prepare_series(self, series_input: SeriesInput) -> PreparedT:
        """Read and preprocess one series, once for all cases that use it. Raises `InvalidInputError`."""
        return PreparedSeries(series_input.read_images())  # type: ignore[return-value]

    def run_warm_up(self, route: RouteT) -> None:
        """Run a small synthetic case, so that the first real one does not wait for compilation."""
        return

    def register_series(self, prepared: Mapping[Role, PreparedT], builder: ResultBuilder) -> CaseRegistration:
        """Register the series, unless `builder` has previous transforms, and compute the metrics.

        Raises `NoOverlapError` to hold the case, and `InvalidInputError` to fail it.
        """

    def create_view(self, prepared: Mapping[Role, PreparedT], job: Job) -> CaseView:
        """Create what the report and the console show."""
        from daemon.reporting.view_builder import create_case_view

        return create_case_view({role: item.series for role, item in prepared.items()}, job)

    def iter_metric_rows(self, metrics: MetricsT) -> Iterator[MetricRow]:
        """Yield the metrics that are reported without a tolerance."""
        yield from ()

    def iter_trials(self, route: RouteT, resolution: str) -> Iterator[Trial]:
        """Yield the commissioning trials of `route`."""
        raise InvalidInputError(f"the {self.name} workflow has no commissioning trials")

    def get_commissioning_route(self, route: RouteT) -> RouteT:
        """Keep the settings that affect the result, and drop those that select series, wait or name a real peer."""
        image_inputs = {}
        for role in Role:
            image_input = route.inputs.get_image_input(role)
            image_inputs[role.value] = type(image_input).model_validate({"modality": image_input.modality})
        changes = {
            "inputs": route.inputs.model_copy(update=image_inputs),
            "send": {"tps": self.get_output_names(route)},
            "quiet_time": timedelta(seconds=0.5),
            "expiry_time": timedelta(days=1),
            "review": "if-held",
        }
        return route.model_copy(update=changes)

    def get_site_case_route(self, route: RouteT) -> RouteT:
        """Return the route for a site's own commissioning case, whose contours must be an independent check."""
        return route

    def iter_site_measurements(self, record: QualityRecord[MetricsT]) -> Iterator[Measurement]:
        """Yield the measurements of a site's own commissioning case, other than its landmarks."""
        yield from ()


type AnyWorkflow = Workflow[Any, Any, Any]
