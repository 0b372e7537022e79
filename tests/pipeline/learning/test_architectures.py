"""The Keras networks. The tests import TensorFlow themselves, so that collecting this file is fast."""

import pytest

from pipeline.learning.enums import NetworkSize, Preset
from pipeline.learning.layer_sizes import get_weight_shapes
from pipeline.learning.settings import PRESETS

pytestmark = pytest.mark.integration


def test_medium_network_has_the_published_parameter_count():
    from pipeline.learning.architectures import build_registration_unet

    assert build_registration_unet(NetworkSize.MEDIUM, PRESETS[Preset.THESIS]).count_params() == 327_331


@pytest.mark.parametrize("preset", [Preset.WHOLE_HEAD, Preset.THESIS, Preset.ULTRASOUND])
@pytest.mark.parametrize("size", NetworkSize)
def test_expected_weight_shapes_match_the_keras_network(size, preset):
    from pipeline.learning.architectures import build_network

    network = build_network(size, PRESETS[preset], dropout_rate=0.1)
    assert [weight.shape for weight in network.get_weights()] == get_weight_shapes(size, PRESETS[preset])
