"""A complete workflow in one module, with one check and one output: it aligns the centers of the two series."""

from scipy.spatial.transform import Rotation

from daemon.config.routes import Role, Route
from daemon.workflows.protocol import OutputSpec, Workflow
from daemon.workflows.result_builder import CaseRegistration
from dicom_io.writers.registrations import write_rigid_registration
from pipeline.core.stage import Stage
from pipeline.core.transforms import RigidTransform
from pipeline.core.vectors import compute_norms
from pipeline.quality.checks import Bound, CheckSpec, StoredModel, create_tolerances_model


class ToyMetrics(StoredModel):
    center_distance_mm: float


TOY_CHECKS = [
    CheckSpec(
        key="max_center_distance_mm",
        label="Distance between the centers",
        unit="mm",
        bound=Bound.MAX,
        default=50,
        stage=Stage.RIGID,
        get_value=lambda metrics: metrics.center_distance_mm,
        message="the series are far apart",
    )
]
ToyTolerances = create_tolerances_model("ToyTolerances", TOY_CHECKS)


class ToyRoute(Route):
    gate: ToyTolerances = ToyTolerances()


def write_alignment(context):
    metadata = context.metadata.create_metadata("alignment")
    path = context.directory / "alignment.dcm"
    return [write_rigid_registration(context.transform, context.fixed, context.moving, metadata, path)]


class ToyWorkflow(Workflow):
    name = "toy"
    route_type = ToyRoute
    metrics_type = ToyMetrics
    checks = TOY_CHECKS
    outputs = (OutputSpec("alignment", 61, "centers", write_alignment),)
    default_outputs = ("alignment",)
    body_part = "PHANTOM"

    def register_series(self, prepared, builder):
        fixed_mm, moving_mm = (prepared[role].series.volume.grid.get_corners().mean(0) for role in Role)
        transforms = builder.load_previous_transforms() or {
            Stage.UNREGISTERED: RigidTransform(),
            Stage.RIGID: RigidTransform.from_point_pair(fixed_mm, moving_mm, Rotation.identity()),
        }
        metrics = ToyMetrics(center_distance_mm=compute_norms(moving_mm - fixed_mm))
        return CaseRegistration(transforms, metrics, fixed_mm)
