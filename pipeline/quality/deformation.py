"""Metrics of the plausibility of a displacement field (fixed to moving)."""

import numpy as np

from pipeline.core.transforms import DisplacementFieldTransform
from pipeline.core.vectors import compute_norms
from pipeline.quality.metrics import SummaryStatistics
from pipeline.registration.parameters import RegistrationParameters
from pipeline.registration.pyramid import ImagePyramid
from pipeline.registration.stages import register_deformable


def compute_summary_statistics(values: np.ndarray) -> SummaryStatistics:
    """Summarize `values`, of which there must be at least one."""
    return SummaryStatistics(
        min=float(values.min()),
        mean=float(values.mean()),
        p95=float(np.percentile(values, 95)),
        max=float(values.max()),
    )


def compute_displacement_magnitudes_mm(transform: DisplacementFieldTransform, points_mm: np.ndarray) -> np.ndarray:
    """Compute how far `transform` maps each of (n, 3) points from where its rigid part maps it."""
    return compute_norms(transform.transform_points(points_mm) - transform.rigid.transform_points(points_mm))


def compute_inverse_consistency_errors_mm(
    fixed: ImagePyramid,
    moving: ImagePyramid,
    forward: DisplacementFieldTransform,
    points_mm: np.ndarray,
    parameters: RegistrationParameters,
) -> np.ndarray:
    """Register `fixed` to `moving` with `parameters`, and compute the round-trip error at (n, 3) fixed points.

    The backward registration starts at the inverse of the rigid part of `forward`, and samples the fixed mask, so
    that both directions cover the same anatomy. Raises `NoOverlapError`.
    """
    remasked_moving = moving.with_mask(fixed.mask.apply_transform(forward.rigid))
    backward = register_deformable(remasked_moving, fixed, forward.rigid.invert(), parameters).transform
    return compute_norms(backward.transform_points(forward.transform_points(points_mm)) - points_mm)
