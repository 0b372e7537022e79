"""The choice of the points at which two images are compared. The same input always gives the same points."""

from typing import NamedTuple

import numpy as np

from pipeline.core.transforms import Transform
from pipeline.core.vectors import compute_norms
from pipeline.core.volume import Volume
from pipeline.registration.errors import NoOverlapError
from pipeline.registration.pyramid import ImagePyramid

_MIN_SAMPLE_COUNT = 100
_JITTER_SEED = 0
# A mask voxel whose center lies just outside the moving image can still yield samples inside it.
_VOXEL_MARGIN_MM = -2.0
# Samples must stay inside the moving image while the transform is optimized.
_SAMPLE_MARGIN_MM = 1.5


class OverlapSample(NamedTuple):
    """Points that lie in both images, and the volume that they represent."""

    points_mm: np.ndarray  # (n, 3), in fixed-image coordinates
    volume_mm3: float


def _sample_voxels(centers_mm: np.ndarray, spacing_vectors: np.ndarray, sample_count: int) -> np.ndarray:
    """Distribute points evenly over the voxels, in their order, each at a random position within its voxel."""
    jitter = np.random.default_rng(_JITTER_SEED).random((sample_count, 3)) - 0.5
    voxel_indices = np.arange(sample_count) * len(centers_mm) // sample_count
    return centers_mm[voxel_indices] + jitter @ spacing_vectors


def sample_mask(mask: Volume, sample_count: int) -> np.ndarray:
    """Return (sample_count, 3) points that are evenly distributed over the nonzero voxels of `mask`."""
    return _sample_voxels(mask.get_nonzero_points(), mask.grid.spacing_vectors, sample_count)


def sample_overlap(
    fixed: ImagePyramid,
    moving: ImagePyramid,
    transform: Transform,
    sample_count: int,
    *,
    max_radius_mm: float = np.inf,
    priority_density: int = 1,
) -> OverlapSample:
    """Sample up to `sample_count` points of the fixed mask that `transform` maps into the moving image.

    The points lie within `max_radius_mm` of the mask's center. Priority voxels are sampled `priority_density`
    times as densely, and count that many times in the volume. Raises `NoOverlapError` if too few points remain.
    """
    mask = fixed.mask
    moving_grid = moving.fine.grid
    is_selected = moving_grid.contains_points(transform.transform_points(mask.points_mm), _VOXEL_MARGIN_MM)
    is_selected &= compute_norms(mask.points_mm - mask.center_mm) < max_radius_mm
    repeat_counts = is_selected * np.where(mask.is_priority, priority_density, 1)
    centers_mm = np.repeat(mask.points_mm, repeat_counts, axis=0)
    if not len(centers_mm):
        raise NoOverlapError

    points_mm = _sample_voxels(centers_mm, mask.volume.grid.spacing_vectors, sample_count)
    is_in_fixed = fixed.fine.grid.contains_points(points_mm)
    is_in_moving = moving_grid.contains_points(transform.transform_points(points_mm), _SAMPLE_MARGIN_MM)
    points_mm = points_mm[is_in_fixed & is_in_moving]
    if len(points_mm) < _MIN_SAMPLE_COUNT:
        raise NoOverlapError
    volume_mm3 = len(centers_mm) * mask.volume.grid.voxel_volume_mm3 * len(points_mm) / sample_count
    return OverlapSample(points_mm, volume_mm3)
