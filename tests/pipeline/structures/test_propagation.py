"""Tests of contour propagation."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from pipeline.core.grid import Grid
from pipeline.core.transforms import RigidTransform
from pipeline.core.vectors import compute_norms
from pipeline.core.volume import Volume
from pipeline.structures.contours import extract_contours
from pipeline.structures.propagation import propagate_roi
from pipeline.structures.roi import Roi
from tests.pipeline.structures.factories import (
    GRID,
    compute_sphere_volume_mm3,
    create_sphere_roi,
    measure_roi_volume_mm3,
)


@pytest.mark.parametrize("seed", range(4))
def test_propagated_sphere_keeps_its_radius_and_volume(seed):
    target_center_mm = np.array([3.0, -2, 1])
    source_to_target = RigidTransform.from_point_pair(np.zeros(3), target_center_mm, Rotation.random(rng=seed))
    target_grid = Grid.from_center((70, 90, 90), (1, 0.7, 0.7), (0, 0, 0))
    sphere = create_sphere_roi(GRID, radius_mm=15)

    propagated = propagate_roi(sphere, GRID, target_grid, source_to_target.invert(), source_to_target)

    radii_mm = compute_norms(np.concatenate(propagated.contours_mm) - target_center_mm)
    assert np.abs(radii_mm - 15).mean() < 0.15
    assert measure_roi_volume_mm3(propagated, target_grid) == pytest.approx(compute_sphere_volume_mm3(15), rel=0.03)


def test_single_corner_voxel_gives_a_valid_contour_that_can_be_propagated():
    voxels = np.zeros(GRID.shape, np.float32)
    voxels[3, 0, 0] = 1
    (contour_mm,) = extract_contours(Volume(voxels, GRID))
    assert len(contour_mm) >= 3

    propagated = propagate_roi(Roi("voxel", (contour_mm,)), GRID, GRID, RigidTransform(), RigidTransform())
    assert len(propagated.contours_mm) == 1
