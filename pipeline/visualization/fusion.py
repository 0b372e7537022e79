"""Wavelet fusion of two aligned slices. All slices hold brightness values in [0, 1]."""

from collections.abc import Callable

import numpy as np
import pywt

from pipeline.core.information import compute_mutual_information
from pipeline.core.kernels import parallel_kernel, prange
from pipeline.visualization.options import FusionRule, MovingColor

_METRIC_BIN_COUNT = 64
# With a gray moving image, both images contribute to the green channel, so both are attenuated.
_GRAY_FIXED_WEIGHT = 0.45
_GRAY_MOVING_WEIGHT = 0.75


def _compute_mean(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (first + second) / 2


_MERGE_FUNCTIONS: dict[FusionRule, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    FusionRule.MIN: np.minimum,
    FusionRule.AVG: _compute_mean,
    FusionRule.MAX: np.maximum,
}


def fuse_slices(
    fixed: np.ndarray, moving: np.ndarray, wavelet: str, approximation: FusionRule, detail: FusionRule
) -> np.ndarray:
    """Merge the single-level 2D wavelet coefficients of both slices by the given rules, and reconstruct a slice."""
    if approximation == detail == FusionRule.AVG:
        return _compute_mean(fixed, moving)  # the wavelet transform is linear, so every wavelet gives the mean
    fixed_approximation, fixed_details = pywt.dwt2(fixed, wavelet)
    moving_approximation, moving_details = pywt.dwt2(moving, wavelet)
    fused_approximation = _MERGE_FUNCTIONS[approximation](fixed_approximation, moving_approximation)
    fused_details = tuple(map(_MERGE_FUNCTIONS[detail], fixed_details, moving_details))
    fused = pywt.idwt2((fused_approximation, fused_details), wavelet)
    # The reconstruction rounds an odd size up to an even one.
    return fused[: fixed.shape[0], : fixed.shape[1]].clip(0, 1)


def colorize_fusion(fused: np.ndarray, fixed: np.ndarray, moving: np.ndarray, moving_color: MovingColor) -> np.ndarray:
    """Convert to 8-bit RGB. `fused` sets the brightness, and the ratio of `fixed` to `moving` sets the hue."""
    rgb = _colorize_pixels(
        np.ascontiguousarray(fused, np.float32).ravel(),
        np.ascontiguousarray(fixed, np.float32).ravel(),
        np.ascontiguousarray(moving, np.float32).ravel(),
        moving_color == MovingColor.GRAY,
    )
    return rgb.reshape(*fused.shape, 3)


def compute_fusion_metrics(fixed: np.ndarray, moving: np.ndarray, fused: np.ndarray) -> dict[str, float]:
    """Compute the fusion factor and the fusion symmetry.

    "factor" is the sum of the mutual information of `fused` with each source, in nats. "symmetry" ranges from 0
    (both sources contribute equally) to 0.5 (only one contributes).
    """
    fixed_information = compute_mutual_information(fixed, fused, _METRIC_BIN_COUNT)
    moving_information = compute_mutual_information(moving, fused, _METRIC_BIN_COUNT)
    factor = fixed_information + moving_information
    return {"factor": factor, "symmetry": abs(fixed_information / max(factor, 1e-9) - 0.5)}


@parallel_kernel
def _colorize_pixels(fused: np.ndarray, fixed: np.ndarray, moving: np.ndarray, is_moving_gray: bool) -> np.ndarray:
    rgb = np.empty((len(fused), 3), np.uint8)
    for pixel in prange(len(fused)):
        # The gain is 255 where the fused value is the mean of the two sources.
        gain = np.float32(2 * 255) * fused[pixel] / max(fixed[pixel] + moving[pixel], np.float32(1e-6))
        red = moving[pixel] * gain
        green = fixed[pixel] * gain
        if is_moving_gray:
            red = np.float32(_GRAY_MOVING_WEIGHT) * red
            green = np.float32(_GRAY_FIXED_WEIGHT) * green + red
        rgb[pixel, 0] = min(red, np.float32(255))
        rgb[pixel, 1] = min(green, np.float32(255))
        rgb[pixel, 2] = rgb[pixel, 0] if is_moving_gray else 0
    return rgb
