"""Intensity-based metrics of how well two images agree under a transform (fixed to moving)."""

import numpy as np

from pipeline.core.grid import Grid
from pipeline.core.information import compute_mutual_information
from pipeline.core.interpolation import sample_at_offsets, sample_volume
from pipeline.core.transforms import Transform
from pipeline.core.vectors import create_sphere_directions
from pipeline.core.volume import Volume
from pipeline.quality.metrics import ImageSimilarity

# 9 mm wide, like the customary window of 9 voxels at 1 mm.
_NCC_WINDOW_OFFSETS_MM = Grid.from_center((5, 5, 5), 2.0, (0, 0, 0)).get_points().reshape(-1, 3)
_MAX_NCC_WINDOW_COUNT = 1500
# The high-pass filter: the first offset's intensity minus the median on a sphere about it.
_HIGH_PASS_RADIUS_MM = 4.5
_HIGH_PASS_OFFSETS_MM = np.vstack([np.zeros(3), _HIGH_PASS_RADIUS_MM * create_sphere_directions(12)])
_HIGH_PASS_BIN_COUNT = 8


def _compute_local_ncc(fixed: Volume, moving: Volume, transform: Transform, points_mm: np.ndarray) -> float:
    stride = len(points_mm) // _MAX_NCC_WINDOW_COUNT + 1
    windows_mm = points_mm[::stride, None] + _NCC_WINDOW_OFFSETS_MM
    fixed_values = sample_volume(fixed, windows_mm)
    moving_values = sample_volume(moving, transform.transform_points(windows_mm))
    fixed_values -= fixed_values.mean(1, keepdims=True)
    moving_values -= moving_values.mean(1, keepdims=True)
    covariances = (fixed_values * moving_values).sum(1)
    variance_products = (fixed_values**2).sum(1) * (moving_values**2).sum(1)
    return float((covariances**2 / (variance_products + 1e-9)).mean())


def compute_image_similarity(
    fixed: Volume, moving: Volume, transform: Transform, points_mm: np.ndarray
) -> ImageSimilarity:
    """Compute the similarity of two images with intensities in [0, 1], at (n, 3) points of the fixed image."""
    fixed_values = sample_volume(fixed, points_mm)
    moving_values = sample_volume(moving, transform.transform_points(points_mm))
    return ImageSimilarity(
        mutual_information=compute_mutual_information(fixed_values, moving_values),
        ncc=_compute_local_ncc(fixed, moving, transform, points_mm),
    )


def _compute_high_pass_ranks(neighborhoods: np.ndarray) -> np.ndarray:
    """Return the rank in [0, 1) of each point's high-pass response, given its intensities at the filter's offsets."""
    responses = neighborhoods[:, 0] - np.median(neighborhoods[:, 1:], axis=1)
    # Ties get equal ranks; otherwise two uniform images would appear to agree.
    return np.searchsorted(np.sort(responses), responses) / max(len(responses), 1)


def compute_high_pass_mutual_information(
    fixed: Volume, moving: Volume, transform: Transform, points_mm: np.ndarray
) -> float:
    """Compute the mutual information, in nats, of image detail finer than about 5 mm at (n, 3) fixed points.

    The bias of the finite sample is subtracted, so unrelated images give about 0.
    """
    fixed_neighborhoods = sample_at_offsets(fixed, points_mm, _HIGH_PASS_OFFSETS_MM, np.nan)
    mapped_mm = transform.transform_points(points_mm[:, None] + _HIGH_PASS_OFFSETS_MM)
    moving_neighborhoods = sample_volume(moving, mapped_mm, np.nan)
    valid_mask = np.isfinite(fixed_neighborhoods + moving_neighborhoods).all(1)
    fixed_ranks = _compute_high_pass_ranks(fixed_neighborhoods[valid_mask])
    moving_ranks = _compute_high_pass_ranks(moving_neighborhoods[valid_mask])
    bias = (_HIGH_PASS_BIN_COUNT - 1) ** 2 / (2 * max(len(fixed_ranks), 1))
    return max(compute_mutual_information(fixed_ranks, moving_ranks, _HIGH_PASS_BIN_COUNT) - bias, 0.0)
