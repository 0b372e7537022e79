"""Tests of wavelet fusion."""

import numpy as np
import pytest
import pywt

from pipeline.visualization.fusion import colorize_fusion, compute_fusion_metrics, fuse_slices
from pipeline.visualization.options import FusionRule, MovingColor

FIXED, MOVING = np.random.default_rng(0).random((2, 41, 50))


@pytest.mark.parametrize("detail", list(FusionRule))
@pytest.mark.parametrize("approximation", list(FusionRule))
@pytest.mark.parametrize("wavelet", ["haar", "db2", "bior1.3"])
def test_slice_fused_with_itself_is_unchanged(wavelet, approximation, detail):
    assert np.allclose(fuse_slices(FIXED, FIXED, wavelet, approximation, detail), FIXED)


def test_each_rule_applies_to_its_own_subbands():
    # An even size and a narrow range, so that the result is neither cropped nor clipped.
    fixed = FIXED[:40] / 4 + 0.3
    moving = MOVING[:40] / 4 + 0.4
    fused = fuse_slices(fixed, moving, "haar", approximation=FusionRule.MAX, detail=FusionRule.MIN)

    fused_approximation, fused_details = pywt.dwt2(fused, "haar")
    fixed_approximation, fixed_details = pywt.dwt2(fixed, "haar")
    moving_approximation, moving_details = pywt.dwt2(moving, "haar")
    assert np.allclose(fused_approximation, np.maximum(fixed_approximation, moving_approximation))
    assert np.allclose(fused_details, np.minimum(fixed_details, moving_details))


def colorize_disjoint_pixels(moving_color):
    """Return the RGB values of a pixel with only fixed signal and of a pixel with only moving signal."""
    fixed = np.array([[0.8, 0.0]])
    moving = np.array([[0.0, 0.8]])
    fused = fuse_slices(fixed, moving, "haar", FusionRule.AVG, FusionRule.AVG)
    return colorize_fusion(fused, fixed, moving, moving_color)[0].tolist()


def test_fixed_is_green_and_moving_is_red():
    fixed_rgb, moving_rgb = colorize_disjoint_pixels(MovingColor.RED)
    assert fixed_rgb == [0, 204, 0]
    assert moving_rgb == [204, 0, 0]


def test_fixed_is_green_and_moving_is_gray():
    fixed_rgb, moving_rgb = colorize_disjoint_pixels(MovingColor.GRAY)
    assert fixed_rgb[0] == fixed_rgb[2] == 0
    assert fixed_rgb[1] > 0
    assert moving_rgb[0] == moving_rgb[1] == moving_rgb[2] > 0


def test_fusion_metrics_distinguish_the_mean_from_a_single_source():
    fixed, moving = np.random.default_rng(1).random((2, 500, 500))
    mean_metrics = compute_fusion_metrics(fixed, moving, fused=(fixed + moving) / 2)
    single_source_metrics = compute_fusion_metrics(fixed, moving, fused=fixed)
    assert mean_metrics["symmetry"] < 0.01
    assert single_source_metrics["symmetry"] > 0.45
    assert single_source_metrics["factor"] == pytest.approx(np.log(64), abs=0.02)
