"""A grid and analytic ROIs for the tests of `pipeline.structures`."""

import numpy as np

from pipeline.core.grid import Grid
from pipeline.core.vectors import compute_norms
from pipeline.core.volume import Volume
from pipeline.structures.contours import extract_contours
from pipeline.structures.rasterization import rasterize_roi
from pipeline.structures.roi import Roi

GRID = Grid.from_center((24, 70, 80), (2.5, 0.9, 0.8), (0, 0, 0))


def create_sphere_roi(grid, radius_mm, name="sphere"):
    """Contour a sphere around the origin on the slices of `grid`."""
    signed_distance = Volume(radius_mm - compute_norms(grid.get_points()), grid)
    return Roi(name, extract_contours(signed_distance, level=0.0))


def compute_sphere_volume_mm3(radius_mm):
    """Compute the exact volume of a sphere."""
    return 4 / 3 * np.pi * radius_mm**3


def measure_roi_volume_mm3(roi, grid):
    """Measure the volume of an ROI whose contours lie in the slices of `grid`."""
    return rasterize_roi(roi, grid).voxels.sum() * grid.voxel_volume_mm3
