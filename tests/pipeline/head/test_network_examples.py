"""Training examples for the registration network."""

import numpy as np
import pytest

from pipeline.head.network_examples import (
    create_augmented_directions,
    generate_supervised_examples,
    generate_unsupervised_examples,
)
from pipeline.head.network_inputs import create_network_grid
from pipeline.head.registration import register_head_rigid
from pipeline.learning.enums import Preset
from pipeline.learning.settings import PRESETS
from tests.support.phantoms import QUICK_PHANTOM, STANDARD_PHANTOM, get_phantom_pyramid

# The first Newton step with the wider pooling kernel.
NEWTON_STEP_CHANNELS = slice(9, 12)


@pytest.mark.parametrize("factor", [1, 4, 12, 20])
def test_augmentation_factor_is_the_number_of_distinct_directions(factor):
    # Adding 0.0 converts -0.0 to 0.0.
    directions = np.round(create_augmented_directions(factor), 6) + 0.0
    assert len(np.unique(directions, axis=0)) == factor


@pytest.mark.integration
def test_gradient_features_correlate_with_the_target_field():
    fixed = get_phantom_pyramid(QUICK_PHANTOM, "CT")
    moving = get_phantom_pyramid(QUICK_PHANTOM, "T2")
    ground_truth = QUICK_PHANTOM.mr_to_ct.invert()
    preprocessing = PRESETS[Preset.WHOLE_HEAD]
    examples = list(generate_supervised_examples(fixed, moving, ground_truth, preprocessing, example_count=4, seed=0))
    inputs = np.stack([example.inputs for example in examples])
    targets = np.stack([example.target for example in examples])
    head_mask = targets[..., 3] > 0.9
    newton_steps_mm = inputs[head_mask, NEWTON_STEP_CHANNELS]
    assert np.corrcoef(newton_steps_mm.ravel(), targets[head_mask, :3].ravel())[0, 1] > 0.4


@pytest.mark.integration
def test_thesis_preset_has_8_bit_inputs_centered_on_the_eyes():
    fixed = get_phantom_pyramid(STANDARD_PHANTOM, "CT")
    moving = get_phantom_pyramid(STANDARD_PHANTOM, "T2")
    rigid = register_head_rigid(fixed, moving).rigid
    preprocessing = PRESETS[Preset.THESIS]
    (example,) = generate_unsupervised_examples(fixed, moving, rigid, preprocessing, augmentation_factor=1)
    assert example.inputs.shape == (64, 256, 192, 2)
    assert np.allclose(example.inputs * 255, np.rint(example.inputs * 255), atol=1e-3)
    eye_slice_index = create_network_grid(fixed, preprocessing).physical_to_index(fixed.eyes[0].center_mm)[0]
    assert abs(eye_slice_index - 31.5) < 2
