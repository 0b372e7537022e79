"""The conversion of an aligned pair of heads to the network's input, and of its output to a transform.

Vectors are in mm along the array axes of the network's grid, so augmentation only has to mirror or rotate that grid.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pipeline.core.filters import gaussian_smooth
from pipeline.core.grid import AXIAL_DIRECTION, Grid
from pipeline.core.interpolation import sample_volume
from pipeline.core.resampling import resample_volume
from pipeline.core.transforms import DisplacementFieldTransform, Transform
from pipeline.core.vectors import compute_norms
from pipeline.core.volume import Volume
from pipeline.head.intensities import denormalize_ct
from pipeline.head.parameters import DEFORMABLE_METRIC
from pipeline.head.pyramid import HeadPyramid
from pipeline.learning.enums import GridCenter, InputType
from pipeline.learning.settings import PreprocessingConfig
from pipeline.registration.field_interpolator import FieldInterpolator
from pipeline.registration.mutual_information import create_mutual_information_metric
from pipeline.registration.parameters import MutualInformationParameters, PyramidLevel

# Trained models depend on every value below: a change requires new training.
_GRID_CENTER_OFFSET_MM = np.array([0, 0, -15])
_BONE_THRESHOLD_HU = 300
_CT_RANGE_HU = 1000

# The metric is evaluated at the initial transform and after each of three trial steps.
_TRIAL_METRICS = (
    replace(DEFORMABLE_METRIC, level=PyramidLevel.MEDIUM, sample_count=40_000),
    replace(DEFORMABLE_METRIC, level=PyramidLevel.MEDIUM, sample_count=40_000),
    replace(DEFORMABLE_METRIC, level=PyramidLevel.FINE, sample_count=80_000),
    replace(DEFORMABLE_METRIC, level=PyramidLevel.FINE, sample_count=120_000),
)
# With a gain of 2 or more, the trial steps diverge on a pair that is already aligned.
_TRIAL_STEP_GAIN = 1.8
_POOLING_SIGMAS_MM = (7.0, 18.0)
_NEWTON_DAMPING = 0.002
_FISHER_INFORMATION_SCALE = 0.01

_FIELD_SPACING_MM = 6.0
_FIELD_SIGMA_MM = 2.0
_FIELD_DECAY_DISTANCE_MM = 30

_INTENSITY_BIN_COUNT = 64


class _NewtonSteps(NamedTuple):
    steps_mm: np.ndarray  # (pooling sigmas, 3, *grid.shape)
    fisher_information: np.ndarray  # (3, *grid.shape)


def create_network_grid(
    fixed: HeadPyramid, preprocessing: PreprocessingConfig, direction: np.ndarray = AXIAL_DIRECTION
) -> Grid:
    """Create the grid of the network's input and output, in the fixed image's coordinates."""
    center_mm = fixed.head.center_mm + _GRID_CENTER_OFFSET_MM
    if preprocessing.center is GridCenter.EYES and fixed.eyes:
        center_mm[2] = np.mean([eye.center_mm[2] for eye in fixed.eyes])
    return Grid.from_center(preprocessing.shape, preprocessing.spacing_mm, center_mm, direction)


def _resample_to_8_bits(pyramid: HeadPyramid, grid: Grid, transform: Transform | None = None) -> np.ndarray:
    """Resample the intensities, and quantize them to 256 levels from 0 to 1."""
    intensities = resample_volume(pyramid.fine, grid, transform).voxels
    if pyramid.modality == "CT":
        # Everything below water is background, and bone is darkened towards its appearance in MR.
        values_hu = denormalize_ct(intensities).clip(0)
        intensities = np.where(values_hu > _BONE_THRESHOLD_HU, values_hu - _BONE_THRESHOLD_HU, values_hu) / _CT_RANGE_HU
    return np.rint(intensities.clip(0, 1) * 255) / 255


def _apply_gaussian_pooling(components: np.ndarray, grid: Grid) -> np.ndarray:
    return np.array(
        [
            [gaussian_smooth(Volume(component, grid), sigma_mm).voxels for component in components]
            for sigma_mm in _POOLING_SIGMAS_MM
        ]
    )


def _compute_newton_steps(
    fixed: HeadPyramid, moving: HeadPyramid, transform: Transform, grid: Grid, parameters: MutualInformationParameters
) -> _NewtonSteps:
    """Compute the local Newton steps that increase mutual information, starting from `transform`."""
    metric = create_mutual_information_metric(fixed, moving, transform, parameters)
    moving_points_mm = transform.transform_points(metric.points_mm)
    displaced_mm = transform.rigid.invert().transform_points(moving_points_mm).astype(np.float32)
    _, gradients = metric.get_value_and_derivative(displaced_mm, transform.rigid)
    gradients = gradients @ grid.direction.T.astype(np.float32)

    sample_count = len(gradients)
    # The derivative of each sample's log-likelihood per mm, and the fraction of a voxel that each sample represents.
    scores = gradients * np.float32(sample_count / metric.weight) * grid.contains_points(metric.points_mm)[:, None]
    voxel_fraction = np.float32(metric.weight / sample_count * 1000 / grid.voxel_volume_mm3)
    interpolator = FieldInterpolator(grid, metric.points_mm)
    total_scores = interpolator.scatter_gradients(scores) * voxel_fraction
    fisher_information = interpolator.scatter_gradients(scores**2) * voxel_fraction

    curvature = _apply_gaussian_pooling(fisher_information, grid) + _NEWTON_DAMPING
    return _NewtonSteps(_apply_gaussian_pooling(total_scores, grid) / curvature, fisher_information)


def _compute_gradient_features(
    fixed: HeadPyramid, moving: HeadPyramid, initial: Transform, grid: Grid
) -> list[np.ndarray]:
    """Compute channels that describe the local misalignment, independently of the modalities.

    The first Newton step gives the direction of the misalignment but little about its magnitude. The magnitude
    follows from the change of the Newton step over three trial steps.
    """
    step_channels: list[np.ndarray] = []
    trial_field_mm = np.zeros((*grid.shape, 3), np.float32)
    transform = initial
    for index, parameters in enumerate(_TRIAL_METRICS):
        if index > 0:
            transform = convert_prediction_to_transform(trial_field_mm, grid, initial, fixed)
        newton = _compute_newton_steps(fixed, moving, transform, grid, parameters)
        step_channels.extend(newton.steps_mm.reshape(-1, *grid.shape))
        trial_field_mm += _TRIAL_STEP_GAIN * np.moveaxis(newton.steps_mm[-1], 0, -1)
    confidence_channels = np.log1p(newton.fisher_information / _FISHER_INFORMATION_SCALE) / 2
    return [*confidence_channels, *step_channels]


def compute_network_input(
    fixed: HeadPyramid, moving: HeadPyramid, initial: Transform, grid: Grid, preprocessing: PreprocessingConfig
) -> np.ndarray:
    """Compute the input of shape (*grid.shape, channels), with `moving` resampled through `initial`."""
    if preprocessing.input_type is InputType.INTENSITIES:
        channels = [_resample_to_8_bits(moving, grid, initial), _resample_to_8_bits(fixed, grid)]
    else:
        channels = [
            resample_volume(moving.coarse, grid, initial).voxels,
            resample_volume(fixed.coarse, grid).voxels,
            resample_volume(fixed.head.brain, grid).voxels,
            *_compute_gradient_features(fixed, moving, initial, grid),
        ]
    return np.stack(channels, -1).astype(np.float32)


def _map_fixed_to_moving_intensities(
    fixed_values: np.ndarray, moving_values: np.ndarray, brain_mask: np.ndarray, valid_mask: np.ndarray
) -> np.ndarray:
    """Replace each fixed intensity by the mean moving intensity of its bin. The brain has separate bins."""
    fixed_bins = (fixed_values.clip(0, 1) * (_INTENSITY_BIN_COUNT - 1)).astype(int) + _INTENSITY_BIN_COUNT * brain_mask
    sums = np.bincount(fixed_bins[valid_mask], moving_values[valid_mask], minlength=2 * _INTENSITY_BIN_COUNT)
    counts = np.bincount(fixed_bins[valid_mask], minlength=2 * _INTENSITY_BIN_COUNT)
    means = sums / (counts + 1e-3)
    return means[fixed_bins] * valid_mask


def compute_loss_images(
    fixed: HeadPyramid, moving: HeadPyramid, initial: Transform, grid: Grid, preprocessing: PreprocessingConfig
) -> np.ndarray:
    """Compute the moving image, the fixed image and the weights of the unsupervised loss, channels last.

    For gradient features, the images have twice the resolution of `grid`, and the fixed image is mapped to the
    moving image's intensities, because correlation assumes a linear relation between the two.
    """
    if preprocessing.input_type is InputType.INTENSITIES:
        images = [_resample_to_8_bits(moving, grid, initial), _resample_to_8_bits(fixed, grid), np.ones(grid.shape)]
        return np.stack(images, -1)

    # Mapping the intensities on a finer grid, before smoothing, keeps the edges of both images in the same positions.
    fine_grid = Grid(tuple(4 * size - 3 for size in grid.shape), grid.origin_mm, grid.spacing_vectors / 4)
    fixed_values = resample_volume(fixed.fine, fine_grid, fill_value=np.nan).voxels
    moving_values = resample_volume(moving.fine, fine_grid, initial, fill_value=np.nan).voxels
    valid_mask = np.isfinite(fixed_values + moving_values)
    fixed_values = np.nan_to_num(fixed_values)
    moving_values = np.nan_to_num(moving_values) * valid_mask
    brain_mask = resample_volume(fixed.head.brain, fine_grid).voxels > 0.5
    mapped_values = _map_fixed_to_moving_intensities(fixed_values, moving_values, brain_mask, valid_mask)
    weights = valid_mask * resample_volume(fixed.head.body, fine_grid).voxels
    images = [
        gaussian_smooth(Volume(values, fine_grid), fine_grid.spacing_mm).voxels[::2, ::2, ::2]
        for values in (moving_values, mapped_values, weights)
    ]
    return np.stack(images, -1)


def convert_prediction_to_transform(
    prediction: np.ndarray, grid: Grid, initial: Transform, fixed: HeadPyramid
) -> DisplacementFieldTransform:
    """Create the transform that applies the (*grid.shape, 3) `prediction` and then `initial`.

    Outside `grid`, the predicted displacement decays to zero.
    """
    field_grid = Grid.from_points(fixed.head.body.grid.get_corners(), _FIELD_SPACING_MM)
    points_mm = field_grid.get_points()
    nearest_mm = grid.index_to_physical(grid.physical_to_index(points_mm).clip(0, np.array(grid.shape) - 1))
    decay = np.exp(-((compute_norms(points_mm - nearest_mm) / _FIELD_DECAY_DISTANCE_MM) ** 2))
    lps_components = np.moveaxis(prediction @ grid.direction, -1, 0)
    smoothed_components = [gaussian_smooth(Volume(component, grid), _FIELD_SIGMA_MM) for component in lps_components]
    displacements_mm = np.stack([sample_volume(component, nearest_mm) * decay for component in smoothed_components], -1)
    mapped_mm = initial.transform_points(points_mm + displacements_mm)
    return DisplacementFieldTransform.from_mapped_points(initial.rigid, field_grid, mapped_mm)
