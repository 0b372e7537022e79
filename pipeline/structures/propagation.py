"""Contour propagation from one image to another."""

from dataclasses import replace

import numpy as np

from pipeline.core.grid import Grid, is_box_empty
from pipeline.core.resampling import resample_volume
from pipeline.core.transforms import Transform
from pipeline.structures.contours import extract_contours
from pipeline.structures.rasterization import rasterize_roi
from pipeline.structures.roi import Roi
from pipeline.structures.signed_distance import EXTERIOR_DISTANCE_MM, compute_signed_distance_map

_EXTRA_MARGIN_MM = 2


def propagate_roi(
    roi: Roi, source_grid: Grid, target_grid: Grid, target_to_source: Transform, source_to_target: Transform
) -> Roi:
    """Map an ROI of the source image into the target image, and contour it on the slices of `target_grid`.

    The two transforms must be inverses of each other. The result has no contours if the ROI lies outside either image.
    """
    contours_mm = _propagate_contours(roi, source_grid, target_grid, target_to_source, source_to_target)
    points_mm = tuple(source_to_target.transform_points(point_mm) for point_mm in roi.points_mm)
    return replace(roi, contours_mm=contours_mm, points_mm=points_mm)


def _propagate_contours(
    roi: Roi, source_grid: Grid, target_grid: Grid, target_to_source: Transform, source_to_target: Transform
) -> tuple[np.ndarray, ...]:
    occupancy = rasterize_roi(roi, source_grid)
    if occupancy is None:
        return ()
    mapped_vertices_mm = source_to_target.transform_points(np.concatenate(roi.contours_mm))
    box = target_grid.get_bounding_box(mapped_vertices_mm, margin_mm=occupancy.grid.spacing_mm.max() + _EXTRA_MARGIN_MM)
    if is_box_empty(box):
        return ()
    source_distances = compute_signed_distance_map(occupancy)
    target_distances = resample_volume(source_distances, target_grid.crop(box), target_to_source, EXTERIOR_DISTANCE_MM)
    return extract_contours(target_distances, level=0.0)
