"""Tests of the conversion of contours to occupancy maps."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from pipeline.core.grid import AXIAL_DIRECTION, Grid
from pipeline.structures.rasterization import rasterize_roi
from pipeline.structures.roi import Roi
from tests.pipeline.structures.factories import GRID, measure_roi_volume_mm3
from tests.support.series_factory import create_circular_contour


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("hole_encoding", ["nested", "keyhole"])
def test_hole_is_excluded_in_any_slice_orientation(hole_encoding, seed):
    direction = AXIAL_DIRECTION @ Rotation.random(rng=seed).as_matrix()
    grid = Grid.from_center(GRID.shape, GRID.spacing_mm, (9, 9, 9), direction)
    outer = create_circular_contour(grid, slice_index=5, radius_mm=20)
    inner = create_circular_contour(grid, slice_index=5, radius_mm=10)
    keyhole = np.vstack([outer, outer[:1], inner[:1], inner[::-1]])
    contours_mm = (outer, inner) if hole_encoding == "nested" else (keyhole,)
    expected_mm3 = np.pi * (20**2 - 10**2) * 2.5
    assert measure_roi_volume_mm3(Roi("ring", contours_mm), grid) == pytest.approx(expected_mm3, rel=0.01)


def test_roi_outside_the_image_has_no_occupancy_map():
    contour_mm = create_circular_contour(GRID, slice_index=5, radius_mm=10) + 500
    assert rasterize_roi(Roi("outside", (contour_mm,)), GRID) is None
