"""Spatial transforms. The result of a registration maps fixed-image points to moving-image points, in LPS mm."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol, Self

import numpy as np
from scipy.spatial.transform import Rotation

from pipeline.core.grid import Grid
from pipeline.core.interpolation import displace_point
from pipeline.core.kernels import parallel_kernel, prange

# A displacement field whose gradient norm is below 1 everywhere cannot fold and is invertible.
_MAX_GRADIENT_NORM = 0.7
_MAX_INVERSE_SPACING_MM = 4.01
_MAX_INVERSION_ITERATIONS = 60
_INVERSION_TOLERANCE_MM = 0.01


class Transform(Protocol):
    """An invertible mapping between two patient coordinate systems."""

    @property
    def rigid(self) -> RigidTransform:
        """The rigid component."""

    def transform_points(self, points_mm: np.ndarray) -> np.ndarray:
        """Map (..., 3) points."""

    def invert(self) -> Self:
        """Return the inverse transform."""


@dataclass(frozen=True, eq=False)
class RigidTransform:
    """A rotation and a translation in mm, as a 4x4 matrix. The default is the identity."""

    matrix: np.ndarray = field(default_factory=lambda: np.eye(4))

    @classmethod
    def from_point_pair(cls, source_mm: np.ndarray, target_mm: np.ndarray, rotation: Rotation) -> RigidTransform:
        """Create the transform with the given rotation that maps the point `source_mm` to `target_mm`."""
        matrix = np.eye(4)
        matrix[:3, :3] = rotation.as_matrix()
        matrix[:3, 3] = target_mm - matrix[:3, :3] @ source_mm
        return cls(matrix)

    @classmethod
    def from_landmarks(cls, source_mm: np.ndarray, target_mm: np.ndarray) -> RigidTransform:
        """Fit the transform that maps (n, 3) source points to the corresponding target points, by least squares."""
        source_centroid = source_mm.mean(axis=0, dtype=float)
        target_centroid = target_mm.mean(axis=0, dtype=float)
        rotation = Rotation.align_vectors(target_mm - target_centroid, source_mm - source_centroid)[0]
        return cls.from_point_pair(source_centroid, target_centroid, rotation)

    @property
    def rigid(self) -> RigidTransform:
        """The rigid component, which is the transform itself."""
        return self

    @property
    def rotation(self) -> Rotation:
        """The rotation about the origin."""
        return Rotation.from_matrix(self.matrix[:3, :3])

    def transform_points(self, points_mm: np.ndarray) -> np.ndarray:
        """Map (..., 3) points."""
        return points_mm @ self.matrix[:3, :3].T + self.matrix[:3, 3]

    def invert(self) -> RigidTransform:
        """Return the inverse transform."""
        return RigidTransform(np.linalg.inv(self.matrix))

    def __matmul__(self, first: RigidTransform) -> RigidTransform:
        """Return the composition `p -> self(first(p))`."""
        return RigidTransform(self.matrix @ first.matrix)


@dataclass(frozen=True, eq=False)
class DisplacementFieldTransform:
    """The transform `p -> rigid(p + u(p))`, where `u` is a displacement field.

    `displacements_mm` holds the LPS components of `u` as float32, with shape (3, *field_grid.shape). The field is
    trilinear between the points of `field_grid` and constant beyond its border.
    """

    rigid: RigidTransform
    field_grid: Grid
    displacements_mm: np.ndarray

    @classmethod
    def from_mapped_points(
        cls, rigid: RigidTransform, field_grid: Grid, mapped_mm: np.ndarray
    ) -> DisplacementFieldTransform:
        """Create the transform with the given rigid component that maps `field_grid.get_points()` to `mapped_mm`."""
        displacements_mm = rigid.invert().transform_points(mapped_mm) - field_grid.get_points()
        return cls(rigid, field_grid, np.ascontiguousarray(np.moveaxis(displacements_mm, -1, 0), np.float32))

    def transform_points(self, points_mm: np.ndarray) -> np.ndarray:
        """Map (..., 3) points."""
        flat_points_mm = np.ascontiguousarray(points_mm, float).reshape(-1, 3)
        displaced_mm = _displace_points(self.displacements_mm, self.field_grid.physical_to_index_matrix, flat_points_mm)
        return self.rigid.transform_points(displaced_mm.reshape(points_mm.shape))

    def scale_field(self, factor: float) -> DisplacementFieldTransform:
        """Multiply the displacements by `factor`, and keep the rigid component."""
        return DisplacementFieldTransform(self.rigid, self.field_grid, self.displacements_mm * np.float32(factor))

    def limit_gradient(self) -> DisplacementFieldTransform:
        """Scale the field down, if necessary, until it is guaranteed to be invertible and free of folding."""
        # An upper bound on the squared Frobenius norm of the gradient within each grid cell.
        squared_norm_bounds = np.zeros(np.array(self.field_grid.shape) - 1)
        for axis, spacing_mm in enumerate(self.field_grid.spacing_mm):
            squared_derivatives = (np.diff(self.displacements_mm, axis=axis + 1) ** 2).sum(axis=0) / spacing_mm**2
            # Take the maximum over the four cell edges that are parallel to `axis`.
            for other_axis in {0, 1, 2} - {axis}:
                upper_edges = np.delete(squared_derivatives, 0, other_axis)
                lower_edges = np.delete(squared_derivatives, -1, other_axis)
                squared_derivatives = np.maximum(upper_edges, lower_edges)
            squared_norm_bounds += squared_derivatives
        norm_bound = np.sqrt(squared_norm_bounds.max() + 1e-12)
        return self.scale_field(min(1.0, _MAX_GRADIENT_NORM / norm_bound))

    def compose_with(self, first: RigidTransform) -> DisplacementFieldTransform:
        """Return the composition `p -> self(first(p))`."""
        field_grid = self.field_grid.apply_transform(first.invert().matrix)
        mapped_mm = self.transform_points(self.field_grid.get_points())
        return DisplacementFieldTransform.from_mapped_points(self.rigid @ first, field_grid, mapped_mm)

    def invert(self) -> DisplacementFieldTransform:
        """Return the numerical inverse, which is cached. The gradient norm must be below 1: see `limit_gradient`."""
        return self._inverse

    @cached_property
    def _inverse(self) -> DisplacementFieldTransform:
        # The inverse of a trilinear field is not trilinear on the same grid, so a coarse grid is subdivided.
        grid = self.field_grid
        subdivisions = int(np.ceil(grid.spacing_mm.max() / _MAX_INVERSE_SPACING_MM))
        fine_shape = tuple((size - 1) * subdivisions + 1 for size in grid.shape)
        fine_grid = Grid(fine_shape, grid.origin_mm, grid.spacing_vectors / subdivisions)
        inverse_displacements_mm = _invert_displacement_field(
            self.displacements_mm, grid.physical_to_index_matrix, fine_grid.get_points(), self.rigid.matrix
        )
        inverse_grid = fine_grid.apply_transform(self.rigid.matrix)
        return DisplacementFieldTransform(self.rigid.invert(), inverse_grid, inverse_displacements_mm)


def compute_jacobian_determinant(transform: Transform, points_mm: np.ndarray) -> np.ndarray:
    """Compute the local volume ratio of `transform` (moving over fixed) by central differences.

    `points_mm` is (n, 3) in fixed-image coordinates. Returns shape (n,); a value <= 0 means folding.
    """
    derivative_x, derivative_y, derivative_z = (
        transform.transform_points(points_mm + half_step_mm) - transform.transform_points(points_mm - half_step_mm)
        for half_step_mm in np.eye(3) / 2
    )
    return np.einsum("ni,ni->n", derivative_x, np.cross(derivative_y, derivative_z))


@parallel_kernel
def _displace_points(
    displacements_mm: np.ndarray, physical_to_field_index: np.ndarray, points_mm: np.ndarray
) -> np.ndarray:
    displaced_mm = np.empty_like(points_mm)
    for point in prange(len(points_mm)):
        x, y, z = displace_point(
            displacements_mm, physical_to_field_index, points_mm[point, 0], points_mm[point, 1], points_mm[point, 2]
        )
        displaced_mm[point, 0] = x
        displaced_mm[point, 1] = y
        displaced_mm[point, 2] = z
    return displaced_mm


@parallel_kernel
def _invert_displacement_field(
    displacements_mm: np.ndarray, physical_to_field_index: np.ndarray, targets_mm: np.ndarray, matrix: np.ndarray
) -> np.ndarray:
    """Solve `(p + d) + u(p + d) = p` for `d` at each target point `p`, and rotate `d` by `matrix`.

    `targets_mm` is (slices, rows, columns, 3) and the result is (3, slices, rows, columns). The fixed-point
    iteration converges where the gradient norm of `u` is below 1.
    """
    inverse_mm = np.empty((3, *targets_mm.shape[:3]), np.float32)
    for k in prange(len(targets_mm)):
        for j, i in np.ndindex(targets_mm.shape[1:3]):
            target_x = targets_mm[k, j, i, 0]
            target_y = targets_mm[k, j, i, 1]
            target_z = targets_mm[k, j, i, 2]
            dx = 0.0
            dy = 0.0
            dz = 0.0
            for _ in range(_MAX_INVERSION_ITERATIONS):
                x, y, z = displace_point(
                    displacements_mm, physical_to_field_index, target_x + dx, target_y + dy, target_z + dz
                )
                dx = dx + target_x - x
                dy = dy + target_y - y
                dz = dz + target_z - z
                if abs(target_x - x) + abs(target_y - y) + abs(target_z - z) < _INVERSION_TOLERANCE_MM:
                    break
            for axis in range(3):
                inverse_mm[axis, k, j, i] = matrix[axis, 0] * dx + matrix[axis, 1] * dy + matrix[axis, 2] * dz
    return inverse_mm
