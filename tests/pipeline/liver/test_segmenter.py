"""The accuracy of the shipped segmentation network, on a phantom that is not in its training set."""

import pytest

from pipeline.core.resampling import resample_volume
from tests.support.phantoms import LIVER_PHANTOM, get_liver_view

pytestmark = pytest.mark.integration


def test_shipped_network_segments_the_liver(ultrasound, segmentation, compute_dice):
    # The reference is the organ itself, because the simulator's label omits liver in a rib's partial shadow.
    abdomen = LIVER_PHANTOM.abdomen
    liver_distance = abdomen.organs.with_voxels(abdomen.liver_distance_mm)
    resampled = resample_volume(liver_distance, ultrasound.grid, get_liver_view().ultrasound_to_ct, fill_value=9)
    expected_mask = (resampled.voxels < 0) & ultrasound.fan_mask
    assert compute_dice(segmentation.liver > 0.5, expected_mask) > 0.85


@pytest.mark.parametrize("label_name", ["boundary", "veins"])
def test_shipped_network_segments_the_thin_structures(label_name, ultrasound, segmentation, compute_dice):
    label = getattr(get_liver_view().ultrasound, label_name)
    expected = resample_volume(label, ultrasound.grid).voxels * ultrasound.fan_mask
    assert compute_dice(getattr(segmentation, label_name) > 0.5, expected > 0.5) > 0.5
