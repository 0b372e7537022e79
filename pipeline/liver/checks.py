"""The quality checks of a liver ultrasound registration."""

from pipeline.core.stage import Stage
from pipeline.liver.metrics import LiverMetrics
from pipeline.quality.checks import Bound, CheckSpec

LIVER_CHECKS: tuple[CheckSpec[LiverMetrics], ...] = (
    CheckSpec(
        key="min_liver_ml",
        label="Liver volume in the ultrasound",
        unit="ml",
        bound=Bound.MIN,
        default=100.0,
        stage=Stage.RIGID,
        get_value=lambda metrics: metrics.liver_volume_ml,
        message="the ultrasound covers too little liver for a reliable registration",
    ),
    CheckSpec(
        key="min_vein_match",
        label="Vessel correlation",
        bound=Bound.MIN,
        default=0.2,
        stage=Stage.RIGID,
        get_value=lambda metrics: metrics.vessel_correlation,
        message="possible patient mismatch, failed rigid registration, or CT without contrast agent",
    ),
    CheckSpec(
        key="min_liver_match",
        label="Liver overlap fraction",
        bound=Bound.MIN,
        default=0.6,
        stage=Stage.RIGID,
        get_value=lambda metrics: metrics.liver_overlap_fraction,
        message="the liver in the ultrasound extends outside the liver contour of the CT",
    ),
    CheckSpec(
        key="max_rival_match",
        label="Score ratio of the second-best pose",
        bound=Bound.MAX,
        default=0.8,
        stage=Stage.RIGID,
        get_value=lambda metrics: metrics.second_best_score_ratio,
        message="the rigid registration is ambiguous, because a distinct pose reaches nearly the same score",
    ),
)
