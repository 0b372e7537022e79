"""Normalization of CT and MR intensities to [0, 1], with high contrast between the tissues of the head."""

import numpy as np

from pipeline.core.filters import compute_local_mean, downsample_and_smooth
from pipeline.core.interpolation import apply_lookup_table
from pipeline.core.resampling import resample_volume
from pipeline.core.volume import Volume
from pipeline.head.masks import HeadMasks

# Brain, fluid and muscle lie within 50 HU of water, and get over a third of the range. Metal is clipped to bone.
_CT_KNOTS_HU = (-1000, -150, 0, 50, 200, 1300)
_CT_KNOTS_NORMALIZED = np.array([0, 5, 11, 23, 27, 32]) / 32
_CT_TABLE_INPUTS_HU = np.arange(_CT_KNOTS_HU[0], _CT_KNOTS_HU[-1] + 0.1, 0.25)
_CT_TABLE = np.interp(_CT_TABLE_INPUTS_HU, _CT_KNOTS_HU, _CT_KNOTS_NORMALIZED).astype(np.float32)

_BIAS_FIELD_SPACING_MM = 4
_BIAS_FIELD_SIGMA_MM = 30.0
_NOISE_FLOOR_FRACTION = 0.02  # of the 90th percentile within the body
_MAX_LOG_SIGNAL_DEFICIT = 0.8  # a voxel that is darker than its local mean by more is bone or air
_MIN_TISSUE_SIGNAL = 0.3  # after bias correction, which scales tissue to about 1
_WHITE_PERCENTILE = 99.5


def normalize_ct(hounsfield_units: np.ndarray) -> np.ndarray:
    """Map Hounsfield units to [0, 1], piecewise linearly."""
    return apply_lookup_table(hounsfield_units, _CT_TABLE, _CT_KNOTS_HU[0], _CT_KNOTS_HU[-1])


def denormalize_ct(normalized: np.ndarray) -> np.ndarray:
    """Map the results of `normalize_ct` back to Hounsfield units."""
    return np.interp(normalized, _CT_KNOTS_NORMALIZED, _CT_KNOTS_HU)


def _estimate_bias_correction(mr: Volume, head: HeadMasks) -> Volume:
    """Estimate the reciprocal of the receive coil's bias field, on the grid of `head`."""
    coarse = resample_volume(downsample_and_smooth(mr, _BIAS_FIELD_SPACING_MM), head.body.grid)
    body = head.body.voxels > 0
    noise_floor = _NOISE_FLOOR_FRACTION * np.percentile(coarse.voxels[body], 90) + 1e-9
    log_signal = coarse.with_voxels(np.log(np.maximum(coarse.voxels, noise_floor)))

    # Bone and air carry no information about the bias field.
    body_mean = compute_local_mean(log_signal, body, _BIAS_FIELD_SIGMA_MM).voxels
    tissue = body & (log_signal.voxels > body_mean - _MAX_LOG_SIGNAL_DEFICIT)
    log_bias = compute_local_mean(log_signal, tissue, _BIAS_FIELD_SIGMA_MM).voxels
    # A local mean underestimates a gradient at the mask's boundary. The local mean of the residual corrects that.
    residual = log_signal.with_voxels(log_signal.voxels - log_bias)
    log_bias += compute_local_mean(residual, tissue, _BIAS_FIELD_SIGMA_MM).voxels
    return log_signal.with_voxels(np.exp(-np.maximum(log_bias, log_bias[body].min())))


def _normalize_mr(mr: Volume, head: HeadMasks) -> np.ndarray:
    signal = resample_volume(_estimate_bias_correction(mr, head), mr.grid).voxels
    signal *= mr.voxels
    subsampled = signal[::2, ::3, ::3]
    tissue_signal = subsampled[subsampled > _MIN_TISSUE_SIGNAL]
    if len(tissue_signal):
        signal /= np.percentile(tissue_signal, _WHITE_PERCENTILE)
    return signal.clip(0, 1, out=signal)


def normalize_intensities(volume: Volume, modality: str, head: HeadMasks) -> Volume:
    """Map `volume` to [0, 1]: a CT by a constant table, an MR by bias field correction and percentile scaling."""
    if modality == "CT":
        return volume.with_voxels(normalize_ct(volume.voxels))
    return volume.with_voxels(_normalize_mr(volume, head))
