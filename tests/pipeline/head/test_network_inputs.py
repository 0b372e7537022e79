"""The conversion of the registration network's output to a transform."""

import numpy as np

from pipeline.core.transforms import RigidTransform
from pipeline.head.network_examples import create_augmented_directions
from pipeline.head.network_inputs import convert_prediction_to_transform, create_network_grid
from pipeline.learning.enums import Preset
from pipeline.learning.settings import PRESETS
from tests.support.phantoms import QUICK_PHANTOM, get_phantom_pyramid


def test_prediction_on_a_mirrored_and_rotated_grid_is_converted_to_lps():
    fixed = get_phantom_pyramid(QUICK_PHANTOM, "CT")
    grid = create_network_grid(fixed, PRESETS[Preset.WHOLE_HEAD], create_augmented_directions(20)[13])
    expected_mm = np.array([1, 2, 3])
    prediction = np.broadcast_to(np.float32(expected_mm @ grid.direction.T), (*grid.shape, 3))
    transform = convert_prediction_to_transform(prediction, grid, RigidTransform(), fixed)
    center_mm = fixed.head.center_mm
    assert np.allclose(transform.transform_points(center_mm) - center_mm, expected_mm, atol=1e-3)
