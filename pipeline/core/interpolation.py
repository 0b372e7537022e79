"""Trilinear interpolation of volumes at arbitrary points, and lookup tables.

In the kernels, (k, j, i) is a continuous (slice, row, column) index and (x, y, z) is a point in LPS mm.
"""

import numpy as np

from pipeline.core.grid import Grid
from pipeline.core.kernels import inline_kernel, parallel_kernel, prange, to_kernel_array
from pipeline.core.volume import Volume


@inline_kernel
def apply_affine(matrix: np.ndarray, x: float, y: float, z: float) -> tuple[float, float, float]:
    """Map one point by a 4x4 affine matrix."""
    return (
        matrix[0, 0] * x + matrix[0, 1] * y + matrix[0, 2] * z + matrix[0, 3],
        matrix[1, 0] * x + matrix[1, 1] * y + matrix[1, 2] * z + matrix[1, 3],
        matrix[2, 0] * x + matrix[2, 1] * y + matrix[2, 2] * z + matrix[2, 3],
    )


@inline_kernel
def get_neighbor_indices(position: float, size: int) -> tuple[np.uint64, np.uint64, np.float32]:
    """Return the lower and upper neighbor on one axis and the weight of the upper one, clamped to [0, size - 1]."""
    clamped = min(max(np.float32(position), np.float32(0)), np.float32(size - 1))
    lower = max(min(int(clamped), size - 2), 0)
    upper = min(lower + 1, size - 1)
    # With unsigned indices, numba omits the wraparound check for negative ones.
    return np.uint64(lower), np.uint64(upper), clamped - np.float32(lower)


@inline_kernel
def interpolate_with_gradient(voxels: np.ndarray, k: float, j: float, i: float) -> tuple[float, float, float, float]:
    """Return the trilinear value at a continuous index, then its derivatives with respect to k, j and i."""
    k0, k1, weight_k = get_neighbor_indices(k, voxels.shape[0])
    j0, j1, weight_j = get_neighbor_indices(j, voxels.shape[1])
    i0, i1, weight_i = get_neighbor_indices(i, voxels.shape[2])

    # Along i, on the four cell edges. The digits select the lower (0) or upper (1) neighbor in k and in j.
    corner_00 = np.float32(voxels[k0, j0, i0])
    corner_01 = np.float32(voxels[k0, j1, i0])
    corner_10 = np.float32(voxels[k1, j0, i0])
    corner_11 = np.float32(voxels[k1, j1, i0])
    delta_i_00 = np.float32(voxels[k0, j0, i1]) - corner_00
    delta_i_01 = np.float32(voxels[k0, j1, i1]) - corner_01
    delta_i_10 = np.float32(voxels[k1, j0, i1]) - corner_10
    delta_i_11 = np.float32(voxels[k1, j1, i1]) - corner_11
    value_00 = corner_00 + weight_i * delta_i_00
    value_01 = corner_01 + weight_i * delta_i_01
    value_10 = corner_10 + weight_i * delta_i_10
    value_11 = corner_11 + weight_i * delta_i_11

    # Along j, in the two slices.
    delta_j_0 = value_01 - value_00
    delta_j_1 = value_11 - value_10
    value_0 = value_00 + weight_j * delta_j_0
    value_1 = value_10 + weight_j * delta_j_1
    delta_i_0 = delta_i_00 + weight_j * (delta_i_01 - delta_i_00)
    delta_i_1 = delta_i_10 + weight_j * (delta_i_11 - delta_i_10)

    # Along k.
    delta_k = value_1 - value_0
    delta_j = delta_j_0 + weight_k * (delta_j_1 - delta_j_0)
    delta_i = delta_i_0 + weight_k * (delta_i_1 - delta_i_0)
    return value_0 + weight_k * delta_k, delta_k, delta_j, delta_i


@inline_kernel
def _convert_slice_offset_to_index(slice_offsets: np.ndarray, offset: float) -> float:
    lower = min(max(int(np.searchsorted(slice_offsets, offset)) - 1, 0), len(slice_offsets) - 2)
    return lower + (offset - slice_offsets[lower]) / (slice_offsets[lower + 1] - slice_offsets[lower])


@inline_kernel
def interpolate_value(
    voxels: np.ndarray, slice_offsets: np.ndarray, k: float, j: float, i: float, fill_value: float
) -> float:
    """Return the trilinear value, or `fill_value` more than half a voxel beyond the outermost voxel centers.

    `k` is a slice offset, unless `slice_offsets` is empty (see `get_kernel_slice_offsets`).
    """
    if len(slice_offsets):
        k = _convert_slice_offset_to_index(slice_offsets, k)
    slice_count, row_count, column_count = voxels.shape
    if -0.5 <= k <= slice_count - 0.5 and -0.5 <= j <= row_count - 0.5 and -0.5 <= i <= column_count - 0.5:
        return interpolate_with_gradient(voxels, k, j, i)[0]
    return fill_value


@inline_kernel
def displace_point(
    displacements_mm: np.ndarray, physical_to_field_index: np.ndarray, x: float, y: float, z: float
) -> tuple[float, float, float]:
    """Add a (3, slices, rows, columns) displacement field to one point."""
    k, j, i = apply_affine(physical_to_field_index, x, y, z)
    return (
        x + interpolate_with_gradient(displacements_mm[0], k, j, i)[0],
        y + interpolate_with_gradient(displacements_mm[1], k, j, i)[0],
        z + interpolate_with_gradient(displacements_mm[2], k, j, i)[0],
    )


def get_kernel_slice_offsets(grid: Grid) -> np.ndarray:
    """Return `grid.slice_offsets` as a kernel argument: an empty array stands for uniform slice spacing."""
    return np.empty(0) if grid.slice_offsets is None else grid.slice_offsets


@parallel_kernel
def _sample_points(
    voxels: np.ndarray,
    physical_to_index: np.ndarray,
    slice_offsets: np.ndarray,
    points_mm: np.ndarray,
    offsets_mm: np.ndarray,
    fill_value: float,
) -> np.ndarray:
    values = np.empty((len(points_mm), len(offsets_mm)), np.float32)
    for point in prange(len(points_mm)):
        for offset in range(len(offsets_mm)):
            x = points_mm[point, 0] + offsets_mm[offset, 0]
            y = points_mm[point, 1] + offsets_mm[offset, 1]
            z = points_mm[point, 2] + offsets_mm[offset, 2]
            k, j, i = apply_affine(physical_to_index, x, y, z)
            values[point, offset] = interpolate_value(voxels, slice_offsets, k, j, i, fill_value)
    return values


def sample_at_offsets(
    volume: Volume, points_mm: np.ndarray, offsets_mm: np.ndarray, fill_value: float = 0.0
) -> np.ndarray:
    """Interpolate `volume` at every sum of one of (..., 3) points and one of (..., 3) offsets.

    Returns float32, with the leading axes of `points_mm` followed by the leading axes of `offsets_mm`.
    """
    values = _sample_points(
        to_kernel_array(volume.voxels),
        volume.grid.physical_to_index_matrix,
        get_kernel_slice_offsets(volume.grid),
        np.ascontiguousarray(points_mm, float).reshape(-1, 3),
        np.ascontiguousarray(offsets_mm, float).reshape(-1, 3),
        float(fill_value),
    )
    return values.reshape(points_mm.shape[:-1] + offsets_mm.shape[:-1])


def sample_volume(volume: Volume, points_mm: np.ndarray, fill_value: float = 0.0) -> np.ndarray:
    """Interpolate `volume` at (..., 3) points. Returns float32, with `fill_value` outside the volume."""
    return sample_at_offsets(volume, points_mm, np.zeros(3), fill_value)


@parallel_kernel
def _sample_points_with_gradients(
    voxels: np.ndarray, physical_to_index: np.ndarray, points_mm: np.ndarray
) -> np.ndarray:
    samples = np.empty((len(points_mm), 4), np.float32)
    for point in prange(len(points_mm)):
        k, j, i = apply_affine(physical_to_index, points_mm[point, 0], points_mm[point, 1], points_mm[point, 2])
        value, delta_k, delta_j, delta_i = interpolate_with_gradient(voxels, k, j, i)
        samples[point, 0] = value
        samples[point, 1] = delta_k
        samples[point, 2] = delta_j
        samples[point, 3] = delta_i
    return samples


def sample_with_gradients(volume: Volume, points_mm: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (n,) values and the (n, 3) LPS gradients per mm at (n, 3) points.

    The slice spacing must be uniform. Points outside the volume are clamped to its border.
    """
    physical_to_index = volume.grid.physical_to_index_matrix
    samples = _sample_points_with_gradients(to_kernel_array(volume.voxels), physical_to_index, points_mm)
    return samples[:, 0], samples[:, 1:] @ physical_to_index[:3, :3].astype(np.float32)


@parallel_kernel
def _gather_table_entries(
    values: np.ndarray, table: np.ndarray, min_value: float, entries_per_unit: float
) -> np.ndarray:
    entries = np.empty(len(values), np.float32)
    for index in prange(len(values)):
        position = (np.float32(values[index]) - min_value) * entries_per_unit + np.float32(0.5)
        clamped = min(max(position, np.float32(0)), np.float32(len(table) - 1))
        entries[index] = table[np.uint32(clamped)]
    return entries


def apply_lookup_table(values: np.ndarray, table: np.ndarray, min_value: float, max_value: float) -> np.ndarray:
    """Map each value to the nearest entry of a table that spans [`min_value`, `max_value`] in equal steps."""
    entries_per_unit = np.float32((len(table) - 1) / (max_value - min_value))
    entries = _gather_table_entries(to_kernel_array(values).ravel(), table, np.float32(min_value), entries_per_unit)
    return entries.reshape(values.shape)
