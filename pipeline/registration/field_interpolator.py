"""Trilinear interpolation of a displacement field at constant points, and its transpose."""

import numpy as np
from numpy import float32, uint64

from pipeline.core.grid import Grid
from pipeline.core.kernels import parallel_kernel, prange

# Constant, so that the order of summation does not depend on the number of threads.
_PARTITION_COUNT = 2


@parallel_kernel
def _displace_points(
    field: np.ndarray, points_mm: np.ndarray, cell_indices: np.ndarray, fractions: np.ndarray, strides: np.ndarray
) -> np.ndarray:
    displaced_mm = np.empty_like(points_mm)
    stride_k = strides[0]
    stride_j = strides[1]
    stride_i = strides[2]
    for n in prange(len(points_mm)):
        fraction_k = fractions[n, 0]
        fraction_j = fractions[n, 1]
        fraction_i = fractions[n, 2]
        k0_j0 = cell_indices[n]
        k0_j1 = k0_j0 + stride_j
        k1_j0 = k0_j0 + stride_k
        k1_j1 = k1_j0 + stride_j
        for axis in range(3):
            component = field[axis]
            value_k0_j0 = component[k0_j0] + fraction_i * (component[k0_j0 + stride_i] - component[k0_j0])
            value_k0_j1 = component[k0_j1] + fraction_i * (component[k0_j1 + stride_i] - component[k0_j1])
            value_k1_j0 = component[k1_j0] + fraction_i * (component[k1_j0 + stride_i] - component[k1_j0])
            value_k1_j1 = component[k1_j1] + fraction_i * (component[k1_j1 + stride_i] - component[k1_j1])
            value_k0 = value_k0_j0 + fraction_j * (value_k0_j1 - value_k0_j0)
            value_k1 = value_k1_j0 + fraction_j * (value_k1_j1 - value_k1_j0)
            displaced_mm[n, axis] = points_mm[n, axis] + value_k0 + fraction_k * (value_k1 - value_k0)
    return displaced_mm


@parallel_kernel
def _scatter_gradients(
    gradients: np.ndarray, cell_indices: np.ndarray, fractions: np.ndarray, strides: np.ndarray, sums: np.ndarray
) -> None:
    """Add to the (partitions, nodes, 3) `sums`. Each thread has its own partition, so there is no data race."""
    stride_k = strides[0]
    stride_j = strides[1]
    stride_i = strides[2]
    partition_count = len(sums)
    for partition in prange(partition_count):
        start = partition * len(gradients) // partition_count
        stop = (partition + 1) * len(gradients) // partition_count
        for n in range(start, stop):
            fraction_k = fractions[n, 0]
            fraction_j = fractions[n, 1]
            fraction_i = fractions[n, 2]
            for offset_k, weight_k in ((uint64(0), float32(1) - fraction_k), (stride_k, fraction_k)):
                for offset_j, weight_j in ((uint64(0), float32(1) - fraction_j), (stride_j, fraction_j)):
                    node = cell_indices[n] + offset_k + offset_j
                    weight = weight_k * weight_j
                    for axis in range(3):
                        sums[partition, node, axis] += gradients[n, axis] * (weight - weight * fraction_i)
                        sums[partition, node + stride_i, axis] += gradients[n, axis] * (weight * fraction_i)


class FieldInterpolator:
    """Interpolates fields of shape (3, *field_grid.shape) at the (n, 3) `points_mm`, with precomputed weights."""

    def __init__(self, field_grid: Grid, points_mm: np.ndarray) -> None:
        self._shape = field_grid.shape
        self._points_mm = points_mm
        # Just below the last node, so that every cell has an upper neighbor.
        max_indices = np.array(field_grid.shape) - 1.001
        indices = field_grid.physical_to_index(points_mm).clip(0, max_indices)
        lower_indices = indices.astype(uint64)
        self._strides = np.array([self._shape[1] * self._shape[2], self._shape[2], 1], uint64)
        self._cell_indices = lower_indices @ self._strides
        self._fractions = (indices - lower_indices).astype(float32)

    def displace_points(self, field: np.ndarray) -> np.ndarray:
        """Return each point plus the displacement that `field` has there."""
        flat_field = field.reshape(3, -1)
        return _displace_points(flat_field, self._points_mm, self._cell_indices, self._fractions, self._strides)

    def scatter_gradients(self, gradients: np.ndarray) -> np.ndarray:
        """Distribute (n, 3) `gradients` from the points to the nodes: the transpose of the interpolation."""
        sums = np.zeros((_PARTITION_COUNT, np.prod(self._shape), 3), float32)
        _scatter_gradients(gradients, self._cell_indices, self._fractions, self._strides, sums)
        return np.ascontiguousarray(sums.sum(0).T).reshape(3, *self._shape)
