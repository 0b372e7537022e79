"""Separable linear filters along the array axes of a volume: smoothing, downsampling and slice subdivision."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage, sparse

from pipeline.core.grid import Grid
from pipeline.core.kernels import parallel_kernel, prange, to_kernel_array
from pipeline.core.volume import Volume

# A narrower Gaussian has no effect on neighboring voxels.
_MIN_SIGMA_VOXELS = 0.3
_MIN_DOWNSAMPLED_SIZE = 4
# Smaller filter weights are set to zero, which keeps the filter matrices sparse.
_MIN_GAUSSIAN_WEIGHT = 0.02
_MIN_CUBIC_WEIGHT = 0.01
_GLOBAL_MEAN_WEIGHT = 1e-3


def downsample_and_smooth(volume: Volume, spacing_mm: ArrayLike, sigma_mm: ArrayLike = 0.0) -> Volume:
    """Average blocks of whole voxels to approximate `spacing_mm`, then apply a Gaussian filter.

    `spacing_mm` and `sigma_mm` are scalars or one value per array axis. The result is float32 and has uniform
    slice spacing.
    """
    grid = volume.grid
    voxels = to_kernel_array(volume.voxels)
    max_factors = np.maximum(np.array(grid.shape) // _MIN_DOWNSAMPLED_SIZE, 1)
    factors = np.clip(np.rint(np.asarray(spacing_mm) / grid.spacing_mm), 1, max_factors).astype(int)
    sigmas_voxels = np.asarray(sigma_mm) / (grid.spacing_mm * factors)
    for axis in range(3):
        is_nonuniform = axis == 0 and grid.slice_offsets is not None
        if factors[axis] > 1 or sigmas_voxels[axis] > _MIN_SIGMA_VOXELS or is_nonuniform:
            positions = grid.slice_positions if axis == 0 else np.arange(grid.shape[axis])
            matrix = _create_downsampling_matrix(positions, factors[axis], sigmas_voxels[axis])
            voxels = _apply_filter_matrix(voxels, matrix, axis)
    origin_mm = grid.origin_mm + (factors - 1) / 2 @ grid.spacing_vectors
    output_grid = Grid(voxels.shape, origin_mm, grid.spacing_vectors * factors[:, None])
    return Volume(voxels.astype(np.float32, copy=False), output_grid)


def gaussian_smooth(volume: Volume, sigma_mm: ArrayLike) -> Volume:
    """Apply a Gaussian filter without downsampling. The result is float32 and has uniform slice spacing."""
    return downsample_and_smooth(volume, spacing_mm=0.0, sigma_mm=sigma_mm)


def subdivide_slices(volume: Volume, max_spacing_mm: float) -> Volume:
    """Interpolate additional slices until the slice spacing, which must be uniform, is at most `max_spacing_mm`.

    Linear interpolation blurs more between thick slices than on them, which biases a similarity metric. The kernel
    used here, the mean of the interpolating and the approximating cubic B-spline, blurs almost equally everywhere.
    """
    grid = volume.grid
    subdivisions = int(np.ceil(grid.spacing_mm[0] / max_spacing_mm))
    if subdivisions < 2:
        return volume
    positions = np.arange((grid.shape[0] - 1) * subdivisions + 1) / subdivisions
    impulse_responses = []
    for impulse in np.eye(grid.shape[0]):
        interpolating = ndimage.map_coordinates(impulse, [positions], mode="nearest", prefilter=True)
        approximating = ndimage.map_coordinates(impulse, [positions], mode="nearest", prefilter=False)
        impulse_responses.append(interpolating + approximating)
    matrix = np.array(impulse_responses).T
    matrix[np.abs(matrix) < _MIN_CUBIC_WEIGHT] = 0
    voxels = _apply_filter_matrix(volume.voxels, matrix / matrix.sum(axis=1, keepdims=True), axis=0)
    return Volume(voxels, Grid(voxels.shape, grid.origin_mm, grid.spacing_vectors / [[subdivisions], [1], [1]]))


def compute_local_mean(volume: Volume, weights: np.ndarray, sigma_mm: float) -> Volume:
    """Compute the weighted local mean of `volume` by normalized convolution with a Gaussian.

    Far from any voxel with a nonzero weight, the result tends to the global weighted mean.
    """
    weighted_voxels = volume.voxels * weights
    local_sums = gaussian_smooth(volume.with_voxels(weighted_voxels), sigma_mm)
    local_weights = gaussian_smooth(volume.with_voxels(weights), sigma_mm).voxels
    global_mean = weighted_voxels.sum() / weights.sum()
    numerator = local_sums.voxels + _GLOBAL_MEAN_WEIGHT * global_mean
    return local_sums.with_voxels(numerator / (local_weights + _GLOBAL_MEAN_WEIGHT))


def _create_downsampling_matrix(positions: np.ndarray, factor: int, sigma_voxels: float) -> np.ndarray:
    """Create the matrix that resamples `positions` uniformly, averages blocks of `factor` samples, then smooths."""
    output_size = len(positions) // factor
    matrix = np.zeros((output_size, len(positions)))
    matrix[:, : output_size * factor] = np.repeat(np.eye(output_size), factor, axis=1) / factor
    uniform_positions = np.arange(len(positions))
    if not np.array_equal(positions, uniform_positions):
        impulse_responses = [np.interp(uniform_positions, positions, impulse) for impulse in np.eye(len(positions))]
        matrix = matrix @ np.array(impulse_responses).T
    if sigma_voxels > _MIN_SIGMA_VOXELS:
        distances = np.arange(output_size)[:, None] - np.arange(output_size)
        gaussian = np.exp(-0.5 * (distances / sigma_voxels) ** 2)
        gaussian[gaussian < _MIN_GAUSSIAN_WEIGHT] = 0
        matrix = gaussian / gaussian.sum(axis=1, keepdims=True) @ matrix
    return matrix


def _apply_filter_matrix(voxels: np.ndarray, matrix: np.ndarray, axis: int) -> np.ndarray:
    """Multiply every line of `voxels` along `axis` by a mostly zero (output size, input size) matrix."""
    csr_matrix = sparse.csr_array(matrix.astype(np.float32))
    row_starts = csr_matrix.indptr.astype(np.uint32)
    input_indices = csr_matrix.indices.astype(np.uint32)
    output_shape = list(voxels.shape)
    output_shape[axis] = len(matrix)
    if axis == 2:
        filtered = _filter_last_axis(voxels.reshape(-1, voxels.shape[2]), row_starts, input_indices, csr_matrix.data)
    else:
        blocks = voxels.reshape(1, len(voxels), -1) if axis == 0 else voxels
        filtered = _filter_middle_axis(blocks, row_starts, input_indices, csr_matrix.data)
    return filtered.reshape(output_shape)


@parallel_kernel
def _filter_middle_axis(
    blocks: np.ndarray, row_starts: np.ndarray, input_indices: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Apply a CSR matrix along the middle axis of a 3D array."""
    block_count, _, line_length = blocks.shape
    output_size = len(row_starts) - 1
    output = np.empty((block_count, output_size, line_length), np.float32)
    for flat_index in prange(block_count * output_size):
        block = flat_index // output_size
        output_index = flat_index % output_size
        output_line = output[block, output_index]
        output_line[:] = 0
        for tap in range(row_starts[output_index], row_starts[output_index + 1]):
            weight = weights[tap]
            input_line = blocks[block, input_indices[tap]]
            for i in range(line_length):
                output_line[i] += weight * np.float32(input_line[i])
    return output


@parallel_kernel
def _filter_last_axis(
    lines: np.ndarray, row_starts: np.ndarray, input_indices: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Apply a CSR matrix along the last axis of a 2D array."""
    output_size = len(row_starts) - 1
    output = np.empty((len(lines), output_size), np.float32)
    for line in prange(len(lines)):
        for output_index in range(output_size):
            total = np.float32(0)
            for tap in range(row_starts[output_index], row_starts[output_index + 1]):
                total += weights[tap] * np.float32(lines[line, input_indices[tap]])
            output[line, output_index] = total
    return output
