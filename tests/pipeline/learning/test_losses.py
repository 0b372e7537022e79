"""The loss functions. The tests import TensorFlow themselves, so that collecting this file is fast."""

import numpy as np
import pytest
from scipy import ndimage

pytestmark = pytest.mark.integration


def test_local_ncc_is_the_squared_correlation_in_a_9x9x9_window():
    from pipeline.learning.losses import compute_local_ncc

    first, noise = np.random.default_rng(0).random((2, 1, 12, 13, 14), np.float32)
    second = noise - first
    window = np.s_[0, 1:10, 2:11, 3:12]
    expected = np.corrcoef(first[window].ravel(), second[window].ravel())[0, 1] ** 2
    assert float(compute_local_ncc(first, second)[0, 5, 6, 7]) == pytest.approx(expected, rel=1e-3)


def test_unsupervised_loss_is_lowest_for_the_aligning_field():
    from pipeline.learning.losses import compute_unsupervised_loss

    fixed = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(31, 31, 31)), 1.5).astype(np.float32)
    moving = np.roll(fixed, 1, axis=1)
    images = np.stack([moving, fixed, np.ones_like(fixed)], -1)[None]

    def compute_loss(translation_mm):
        field = np.broadcast_to(np.float32(translation_mm), (1, 16, 16, 16, 3))
        return float(compute_unsupervised_loss(field, images, spacing_mm=6.0, smoothness_weight=2.0))

    assert compute_loss([0, 3, 0]) < 0.05
    for translation_mm in ([0, 0, 0], [0, -3, 0], [3, 0, 0]):
        assert compute_loss(translation_mm) > 0.05
