"""The preprocessed images of one liver phantom, which the tests must not modify."""

import numpy as np
import pytest

from pipeline.learning.enums import Preset, Task
from pipeline.learning.model_file import get_shipped_model_path, load_model
from pipeline.learning.settings import PRESETS
from pipeline.liver.ct import preprocess_liver_ct
from pipeline.liver.ultrasound import resample_to_probe_frame
from tests.support.phantoms import LIVER_PHANTOM, get_liver_view


@pytest.fixture(scope="session")
def liver_ct():
    return preprocess_liver_ct(LIVER_PHANTOM.simulate_ct(), LIVER_PHANTOM.create_liver_roi())


@pytest.fixture(scope="session")
def ultrasound():
    b_mode = get_liver_view().ultrasound.b_mode
    return resample_to_probe_frame(b_mode, np.zeros(3), PRESETS[Preset.ULTRASOUND].voxel_spacing_mm)


@pytest.fixture(scope="session")
def segmentation(ultrasound):
    # Imported here, so that collecting the tests does not import TensorFlow.
    from pipeline.liver.segmenter import UltrasoundSegmenter

    model = load_model(get_shipped_model_path(Task.LIVER_ULTRASOUND))
    assert model.card.preprocessing == PRESETS[Preset.ULTRASOUND]
    return UltrasoundSegmenter(model)(ultrasound)


@pytest.fixture
def compute_dice():
    return lambda first, second: 2 * (first & second).sum() / (first.sum() + second.sum())
