"""Resampling of a volume onto another grid, through a transform."""

import numpy as np
from numpy.typing import DTypeLike

from pipeline.core.grid import Grid
from pipeline.core.interpolation import apply_affine, displace_point, get_kernel_slice_offsets, interpolate_value
from pipeline.core.kernels import parallel_kernel, prange, to_kernel_array
from pipeline.core.transforms import DisplacementFieldTransform, RigidTransform, Transform
from pipeline.core.volume import Volume

# A displacement field is practically linear over this distance, so it is evaluated only this often along a row.
_FIELD_SAMPLING_INTERVAL_MM = 2


def resample_volume(
    volume: Volume,
    grid: Grid,
    transform: Transform | None = None,
    fill_value: float = 0.0,
    dtype: DTypeLike = np.float32,
) -> Volume:
    """Resample `volume` onto `grid` with a single trilinear interpolation.

    `transform` maps points of `grid` (fixed) to points of `volume` (moving); None is the identity. Voxels that map
    outside `volume` get `fill_value`. Values are rounded if `dtype` is a signed integer type.
    """
    field_transform = _to_field_transform(transform or RigidTransform())
    output = np.empty(grid.shape, dtype)
    slice_origins_mm = grid.origin_mm + np.outer(grid.slice_positions, grid.spacing_vectors[0])
    field_stride = max(1, round(_FIELD_SAMPLING_INTERVAL_MM / grid.spacing_mm[2]))
    should_round = output.dtype.kind == "i"
    _resample_rows(
        to_kernel_array(volume.voxels),
        volume.grid.physical_to_index_matrix @ field_transform.rigid.matrix,
        get_kernel_slice_offsets(volume.grid),
        field_transform.displacements_mm,
        field_transform.field_grid.physical_to_index_matrix,
        slice_origins_mm,
        np.ascontiguousarray(grid.spacing_vectors),
        field_stride,
        float(fill_value),
        should_round,
        output,
    )
    return Volume(output, grid)


def _to_field_transform(transform: Transform) -> DisplacementFieldTransform:
    """Give a rigid transform a zero displacement field, so that one kernel serves both transform types."""
    if isinstance(transform, DisplacementFieldTransform):
        return transform
    if not isinstance(transform, RigidTransform):
        raise TypeError(
            f"transform must be a RigidTransform or a DisplacementFieldTransform, not {type(transform).__name__}"
        )
    field_grid = Grid.from_center((2, 2, 2), spacing_mm=1, center_mm=(0, 0, 0))
    return DisplacementFieldTransform(transform, field_grid, np.zeros((3, *field_grid.shape), np.float32))


@parallel_kernel
def _resample_rows(
    voxels: np.ndarray,
    displaced_to_index: np.ndarray,
    slice_offsets: np.ndarray,
    displacements_mm: np.ndarray,
    physical_to_field_index: np.ndarray,
    slice_origins_mm: np.ndarray,
    spacing_vectors: np.ndarray,
    field_stride: int,
    fill_value: float,
    should_round: bool,
    output: np.ndarray,
) -> None:
    """Fill `output` row by row. The transform is exact at every `field_stride`-th column and linear in between."""
    slice_count, row_count, column_count = output.shape
    for flat_row in prange(slice_count * row_count):
        slice_index = flat_row // row_count
        row = flat_row % row_count
        row_x = slice_origins_mm[slice_index, 0] + row * spacing_vectors[1, 0]
        row_y = slice_origins_mm[slice_index, 1] + row * spacing_vectors[1, 1]
        row_z = slice_origins_mm[slice_index, 2] + row * spacing_vectors[1, 2]
        x, y, z = displace_point(displacements_mm, physical_to_field_index, row_x, row_y, row_z)
        k, j, i = apply_affine(displaced_to_index, x, y, z)
        for start_column in range(0, column_count, field_stride):
            end_column = start_column + field_stride
            end_x = row_x + end_column * spacing_vectors[2, 0]
            end_y = row_y + end_column * spacing_vectors[2, 1]
            end_z = row_z + end_column * spacing_vectors[2, 2]
            x, y, z = displace_point(displacements_mm, physical_to_field_index, end_x, end_y, end_z)
            end_k, end_j, end_i = apply_affine(displaced_to_index, x, y, z)
            dk = (end_k - k) / field_stride
            dj = (end_j - j) / field_stride
            di = (end_i - i) / field_stride
            for step in range(min(field_stride, column_count - start_column)):
                value = interpolate_value(
                    voxels, slice_offsets, k + step * dk, j + step * dj, i + step * di, fill_value
                )
                output[slice_index, row, start_column + step] = np.rint(value) if should_round else value
            k = end_k
            j = end_j
            i = end_i
