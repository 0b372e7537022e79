"""Resampling of an ultrasound to the frame of its probe."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from pipeline.core.errors import InvalidInputError
from pipeline.core.transforms import RigidTransform
from pipeline.core.vectors import compute_norms
from pipeline.core.volume import Volume
from pipeline.liver.ultrasound import resample_to_probe_frame
from tests.support.phantoms import get_liver_view

pytestmark = [pytest.mark.integration, pytest.mark.parametrize("flipped_axis", range(3))]

SPACING_MM = (2.4, 1.6, 1.6)


@pytest.fixture
def motion(flipped_axis):
    rng = np.random.default_rng(flipped_axis)
    return RigidTransform.from_point_pair(np.zeros(3), rng.normal(0, 100, 3), Rotation.random(rng=rng))


@pytest.fixture
def moved_b_mode(motion, flipped_axis):
    b_mode = get_liver_view().ultrasound.b_mode
    return Volume(b_mode.voxels, b_mode.grid.apply_transform(motion.matrix)).flip_axes([flipped_axis])


def test_probe_position_is_independent_of_the_volume_orientation(moved_b_mode, motion, ultrasound):
    moved_ultrasound = resample_to_probe_frame(moved_b_mode, motion.transform_points(np.zeros(3)), SPACING_MM)
    assert compute_norms(moved_ultrasound.probe_mm - motion.transform_points(ultrasound.probe_mm)) < 3


def test_apex_inside_the_field_of_view_is_rejected(moved_b_mode, motion):
    with pytest.raises(InvalidInputError, match="apex lies inside"):
        resample_to_probe_frame(moved_b_mode, motion.transform_points(np.array([0, 70.0, 0])), SPACING_MM)
