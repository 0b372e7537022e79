"""Rigid transforms in the form that global searches use.

A pose is seven numbers: a unit quaternion (x, y, z, w), and the position in mm to which a chosen center maps.
"""

from collections.abc import Callable, Iterable

import numpy as np
from scipy.spatial.transform import Rotation

from pipeline.core.grid import Grid
from pipeline.core.interpolation import apply_affine
from pipeline.core.kernels import inline_kernel
from pipeline.core.transforms import RigidTransform

QUATERNION_SIZE = 4
POSE_SIZE = 7


def convert_poses_to_matrices(poses: np.ndarray) -> np.ndarray:
    """Convert (n, 7) poses to (n, 3, 4) matrices, which apply to points relative to the center."""
    rotation_matrices = Rotation.from_quat(poses[:, :QUATERNION_SIZE]).as_matrix()
    return np.concatenate([rotation_matrices, poses[:, QUATERNION_SIZE:, None]], axis=2)


def convert_poses_to_transforms(poses: np.ndarray, center_mm: np.ndarray) -> list[RigidTransform]:
    """Convert (n, 7) poses to transforms, each of which maps `center_mm` to its pose's position."""
    return [
        RigidTransform.from_point_pair(center_mm, pose[QUATERNION_SIZE:], Rotation.from_quat(pose[:QUATERNION_SIZE]))
        for pose in poses
    ]


def compose_with_voxel_lookup(matrices: np.ndarray, grid: Grid) -> np.ndarray:
    """Return (n, 3, 4) float32 matrices whose results truncate to the index of the nearest voxel of `grid`."""
    physical_to_index = grid.physical_to_index_matrix[:3]
    lookup_matrices = physical_to_index[:, :3] @ matrices
    lookup_matrices[..., 3] += physical_to_index[:, 3] + 0.5
    return lookup_matrices.astype(np.float32)


@inline_kernel
def get_flat_voxel_indices(lookup_matrix: np.ndarray, points: np.ndarray, shape: tuple[int, int, int]) -> np.ndarray:
    """Return the flat voxel index of each of the (3, n) `points`, or -1 outside `shape`.

    `lookup_matrix` is one result of `compose_with_voxel_lookup`.
    """
    matrix = lookup_matrix.copy()  # a local copy cannot alias the output, so the loop is vectorized
    flat_indices = np.empty(points.shape[1], np.int32)
    slice_count, row_count, column_count = shape
    for n in range(len(flat_indices)):
        k, j, i = apply_affine(matrix, points[0, n], points[1, n], points[2, n])
        is_inside = (k >= 0) & (k < slice_count) & (j >= 0) & (j < row_count) & (i >= 0) & (i < column_count)
        flat_indices[n] = (np.int32(k) * row_count + np.int32(j)) * column_count + np.int32(i) if is_inside else -1
    return flat_indices


def select_distinct_transforms(
    transforms: Iterable[RigidTransform], are_distinct: Callable[[RigidTransform, RigidTransform], bool], max_count: int
) -> list[RigidTransform]:
    """Select, in order, up to `max_count` of `transforms` that are each distinct from all selected before."""
    selected: list[RigidTransform] = []
    for transform in transforms:
        if len(selected) == max_count:
            break
        if all(are_distinct(transform, other) for other in selected):
            selected.append(transform)
    return selected
