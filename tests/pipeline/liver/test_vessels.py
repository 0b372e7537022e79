"""Segmentation of the veins in the CT."""

import numpy as np
import pytest
from scipy import ndimage
from skimage.filters import frangi

from pipeline.core.grid import Grid
from pipeline.core.interpolation import sample_volume
from pipeline.core.vectors import compute_norms
from pipeline.core.volume import Volume
from pipeline.liver.ct import preprocess_liver_ct
from pipeline.liver.phantom.patient import LiverPhantom
from pipeline.liver.vessels import compute_vesselness


def test_vesselness_matches_scikit_image():
    grid = Grid.from_center((40, 40, 40), 1, (0, 0, 0))
    axis_distances_mm = compute_norms(np.cross(grid.get_points(), (0.6, 0, 0.8)))
    tube = 80 * np.exp(-(axis_distances_mm**2) / 32).astype(np.float32)
    sigma_mm = 4
    # scikit-image does not normalize the Hessian by the scale.
    expected = frangi(sigma_mm**2 * tube, [sigma_mm], alpha=0.9, beta=0.5, gamma=30, black_ridges=False)
    actual = compute_vesselness(Volume(tube, grid), np.ones(grid.shape, bool), sigma_mm)
    assert np.abs(actual - expected)[15:25, 15:25, 15:25].max() < 0.1 * expected.max()


@pytest.mark.integration
def test_branched_trunks_are_veins_and_an_enhancing_lesion_is_not():
    phantom = LiverPhantom(1)
    abdomen = phantom.abdomen
    ct = phantom.simulate_ct()
    vein_distance_mm = np.minimum(abdomen.portal_distance_mm, abdomen.hepatic_distance_mm)
    # The lesion is centered as far as possible from the veins and from the liver's surface.
    vein_clearance_mm = ndimage.distance_transform_edt(vein_distance_mm > -1, ct.grid.spacing_mm)
    clearance_mm = np.minimum(-abdomen.liver_distance_mm, vein_clearance_mm)
    lesion_center_mm = ct.grid.index_to_physical(np.unravel_index(clearance_mm.argmax(), ct.grid.shape))
    ct.voxels[compute_norms(ct.grid.get_points() - lesion_center_mm) < 12] = 185

    veins = preprocess_liver_ct(ct, phantom.create_liver_roi()).veins
    trunk_points_mm = ct.with_voxels((vein_distance_mm < -4) & (abdomen.liver_distance_mm < -5)).get_nonzero_points()
    assert sample_volume(veins, trunk_points_mm).mean() > 0.7
    assert sample_volume(veins, lesion_center_mm) < 0.1
