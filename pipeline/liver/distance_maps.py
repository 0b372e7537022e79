"""Euclidean distance maps of binary masks, and their quantization to bytes for the pose search."""

import numpy as np
from scipy import ndimage

from pipeline.core.grid import Grid

DISTANCE_LEVELS_PER_MM = 4
MAX_DISTANCE_LEVEL = 255
_EMPTY_MASK_DISTANCE_MM = 1e3


def compute_mask_distance(mask: np.ndarray, grid: Grid) -> np.ndarray:
    """Compute the distance in mm from each voxel to the nearest voxel of `mask`."""
    if not mask.any():
        return np.full(mask.shape, _EMPTY_MASK_DISTANCE_MM, np.float32)
    return ndimage.distance_transform_edt(~mask, grid.spacing_mm).astype(np.float32)


def compute_mask_signed_distance(mask: np.ndarray, grid: Grid) -> np.ndarray:
    """Compute the distance in mm from each voxel to the surface of `mask`, positive inside."""
    distances_mm = compute_mask_distance(mask & ~ndimage.binary_erosion(mask), grid)
    # The surface lies half a voxel outside the centers of the outermost voxels.
    return np.where(mask, distances_mm, -distances_mm) + np.float32(grid.spacing_mm.min() / 2)


def quantize_distances(distances_mm: np.ndarray) -> np.ndarray:
    """Convert distances to bytes in units of 1 / `DISTANCE_LEVELS_PER_MM` mm, saturating at `MAX_DISTANCE_LEVEL`."""
    return (DISTANCE_LEVELS_PER_MM * distances_mm).round().clip(0, MAX_DISTANCE_LEVEL).astype(np.uint8)
