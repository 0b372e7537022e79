"""Structure-based metrics: the agreement of paired ROIs, and the effect of a displacement field on targets."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pipeline.core.grid import Grid
from pipeline.core.interpolation import sample_volume
from pipeline.core.transforms import DisplacementFieldTransform, Transform, compute_jacobian_determinant
from pipeline.core.vectors import compute_norms
from pipeline.quality.metrics import StructureAgreement, TargetChange
from pipeline.structures.surface import RoiSurface, RoiSurfacePair

_MAX_OVERLAP_SAMPLE_COUNT = 20_000
_MAX_SURFACE_SAMPLE_COUNT = 3000
_MAX_TARGET_SAMPLE_COUNT = 3000
_SUBSAMPLING_SEED = 0


@dataclass(frozen=True)
class EvaluationStructures:
    """The delineated structures on which a registration is evaluated."""

    pairs: Sequence[RoiSurfacePair] = ()
    fixed_targets: Sequence[RoiSurface] = ()
    moving_targets: Sequence[RoiSurface] = ()


class _DirectedAgreement(NamedTuple):
    """The comparison of a source ROI with a target ROI, within the target's field of view."""

    volume_mm3: float
    intersection_mm3: float
    distances_mm: np.ndarray  # from the source's surface to the target's


def _subsample_points(points_mm: np.ndarray, max_count: int) -> np.ndarray:
    if len(points_mm) <= max_count:
        return points_mm
    indices = np.random.default_rng(_SUBSAMPLING_SEED).choice(len(points_mm), max_count, replace=False)
    return points_mm[indices]


def _compute_directed_agreement(
    source: RoiSurface, target: RoiSurface, source_to_target: Transform, target_field_of_view: Grid
) -> _DirectedAgreement:
    interior_mm = _subsample_points(source.interior_points_mm, _MAX_OVERLAP_SAMPLE_COUNT)
    point_volume_mm3 = source.signed_distance.grid.voxel_volume_mm3 * len(source.interior_points_mm) / len(interior_mm)
    interior_mm = source_to_target.transform_points(interior_mm)
    interior_mm = interior_mm[target_field_of_view.contains_points(interior_mm)]
    is_inside_target = sample_volume(target.signed_distance, interior_mm, fill_value=-1) > 0

    vertices_mm = source_to_target.transform_points(_subsample_points(source.vertices_mm, _MAX_SURFACE_SAMPLE_COUNT))
    vertices_mm = vertices_mm[target_field_of_view.contains_points(vertices_mm)]
    return _DirectedAgreement(
        volume_mm3=len(interior_mm) * point_volume_mm3,
        intersection_mm3=is_inside_target.sum() * point_volume_mm3,
        distances_mm=target.compute_distances_mm(vertices_mm),
    )


def compute_structure_agreement(
    pair: RoiSurfacePair,
    *,
    fixed_to_moving: Transform,
    moving_to_fixed: Transform,
    fixed_field_of_view: Grid,
    moving_field_of_view: Grid,
) -> StructureAgreement | None:
    """Compare the ROIs of `pair` within both fields of view. Return None if no part of them lies there."""
    forward = _compute_directed_agreement(pair.fixed, pair.moving, fixed_to_moving, moving_field_of_view)
    backward = _compute_directed_agreement(pair.moving, pair.fixed, moving_to_fixed, fixed_field_of_view)
    distances_mm = np.concatenate([forward.distances_mm, backward.distances_mm])
    total_volume_mm3 = forward.volume_mm3 + backward.volume_mm3
    if not len(distances_mm) or not total_volume_mm3:
        return None
    return StructureAgreement(
        dice=float((forward.intersection_mm3 + backward.intersection_mm3) / total_volume_mm3),
        mean_distance_mm=float(distances_mm.mean()),
        p95_distance_mm=float(np.percentile(distances_mm, 95)),
    )


def _compute_target_change(target: RoiSurface, transform: DisplacementFieldTransform) -> TargetChange:
    """`transform` maps from the image on which `target` is delineated."""
    points_mm = _subsample_points(target.interior_points_mm, _MAX_TARGET_SAMPLE_COUNT)
    displacements_mm = transform.transform_points(points_mm) - transform.rigid.transform_points(points_mm)
    return TargetChange(
        translation_mm=float(compute_norms(displacements_mm.mean(0))),
        volume_change=float(compute_jacobian_determinant(transform, points_mm).mean() - 1),
    )


def compute_target_changes(
    structures: EvaluationStructures, fixed_to_moving: DisplacementFieldTransform
) -> dict[str, TargetChange]:
    """Compute the change of each target as it is mapped to the other image, by name and image role."""
    changes = {}
    for target in structures.fixed_targets:
        changes[f"{target.name} (fixed)"] = _compute_target_change(target, fixed_to_moving)
    for target in structures.moving_targets:
        changes[f"{target.name} (moving)"] = _compute_target_change(target, fixed_to_moving.invert())
    return changes
