"""Loss functions. Displacement fields have shape (batch, slices, rows, columns, 3), in mm along the array axes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

type Tensor = Any

_NCC_WINDOW_SIZE = 9
_NCC_EPSILON = 1e-7
# Keeps the gradient of the square root finite at an error of zero.
_DISTANCE_EPSILON_MM2 = 1e-3
_AXIS_CONTRACTIONS = ("bzyxc,Zz->bZyxc", "bzyxc,Yy->bzYxc", "bzyxc,Xx->bzyXc")


def _apply_separable_filter(values: Tensor, matrices: Sequence[np.ndarray]) -> Tensor:
    """Multiply each spatial axis of (batch, z, y, x, channel) `values` by its (output size, input size) matrix."""
    for contraction, matrix in zip(_AXIS_CONTRACTIONS, matrices):
        values = ops.einsum(contraction, values, matrix.astype(np.float32))
    return values


def _create_box_filter_matrix(size: int) -> np.ndarray:
    indices = np.arange(size)
    is_in_window = np.abs(indices[:, None] - indices) <= _NCC_WINDOW_SIZE // 2
    return is_in_window / is_in_window.sum(1, keepdims=True)


def _create_linear_interpolation_matrix(input_size: int, output_size: int) -> np.ndarray:
    positions = np.linspace(0, input_size - 1, output_size)
    return (1 - np.abs(positions[:, None] - np.arange(input_size))).clip(0)


def compute_local_ncc(first: Tensor, second: Tensor) -> Tensor:
    """Compute the squared correlation in the 9x9x9 window around each voxel of two (batch, z, y, x) images."""
    moments = ops.stack([first, second, first * first, second * second, first * second], -1)
    local_moments = _apply_separable_filter(moments, [_create_box_filter_matrix(size) for size in first.shape[1:]])
    first_mean, second_mean, first_square_mean, second_square_mean, product_mean = ops.unstack(local_moments, axis=-1)
    covariance = product_mean - first_mean * second_mean
    first_variance = ops.relu(first_square_mean - first_mean**2)
    second_variance = ops.relu(second_square_mean - second_mean**2)
    return covariance**2 / (first_variance * second_variance + _NCC_EPSILON)


def _compute_mean_squared_gradient(field: Tensor, spacing_mm: float) -> Tensor:
    return sum(ops.mean((ops.diff(field, axis=axis) / spacing_mm) ** 2) for axis in (1, 2, 3)) / 3


def _warp_images(images: Tensor, field: Tensor, spacing_mm: float) -> Tensor:
    """Resample `images` through `field`. Both have the same extent, but the images may have a finer grid."""
    image_shape = tuple(images.shape[1:])
    field_shape = tuple(field.shape[1:4])
    if image_shape != field_shape:
        field = _apply_separable_filter(field, list(map(_create_linear_interpolation_matrix, field_shape, image_shape)))
    image_spacing_mm = spacing_mm * (field_shape[0] - 1) / (image_shape[0] - 1)
    index_offsets = ops.transpose(field, (0, 4, 1, 2, 3)) / image_spacing_mm
    coordinates = index_offsets + np.indices(image_shape, np.float32)
    warped_images = [
        ops.image.map_coordinates(images[index], coordinates[index], order=1, fill_mode="nearest")
        for index in range(images.shape[0])
    ]
    return ops.stack(warped_images)


def compute_unsupervised_loss(field: Tensor, images: Tensor, spacing_mm: float, smoothness_weight: float) -> Tensor:
    """Compute one minus the local NCC, plus the weighted mean squared gradient of `field`.

    The channels of `images` are the moving image, the fixed image and the weight of each voxel.
    """
    moving, fixed, weights = ops.unstack(images, axis=-1)
    local_ncc = compute_local_ncc(_warp_images(moving, field, spacing_mm), fixed)
    similarity = ops.sum(local_ncc * weights) / ops.sum(weights)
    return 1 - similarity + smoothness_weight * _compute_mean_squared_gradient(field, spacing_mm)


def compute_supervised_loss(field: Tensor, target: Tensor, spacing_mm: float, smoothness_weight: float) -> Tensor:
    """Compute the mean distance to the target field in mm, plus the weighted mean squared gradient of `field`.

    The channels of `target` are the three components of the target field and the weight of each voxel.
    """
    errors_mm = field - target[..., :3]
    weights = target[..., 3]
    distances_mm = ops.sqrt(ops.sum(errors_mm**2, axis=-1) + _DISTANCE_EPSILON_MM2)
    mean_distance_mm = ops.sum(distances_mm * weights) / ops.sum(weights)
    return mean_distance_mm + smoothness_weight * _compute_mean_squared_gradient(field, spacing_mm)


def compute_dice_loss(probabilities: Tensor, labels: Tensor) -> Tensor:
    """Compute one minus the soft Dice coefficient over the batch, averaged over the channels."""
    voxel_axes = (0, 1, 2, 3)
    intersection = ops.sum(probabilities * labels, axis=voxel_axes)
    total = ops.sum(probabilities**2 + labels**2, axis=voxel_axes)
    return ops.mean(1 - (2 * intersection + 1) / (total + 1))
