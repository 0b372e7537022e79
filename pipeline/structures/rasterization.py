"""Conversion of contours to an occupancy map: the fraction of each voxel that lies inside an ROI."""

from collections import defaultdict

import numpy as np

from pipeline.core.grid import Grid, is_box_empty
from pipeline.core.kernels import serial_kernel
from pipeline.core.volume import Volume
from pipeline.structures.roi import Roi

_SCANLINES_PER_ROW = 4
# How far a contour may deviate from an image slice, and from a plane that is fitted to the contours.
_MAX_SLICE_INDEX_DEVIATION = 0.1
_MAX_PLANE_DEVIATION_MM = 0.3
# Contours that are closer lie in the same plane. Contours that are further apart have empty planes between them.
_MIN_PLANE_SPACING_MM = 0.2
_MAX_PLANE_SPACING_MM = 7.5


def rasterize_roi(roi: Roi, image_grid: Grid) -> Volume | None:
    """Compute the occupancy of `roi` on the grid from `find_contour_grid`, cropped to the ROI and a margin.

    Returns None if there is no such grid or if the ROI encloses no part of the image.
    """
    if not roi.contours_mm:
        return None
    contour_grid = find_contour_grid(roi, image_grid)
    if contour_grid is None:
        return None
    box = contour_grid.get_bounding_box(np.concatenate(roi.contours_mm), margin_mm=2 * contour_grid.spacing_mm.max())
    if is_box_empty(box):
        return None
    grid = contour_grid.crop(box)
    occupancy = np.zeros(grid.shape, np.float32)
    for slice_index, polygons in _group_polygons_by_slice(roi, grid).items():
        if 0 <= slice_index < len(occupancy):
            edges = np.concatenate([np.hstack([polygon, np.roll(polygon, 1, axis=0)]) for polygon in polygons])
            _fill_polygons(occupancy[slice_index], edges)
    return Volume(occupancy, grid) if occupancy.any() else None


def find_contour_grid(roi: Roi, image_grid: Grid) -> Grid | None:
    """Find a grid that covers the image and has every contour of `roi` in one of its slices.

    This is `image_grid` if the contours lie in its slices. Some planning systems export contours on other planes,
    and a grid is then fitted to those. Returns None if the contours do not lie on uniformly spaced parallel planes.
    """
    if all(_is_in_slice(contour, image_grid) for contour in roi.contours_mm):
        return image_grid
    return _fit_contour_grid(roi, image_grid)


def _is_in_slice(contour_mm: np.ndarray, grid: Grid) -> bool:
    slice_indices = grid.physical_to_index(contour_mm)[:, 0]
    return bool(np.abs(slice_indices - np.rint(slice_indices.mean())).max() < _MAX_SLICE_INDEX_DEVIATION)


def _fit_contour_grid(roi: Roi, image_grid: Grid) -> Grid | None:
    largest_contour = max(roi.contours_mm, key=lambda contour: np.ptp(contour, axis=0).sum())
    # The principal axes in order of increasing variance, so the plane normal is first.
    direction = np.linalg.eigh(np.cov(largest_contour.T)).eigenvectors.T
    contour_heights_mm = [contour @ direction[0] for contour in roi.contours_mm]
    plane_heights_mm = np.sort([heights_mm.mean() for heights_mm in contour_heights_mm])
    first_plane_mm = plane_heights_mm[0]
    plane_spacing_mm = _estimate_plane_spacing(plane_heights_mm, image_grid.spacing_mm[0])
    for heights_mm in contour_heights_mm:
        plane_index = np.rint((heights_mm.mean() - first_plane_mm) / plane_spacing_mm)
        if np.abs(heights_mm - first_plane_mm - plane_spacing_mm * plane_index).max() > _MAX_PLANE_DEVIATION_MM:
            return None

    pixel_spacing_mm = image_grid.spacing_mm.min()
    spacing_mm = np.array([plane_spacing_mm, pixel_spacing_mm, pixel_spacing_mm])
    projected_corners_mm = image_grid.get_corners() @ direction.T
    lower_mm = projected_corners_mm.min(axis=0)
    lower_mm[0] = first_plane_mm + np.floor((lower_mm[0] - first_plane_mm) / plane_spacing_mm) * plane_spacing_mm
    shape = (np.ceil((projected_corners_mm.max(axis=0) - lower_mm) / spacing_mm) + 1).astype(int)
    return Grid(tuple(shape), lower_mm @ direction, direction * spacing_mm[:, None])


def _estimate_plane_spacing(sorted_heights_mm: np.ndarray, slice_spacing_mm: float) -> float:
    """Estimate the spacing of the contour planes. For a single plane, return the image's `slice_spacing_mm`."""
    gaps_mm = np.diff(sorted_heights_mm)
    gaps_mm = gaps_mm[gaps_mm > _MIN_PLANE_SPACING_MM]
    if len(gaps_mm) == 0:
        return slice_spacing_mm
    unit_gap_mm = gaps_mm.min()
    if unit_gap_mm > _MAX_PLANE_SPACING_MM:
        unit_gap_mm /= np.ceil(unit_gap_mm / slice_spacing_mm)
    return (sorted_heights_mm[-1] - sorted_heights_mm[0]) / np.rint(gaps_mm / unit_gap_mm).sum()


def _group_polygons_by_slice(roi: Roi, grid: Grid) -> dict[int, list[np.ndarray]]:
    """Convert the contours to (n, 2) continuous (row, column) indices, grouped by the nearest slice."""
    polygons_by_slice = defaultdict(list)
    for contour_mm in roi.contours_mm:
        indices = grid.physical_to_index(contour_mm)
        polygons_by_slice[round(indices[:, 0].mean())].append(indices[:, 1:])
    return polygons_by_slice


@serial_kernel
def _fill_polygons(occupancy: np.ndarray, edges: np.ndarray) -> None:
    """Add the fraction of each pixel that lies inside the polygons, by the even-odd rule, to a 2D array.

    Each row of `edges` is (start row, start column, end row, end column).
    """
    row_count, column_count = occupancy.shape
    scanline_count = row_count * _SCANLINES_PER_ROW
    # A crossing is encoded as `scanline * scanline_stride + column`, so that one sort orders by both.
    scanline_stride = column_count + 1
    crossings = []
    for start_row, start_column, end_row, end_column in edges:
        start_y = (start_row + 0.5) * _SCANLINES_PER_ROW - 0.5
        end_y = (end_row + 0.5) * _SCANLINES_PER_ROW - 0.5
        first_scanline = max(int(np.ceil(min(start_y, end_y))), 0)
        stop_scanline = min(int(np.ceil(max(start_y, end_y))), scanline_count)
        for scanline in range(first_scanline, stop_scanline):
            column = start_column + (end_column - start_column) * (scanline - start_y) / (end_y - start_y) + 0.5
            crossings.append(scanline * scanline_stride + min(max(column, 0.0), column_count))
    crossings.sort()
    for index in range(0, len(crossings) - 1, 2):
        scanline = int(crossings[index] // scanline_stride)
        left = crossings[index] - scanline * scanline_stride
        right = crossings[index + 1] - scanline * scanline_stride
        for pixel in range(int(left), min(int(right) + 1, column_count)):
            coverage = min(right, pixel + 1) - max(left, pixel)
            occupancy[scanline // _SCANLINES_PER_ROW, pixel] += coverage / _SCANLINES_PER_ROW
