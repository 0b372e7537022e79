"""Preprocessing of the liver CT."""

from dataclasses import replace

import numpy as np
import pytest

from pipeline.core.errors import InvalidInputError
from pipeline.core.interpolation import sample_volume
from pipeline.core.resampling import resample_volume
from pipeline.liver.ct import preprocess_liver_ct
from tests.support.phantoms import LIVER_PHANTOM

pytestmark = pytest.mark.integration

VESSEL_ROW = 110
VESSEL_COLUMN = 125


@pytest.fixture(scope="module")
def ct_volume():
    return LIVER_PHANTOM.simulate_ct()


@pytest.fixture(scope="module")
def liver_roi():
    return LIVER_PHANTOM.create_liver_roi()


@pytest.fixture(scope="module")
def vessel_roi(ct_volume, liver_roi):
    """A cylinder with a radius of 9 mm, where the CT contains no vein."""
    angles = np.linspace(0, 6.2, 30)[:, None]
    circle_mm = 9 * np.hstack([np.cos(angles), np.sin(angles), np.zeros_like(angles)])
    centers_mm = [ct_volume.grid.index_to_physical([index, VESSEL_ROW, VESSEL_COLUMN]) for index in range(70, 85)]
    return replace(liver_roi, contours_mm=tuple(center_mm + circle_mm for center_mm in centers_mm))


def test_contours_on_every_fifth_slice_give_the_same_liver(ct_volume, liver_roi, liver_ct, compute_dice):
    contours_mm = tuple(
        contour for contour in liver_roi.contours_mm if round(ct_volume.grid.physical_to_index(contour[0])[0]) % 5 == 0
    )
    sparse_ct = preprocess_liver_ct(ct_volume, replace(liver_roi, contours_mm=contours_mm))
    resampled = resample_volume(sparse_ct.liver_signed_distance, liver_ct.grid, fill_value=-1)
    assert compute_dice(resampled.voxels > 0, liver_ct.liver_signed_distance.voxels > 0) > 0.97


def test_vessel_rois_are_added_to_the_veins(ct_volume, liver_roi, vessel_roi, liver_ct):
    center_mm = ct_volume.grid.index_to_physical([77, VESSEL_ROW, VESSEL_COLUMN])
    assert sample_volume(liver_ct.veins, center_mm) <= 0.9
    assert sample_volume(preprocess_liver_ct(ct_volume, liver_roi, [vessel_roi]).veins, center_mm) > 0.9


def test_roi_that_is_too_small_for_a_liver_is_rejected(ct_volume, vessel_roi):
    with pytest.raises(InvalidInputError, match="a liver must have 200 to 8000 ml"):
        preprocess_liver_ct(ct_volume, vessel_roi)
