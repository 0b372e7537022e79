"""Signed distance maps of ROIs, for shape-based interpolation between slices.

Distances are in mm and are measured within each slice. They are positive inside the ROI and negative outside.
"""

import numpy as np
from scipy import ndimage

from pipeline.core.grid import Grid
from pipeline.core.morphology import create_in_plane_structure, find_boundaries
from pipeline.core.volume import Volume
from pipeline.structures.rasterization import rasterize_roi
from pipeline.structures.roi import Roi

# The fill value for resampling a distance map: everything beyond its grid is outside the ROI.
EXTERIOR_DISTANCE_MM = -1.0

_MIN_INTERIOR_DISTANCE_PIXELS = 0.01
_MAX_NEIGHBOR_DISTANCE_PIXELS = 1.01


def compute_signed_distance_map(occupancy: Volume) -> Volume:
    """Compute the signed distance map of an occupancy map from `rasterize_roi`.

    Interpolating the distance map between slices morphs one contour into the next, whereas interpolating a mask
    produces staircase artifacts.
    """
    pixel_spacing_mm = occupancy.grid.spacing_mm[1:]
    distances_mm = np.full(occupancy.grid.shape, -pixel_spacing_mm.mean(), np.float32)
    for slice_index in _find_occupied_slices(occupancy):
        distances_mm[slice_index] = _compute_slice_distances(occupancy.voxels[slice_index], pixel_spacing_mm)
    _add_end_caps(distances_mm)
    return occupancy.with_voxels(distances_mm)


def compute_sparse_roi_distance_map(roi: Roi, image_grid: Grid) -> Volume | None:
    """Compute the signed distance map of a connected organ that may be contoured on only some of the slices.

    The result has the contoured slices and one empty slice at each end, so its slice spacing may be non-uniform.
    Returns None if fewer than two slices are contoured.
    """
    occupancy = rasterize_roi(roi, image_grid)
    if occupancy is None:
        return None
    contoured_slices = _find_occupied_slices(occupancy)
    if len(contoured_slices) < 2:
        return None
    grid = occupancy.grid
    voxels = np.pad(occupancy.voxels[contoured_slices], ((1, 1), (0, 0), (0, 0)))
    positions = np.pad(grid.slice_positions[contoured_slices], 1, "reflect", reflect_type="odd")
    mean_step = np.ptp(positions) / (len(positions) - 1)
    sparse_grid = Grid(
        shape=voxels.shape,
        origin_mm=grid.origin_mm + positions[0] * grid.spacing_vectors[0],
        spacing_vectors=grid.spacing_vectors * [[mean_step], [1], [1]],
        slice_offsets=(positions - positions[0]) / mean_step,
    )
    return compute_signed_distance_map(Volume(voxels, sparse_grid))


def _find_occupied_slices(occupancy: Volume) -> np.ndarray:
    return np.flatnonzero(occupancy.voxels.max(axis=(1, 2)))


def _compute_slice_distances(occupancy: np.ndarray, pixel_spacing_mm: np.ndarray) -> np.ndarray:
    pixel_size_mm = pixel_spacing_mm.mean()
    # A contour that covers less than half of every pixel still gets an interior.
    is_inside = occupancy >= min(0.5, occupancy.max())
    is_boundary = find_boundaries(is_inside)
    boundary_distances_mm = ndimage.distance_transform_edt(~is_boundary, pixel_spacing_mm)
    far_distances_mm = np.where(
        is_inside, boundary_distances_mm + pixel_size_mm / 2, pixel_size_mm / 2 - boundary_distances_mm
    )
    # Next to the contour, the occupancy locates the contour within the pixel.
    subpixel_offsets = np.where(is_inside, np.maximum(occupancy - 0.5, _MIN_INTERIOR_DISTANCE_PIXELS), occupancy - 0.5)
    is_neighbor = boundary_distances_mm <= _MAX_NEIGHBOR_DISTANCE_PIXELS * pixel_spacing_mm.max()
    is_near_contour = is_boundary | (~is_inside & is_neighbor)
    return np.where(is_near_contour, subpixel_offsets * pixel_size_mm, far_distances_mm)


def _add_end_caps(distances_mm: np.ndarray) -> None:
    """End each component or hole halfway to an adjacent slice in which it does not continue, in place.

    The negated distances are copied into the adjacent slice, which puts the zero crossing midway between the two.
    """
    structure = create_in_plane_structure(normal_axis=0)
    original_mm = distances_mm.copy()
    lower_slices = slice(None, -1)
    upper_slices = slice(1, None)
    for region in (original_mm > 0, original_mm <= 0):
        labels, component_count = ndimage.label(region, structure)
        for current, adjacent in ((lower_slices, upper_slices), (upper_slices, lower_slices)):
            is_continued = np.zeros(component_count + 1, bool)
            is_continued[0] = True  # label 0 is not part of the region
            is_continued[labels[current][region[adjacent]]] = True
            needs_cap = ~is_continued[labels[current]]
            distances_mm[adjacent][needs_cap] = -original_mm[current][needs_cap]
