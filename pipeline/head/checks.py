"""The checks of a head registration. docs/quality.md explains each metric and how its tolerance was chosen."""

from collections.abc import Callable, Mapping

from pipeline.core.stage import Stage
from pipeline.head.metrics import HeadMetrics
from pipeline.quality.checks import Bound, CheckSpec, create_tolerances_model
from pipeline.quality.metrics import DeformationMetrics

type _CheckValue = float | Mapping[str, float]

# Above this ratio, the mirrored image matches clearly better than the actual one.
_LEFT_RIGHT_SWAP_RATIO = 1.25


def _create_deformation_getter(
    get_value: Callable[[DeformationMetrics], _CheckValue],
) -> Callable[[HeadMetrics], _CheckValue | None]:
    """Adapt `get_value` so that its check does not apply to a rigid-only registration."""
    return lambda metrics: None if metrics.deformation is None else get_value(metrics.deformation)


def _get_mirror_message(mirrored_mi_ratio: float) -> str:
    if mirrored_mi_ratio > _LEFT_RIGHT_SWAP_RATIO:
        return "the mirrored moving image matches better, so left and right may be swapped"
    return "the mirrored moving image matches about as well: possible patient mismatch or failed rigid registration"


HEAD_CHECKS: tuple[CheckSpec[HeadMetrics], ...] = (
    CheckSpec(
        key="min_brain_overlap_ml",
        label="Brain volume in both images",
        unit="ml",
        bound=Bound.MIN,
        default=150.0,
        stage=Stage.RIGID,
        get_value=lambda metrics: metrics.brain_overlap_ml,
        message="the overlap is too small to verify the registration",
    ),
    CheckSpec(
        key="min_brain_detail",
        label="High-pass mutual information in the brain",
        unit="nats",
        bound=Bound.MIN,
        default=0.015,
        stage=Stage.RIGID,
        get_value=lambda metrics: metrics.high_pass_mutual_information,
        message="possible patient mismatch or failed rigid registration",
    ),
    CheckSpec(
        key="max_mirror_share",
        label="Mirrored-image mutual information ratio",
        bound=Bound.MAX,
        default=0.8,
        stage=Stage.RIGID,
        get_value=lambda metrics: metrics.mirrored_mi_ratio,
        message=_get_mirror_message,
    ),
    CheckSpec(
        key="max_rival_share",
        label="Score ratio of the second-best optimum",
        bound=Bound.MAX,
        default=0.9,
        stage=Stage.RIGID,
        get_value=lambda metrics: metrics.second_best_score_ratio,
        message="the rigid registration is ambiguous",
    ),
    CheckSpec(
        key="max_mean_displacement_mm",
        label="Mean displacement in the brain",
        unit="mm",
        bound=Bound.MAX,
        default=4.0,
        stage=Stage.RIGID,
        get_value=_create_deformation_getter(lambda deformation: deformation.displacement_mm.mean),
        message="the heads differ in shape, so the rigid registration is unreliable too",
    ),
    CheckSpec(
        key="max_displacement_mm",
        label="Maximum displacement in the brain",
        unit="mm",
        bound=Bound.MAX,
        default=10.0,
        stage=Stage.DEFORMABLE,
        get_value=_create_deformation_getter(lambda deformation: deformation.displacement_mm.max),
        message="the displacement field is implausibly large",
    ),
    CheckSpec(
        key="min_jacobian",
        label="Minimum Jacobian determinant",
        bound=Bound.MIN,
        default=0.6,
        stage=Stage.DEFORMABLE,
        get_value=_create_deformation_getter(lambda deformation: deformation.jacobian.min),
        message="the displacement field compresses tissue implausibly",
    ),
    CheckSpec(
        key="max_jacobian",
        label="Maximum Jacobian determinant",
        bound=Bound.MAX,
        default=1.6,
        stage=Stage.DEFORMABLE,
        get_value=_create_deformation_getter(lambda deformation: deformation.jacobian.max),
        message="the displacement field expands tissue implausibly",
    ),
    CheckSpec(
        key="max_inverse_consistency_mm",
        label="Mean inverse consistency error in the brain",
        unit="mm",
        bound=Bound.MAX,
        default=3.0,
        stage=Stage.DEFORMABLE,
        get_value=_create_deformation_getter(lambda deformation: deformation.inverse_consistency_mm.mean),
        message="the forward and the backward registration disagree",
    ),
    CheckSpec(
        key="max_information_loss",
        label="Relative loss of mutual information",
        bound=Bound.MAX,
        default=0.05,
        stage=Stage.DEFORMABLE,
        get_value=_create_deformation_getter(lambda deformation: -deformation.mutual_information_gain),
        message="the images agree less after the deformable registration than after the rigid one",
    ),
    CheckSpec(
        key="max_target_shift_mm",
        label="Centroid displacement",
        unit="mm",
        bound=Bound.MAX,
        default=7.0,
        stage=Stage.DEFORMABLE,
        get_value=_create_deformation_getter(
            lambda deformation: {name: change.translation_mm for name, change in deformation.targets.items()}
        ),
        message="the displacement field moves the target too far from its rigidly registered position",
    ),
    CheckSpec(
        key="max_target_volume_change",
        label="Relative volume change",
        bound=Bound.MAX,
        default=0.25,
        stage=Stage.DEFORMABLE,
        get_value=_create_deformation_getter(
            lambda deformation: {name: abs(change.volume_change) for name, change in deformation.targets.items()}
        ),
        message="the displacement field changes the volume of the target too much",
    ),
)

HeadTolerances = create_tolerances_model("HeadTolerances", HEAD_CHECKS)
