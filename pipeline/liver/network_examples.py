"""Labeled ultrasound volumes, from which the segmentation network's training patches are sampled."""

from collections.abc import Sequence

import numpy as np

from pipeline.core.grid import Grid
from pipeline.core.resampling import resample_volume
from pipeline.liver.distance_maps import compute_mask_signed_distance
from pipeline.liver.ultrasound import BOUNDARY_HALF_WIDTH_MM, Segmentation, UltrasoundVolume
from pipeline.structures.roi import Roi
from pipeline.structures.signed_distance import compute_sparse_roi_distance_map


def _create_roi_mask(roi: Roi, contour_grid: Grid, target_grid: Grid) -> np.ndarray:
    signed_distance = compute_sparse_roi_distance_map(roi, contour_grid)
    if signed_distance is None:
        return np.zeros(target_grid.shape, bool)
    return resample_volume(signed_distance, target_grid, fill_value=-1.0).voxels > 0


def create_labels_from_rois(
    ultrasound: UltrasoundVolume, liver_roi: Roi, vessel_rois: Sequence[Roi], contour_grid: Grid
) -> Segmentation:
    """Create the ground truth of `ultrasound` from ROIs that were contoured on the slices of `contour_grid`."""
    grid = ultrasound.grid
    liver_mask = _create_roi_mask(liver_roi, contour_grid, grid)
    vein_mask = np.max([_create_roi_mask(roi, contour_grid, grid) for roi in vessel_rois], 0)
    boundary_mask = np.abs(compute_mask_signed_distance(liver_mask, grid)) < BOUNDARY_HALF_WIDTH_MM
    # A contour that follows the edge of the field of view is not the surface of the liver.
    boundary_mask &= compute_mask_signed_distance(ultrasound.fan_mask, grid) > 2 * BOUNDARY_HALF_WIDTH_MM
    return Segmentation(veins=vein_mask, boundary=boundary_mask, liver=liver_mask)


def create_labeled_volume(ultrasound: UltrasoundVolume, labels: Segmentation) -> np.ndarray:
    """Stack the two input channels and the vein, boundary and liver labels: (5, elevation, depth, lateral)."""
    input_channels = np.moveaxis(ultrasound.compute_network_input(), -1, 0)
    label_channels = [label * ultrasound.fan_mask for label in (labels.veins, labels.boundary, labels.liver)]
    return np.stack([*input_channels, *label_channels]).astype(np.float32)
