"""Tests of `RoiSurface`."""

import pytest
from scipy.spatial.transform import Rotation

from pipeline.core.grid import AXIAL_DIRECTION, Grid
from pipeline.core.vectors import compute_norms
from pipeline.structures.surface import RoiSurface
from tests.pipeline.structures.factories import GRID, compute_sphere_volume_mm3, create_sphere_roi
from tests.support.series_factory import create_circular_contour

OBLIQUE_DIRECTION = AXIAL_DIRECTION[[2, 0, 1]] @ Rotation.random(rng=0).as_matrix()


@pytest.mark.parametrize("direction", [AXIAL_DIRECTION, OBLIQUE_DIRECTION], ids=["axial", "oblique"])
def test_contours_off_the_image_slices_keep_their_volume_and_centroid(direction):
    contour_grid = Grid.from_center((40, 50, 50), (1.5, 1, 1), (0, 0, 0.66), direction)
    surface = RoiSurface.from_roi(create_sphere_roi(contour_grid, radius_mm=15), GRID)
    assert len(surface.interior_points_mm) == pytest.approx(compute_sphere_volume_mm3(15), rel=0.03)
    assert compute_norms(surface.interior_points_mm.mean(axis=0)) < 0.1


def test_surface_distance_has_subvoxel_accuracy():
    surface = RoiSurface.from_roi(create_sphere_roi(GRID, radius_mm=15), GRID)
    equator_mm = create_circular_contour(GRID, slice_index=11.5, radius_mm=15.4)
    assert surface.compute_distances_mm(equator_mm).mean() == pytest.approx(0.4, abs=0.12)
