"""Mapping of image intensities to display brightness in [0, 1]."""

from collections.abc import Callable
from functools import partial

import numpy as np

from pipeline.core.interpolation import apply_lookup_table

type WindowFunction = Callable[[np.ndarray], np.ndarray]

SOFT_TISSUE_RANGE_HU = (-70, 250)

# A piecewise linear window that shows all tissues in one image: brain gets half the range, fat and bone the rest.
_CT_KNOTS_HU = (-1000, -150, 0, 70, 300, 1500)
_CT_KNOT_BRIGHTNESS = (0, 0.08, 0.2, 0.7, 0.82, 1)
_MIN_HU = _CT_KNOTS_HU[0]
_MAX_HU = _CT_KNOTS_HU[-1]
_CT_TABLE = np.interp(np.arange(_MIN_HU, _MAX_HU + 1), _CT_KNOTS_HU, _CT_KNOT_BRIGHTNESS).astype(np.float32)
_LINEAR_TABLE = np.linspace(0, 1, 4096, dtype=np.float32)
_WHITE_LEVEL_SAMPLE_COUNT = 200_000
_WHITE_LEVEL_PERCENTILE = 99


def estimate_white_level(voxels: np.ndarray) -> float:
    """Estimate the intensity to display as white, for a modality with arbitrary units. The result is positive."""
    # An odd stride does not sample the same columns in every row of an image of even width.
    stride = max(1, voxels.size // _WHITE_LEVEL_SAMPLE_COUNT) | 1
    samples = voxels.ravel()[::stride]
    foreground = samples[samples >= samples.mean()]
    return max(float(np.percentile(foreground, _WHITE_LEVEL_PERCENTILE)), 1e-6)


def create_linear_window_function(min_value: float, max_value: float) -> WindowFunction:
    """Create a function that maps [`min_value`, `max_value`] linearly to [0, 1], and clips values beyond it."""
    return partial(apply_lookup_table, table=_LINEAR_TABLE, min_value=min_value, max_value=max_value)


def create_window_function(voxels: np.ndarray, modality: str) -> WindowFunction:
    """Create the default window for any part of `voxels`: a fixed curve for CT, otherwise 0 to the white level."""
    if modality == "CT":
        return partial(apply_lookup_table, table=_CT_TABLE, min_value=_MIN_HU, max_value=_MAX_HU)
    return create_linear_window_function(0, estimate_white_level(voxels))
