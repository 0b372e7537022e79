"""An ultrasound volume in the frame of its probe, and its segmentation."""

from dataclasses import dataclass

import numpy as np

from pipeline.core.errors import InvalidInputError
from pipeline.core.filters import compute_local_mean, downsample_and_smooth, gaussian_smooth
from pipeline.core.grid import Grid
from pipeline.core.resampling import resample_volume
from pipeline.core.vectors import compute_norms
from pipeline.core.volume import Volume

# The boundary label covers this distance on each side of the liver's surface.
BOUNDARY_HALF_WIDTH_MM = 2.5
# A voxel belongs to a label if its probability is higher.
LABEL_THRESHOLD = 0.5

_MIN_VOLUME_ML = 50
_MAX_EXTENT_MM = 400.0
_GEOMETRY_SPACING_MM = 3.0
# The percentage of the foreground that may lie behind the apex.
_APEX_OUTLIER_PERCENTILE = 1
_NEAR_FIELD_THICKNESS_MM = 6

_ANTIALIASING_SIGMA_VOXELS = 0.3
# Before it is smoothed, the volume may be downsampled until the sigma is this fraction of its spacing.
_MIN_SIGMA_TO_SPACING_RATIO = 0.6
_TISSUE_PERCENTILE = 80

_FAN_SPACING_MM = 2.0
_FAN_SIGMA_MM = 2.5
_FAN_THRESHOLD = 0.8

_LOCAL_CONTRAST_SIGMA_MM = 10.0
_LOCAL_CONTRAST_OFFSET = 0.1
_LOCAL_CONTRAST_GAIN = 2


@dataclass(frozen=True, eq=False)
class UltrasoundVolume:
    """B-mode intensities on a grid whose array axes are elevation, depth and lateral."""

    intensities: Volume  # normalized to about 1 in tissue
    fan_mask: np.ndarray  # the field of view
    probe_mm: np.ndarray  # the center of the probe's face

    @property
    def grid(self) -> Grid:
        """The grid of the intensities, the fan mask and the segmentation."""
        return self.intensities.grid

    def compute_network_input(self) -> np.ndarray:
        """Compute the two input channels, shape (*grid.shape, 2).

        They are the intensity and its log ratio to the local mean, which reveals veins in acoustic shadows.
        """
        values = self.intensities.voxels
        local_mean = compute_local_mean(self.intensities, self.fan_mask, _LOCAL_CONTRAST_SIGMA_MM).voxels
        ratio = (values + _LOCAL_CONTRAST_OFFSET) / (local_mean + _LOCAL_CONTRAST_OFFSET)
        channels = np.stack([values, _LOCAL_CONTRAST_GAIN * np.log(ratio)], -1)
        return (channels * self.fan_mask[..., None]).astype(np.float32)

    def sample_points(self, mask: np.ndarray, max_count: int) -> np.ndarray:
        """Return the centers in mm of at most `max_count` voxels of `mask`, at equal intervals in array order."""
        indices = np.argwhere(mask)
        selection = np.linspace(0, len(indices) - 1, min(max_count, len(indices))).astype(int)
        return self.grid.index_to_physical(indices[selection])


@dataclass(frozen=True, eq=False)
class Segmentation:
    """Label probabilities from 0 to 1, on the grid of an `UltrasoundVolume`."""

    veins: np.ndarray
    boundary: np.ndarray
    liver: np.ndarray


def _get_foreground_points(b_mode: Volume) -> np.ndarray:
    """Return coarse points that cover the field of view, and validate its size."""
    coarse = downsample_and_smooth(b_mode, _GEOMETRY_SPACING_MM)
    points_mm = coarse.get_nonzero_points()
    volume_ml = len(points_mm) * coarse.grid.voxel_volume_mm3 / 1000
    if volume_ml < _MIN_VOLUME_ML:
        raise InvalidInputError(
            f"the ultrasound's field of view is {volume_ml:.0f} ml; the minimum is {_MIN_VOLUME_ML} ml"
        )
    extent_mm = np.ptp(points_mm, axis=0).max()
    if extent_mm > _MAX_EXTENT_MM:
        raise InvalidInputError(
            f"the ultrasound's field of view spans {extent_mm:.0f} mm; the limit is {_MAX_EXTENT_MM:.0f} mm"
        )
    return points_mm


def _compute_probe_direction(source_grid: Grid, depth_axis: np.ndarray) -> np.ndarray:
    """Compute the elevation, depth and lateral axes, with the last close to an in-plane axis of `source_grid`."""
    lateral_axis = min(source_grid.direction[1:], key=lambda axis: abs(axis @ depth_axis))
    lateral_axis = lateral_axis - depth_axis * (lateral_axis @ depth_axis)
    lateral_axis /= compute_norms(lateral_axis)
    return np.array([np.cross(lateral_axis, depth_axis), depth_axis, lateral_axis])


def _create_bounding_grid(points_mm: np.ndarray, direction: np.ndarray, spacing_mm: tuple[float, ...]) -> Grid:
    coordinates_mm = points_mm @ direction.T
    lower_mm = coordinates_mm.min(axis=0)
    upper_mm = coordinates_mm.max(axis=0)
    shape = np.ceil((upper_mm - lower_mm) / spacing_mm) + 1
    return Grid.from_center(shape, spacing_mm, (lower_mm + upper_mm) / 2 @ direction, direction)


def _compute_fan_mask(b_mode: Volume, grid: Grid) -> np.ndarray:
    # Downsampling first closes the gaps that anechoic veins and speckle leave.
    coarse = downsample_and_smooth(b_mode, _FAN_SPACING_MM)
    coverage = gaussian_smooth(coarse.with_voxels(coarse.voxels > 0), _FAN_SIGMA_MM)
    fan_mask = resample_volume(coverage, grid).voxels > _FAN_THRESHOLD
    if not fan_mask.any():
        raise InvalidInputError("the ultrasound has no contiguous field of view")
    return fan_mask


def resample_to_probe_frame(b_mode: Volume, apex_mm: np.ndarray, spacing_mm: tuple[float, ...]) -> UltrasoundVolume:
    """Resample `b_mode` along the axes of the probe whose beams start at `apex_mm`, and normalize its intensities.

    The lowest value of `b_mode` marks the voxels outside the field of view. `spacing_mm` is in the order elevation,
    depth, lateral. Raises `InvalidInputError` if the field of view or the apex is implausible.
    """
    b_mode = b_mode.with_voxels(np.subtract(b_mode.voxels, b_mode.voxels.min(), dtype=np.float32))
    points_mm = _get_foreground_points(b_mode)
    apex_to_center_mm = points_mm.mean(0) - apex_mm
    depths_mm = (points_mm - apex_mm) @ apex_to_center_mm / compute_norms(apex_to_center_mm)
    if not np.percentile(depths_mm, _APEX_OUTLIER_PERCENTILE) > 0:  # NaN fails
        raise InvalidInputError("the ultrasound's apex lies inside its field of view, not at the tip of the fan")
    depth_axis = apex_to_center_mm / compute_norms(apex_to_center_mm)
    direction = _compute_probe_direction(b_mode.grid, depth_axis)
    grid = _create_bounding_grid(points_mm, direction, spacing_mm)

    sigma_mm = _ANTIALIASING_SIGMA_VOXELS * np.abs(b_mode.grid.direction @ direction.T) @ spacing_mm
    smoothed = downsample_and_smooth(b_mode, sigma_mm / _MIN_SIGMA_TO_SPACING_RATIO, sigma_mm)
    values = resample_volume(smoothed, grid).voxels
    fan_mask = _compute_fan_mask(b_mode, grid)
    intensities = Volume(values / np.percentile(values[fan_mask], _TISSUE_PERCENTILE), grid)

    near_field_mm = points_mm[depths_mm <= depths_mm.min() + _NEAR_FIELD_THICKNESS_MM]
    probe_mm = apex_mm + depth_axis * compute_norms(near_field_mm - apex_mm).min()
    return UltrasoundVolume(intensities, fan_mask, probe_mm)
