"""The sampling grid of a volume: the mapping between voxel indices and patient coordinates."""

from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from numpy.typing import ArrayLike

# The LPS direction of each array axis (slice, row, column), in the standard display orientation.
AXIAL_DIRECTION = np.array([[0.0, 0, 1], [0, 1, 0], [1, 0, 0]])
CORONAL_DIRECTION = np.array([[0.0, 1, 0], [0, 0, -1], [1, 0, 0]])
SAGITTAL_DIRECTION = np.array([[1.0, 0, 0], [0, 0, -1], [0, 1, 0]])

_INDEX_TOLERANCE = 1e-3
_POSITION_TOLERANCE_MM = 0.01

# An index range for each array axis.
type Box = tuple[slice, ...]


def is_box_empty(box: Box) -> bool:
    """Return whether a box with explicit start and stop indices contains no voxel."""
    return any(axis_range.start >= axis_range.stop for axis_range in box)


@dataclass(frozen=True, eq=False)
class Grid:
    """The positions of voxel centers in LPS mm. Per-axis values are in array order: slice, row, column.

    Row `a` of `spacing_vectors` is the translation in mm for one step along array axis `a`. The vectors need not be
    orthogonal, which preserves gantry tilt. `slice_offsets` is set only for non-uniform slice spacing: the distance
    of each slice from the first, in units of `spacing_vectors[0]`, from 0 to `shape[0] - 1`.
    """

    shape: tuple[int, ...]
    origin_mm: np.ndarray
    spacing_vectors: np.ndarray
    slice_offsets: np.ndarray | None = None

    @classmethod
    def from_center(
        cls, shape: ArrayLike, spacing_mm: ArrayLike, center_mm: ArrayLike, direction: np.ndarray = AXIAL_DIRECTION
    ) -> Grid:
        """Create a uniform grid that is centered on `center_mm`. `spacing_mm` is a scalar or one value per axis."""
        voxel_counts = np.asarray(shape, int)
        spacing_vectors = direction * np.broadcast_to(spacing_mm, 3)[:, None]
        origin_mm = np.asarray(center_mm) - (voxel_counts - 1) / 2 @ spacing_vectors
        return cls(tuple(voxel_counts.tolist()), origin_mm, spacing_vectors)

    @classmethod
    def from_points(cls, points_mm: np.ndarray, spacing_mm: ArrayLike, margin_mm: float = 0.0) -> Grid:
        """Create the smallest axial grid that contains the (n, 3) points and a margin around them."""
        lower_mm = points_mm.min(axis=0).astype(float)
        upper_mm = points_mm.max(axis=0).astype(float)
        extent_mm = (upper_mm - lower_mm)[::-1] + 2 * margin_mm
        voxel_counts = np.ceil(extent_mm / spacing_mm) + 1
        return cls.from_center(np.maximum(voxel_counts, 2), spacing_mm, (lower_mm + upper_mm) / 2)

    @property
    def spacing_mm(self) -> np.ndarray:
        """The voxel spacing along each array axis. For non-uniform slices, the mean spacing."""
        return np.linalg.norm(self.spacing_vectors, axis=1)

    @property
    def direction(self) -> np.ndarray:
        """The LPS unit vector of each array axis, one per row."""
        return self.spacing_vectors / self.spacing_mm[:, None]

    @property
    def voxel_volume_mm3(self) -> float:
        """The volume of one voxel. For non-uniform slices, the mean volume."""
        return float(abs(np.linalg.det(self.spacing_vectors)))

    @property
    def slice_positions(self) -> np.ndarray:
        """`slice_offsets`, or 0, 1, 2, ... if the slice spacing is uniform."""
        if self.slice_offsets is None:
            return np.arange(float(self.shape[0]))
        return self.slice_offsets

    @property
    def physical_to_index_matrix(self) -> np.ndarray:
        """The 4x4 affine matrix from LPS mm to indices. For non-uniform slices, the first output is a slice offset."""
        matrix = np.eye(4)
        matrix[:3, :3] = np.linalg.inv(self.spacing_vectors).T
        matrix[:3, 3] = -matrix[:3, :3] @ self.origin_mm
        return matrix

    def index_to_physical(self, index: ArrayLike) -> np.ndarray:
        """Convert (..., 3) continuous indices to (..., 3) points in LPS mm."""
        index = np.array(index, float)
        if self.slice_offsets is not None:
            index[..., 0] = _interpolate_unbounded(index[..., 0], np.arange(self.shape[0]), self.slice_offsets)
        return index @ self.spacing_vectors + self.origin_mm

    def physical_to_index(self, points_mm: np.ndarray) -> np.ndarray:
        """Convert (..., 3) points in LPS mm to (..., 3) continuous indices."""
        index = (points_mm - self.origin_mm) @ np.linalg.inv(self.spacing_vectors)
        if self.slice_offsets is not None:
            index[..., 0] = _interpolate_unbounded(index[..., 0], self.slice_offsets, np.arange(self.shape[0]))
        return index

    def get_points(self) -> np.ndarray:
        """Return the center of every voxel, with shape (*shape, 3)."""
        return self.index_to_physical(np.moveaxis(np.indices(self.shape), 0, -1))

    def get_corners(self) -> np.ndarray:
        """Return the centers of the corner voxels, with shape (8, 3)."""
        end_indices = [(0, voxel_count - 1) for voxel_count in self.shape]
        return self.index_to_physical(list(product(*end_indices)))

    def is_close_to(self, other: Grid) -> bool:
        """Return whether both grids have the same shape and, up to rounding errors, the same voxel positions."""
        if self.shape != other.shape:
            return False
        if not np.allclose(self.slice_positions, other.slice_positions, atol=_INDEX_TOLERANCE):
            return False
        return bool(np.abs(self.get_corners() - other.get_corners()).max() < _POSITION_TOLERANCE_MM)

    def contains_points(self, points_mm: np.ndarray, margin_mm: float = 0.0) -> np.ndarray:
        """Return whether each of (..., 3) points lies at least `margin_mm` inside the outermost voxel centers."""
        index = self.physical_to_index(points_mm)
        margin = margin_mm / self.spacing_mm - _INDEX_TOLERANCE
        is_in_range = (index >= margin) & (index <= np.array(self.shape) - 1 - margin)
        return is_in_range[..., 0] & is_in_range[..., 1] & is_in_range[..., 2]

    def get_bounding_box(self, points_mm: np.ndarray, margin_mm: float = 0.0) -> Box:
        """Return the bounding box of (n, 3) points, clipped to the grid. It is empty if they lie outside the grid."""
        index = self.physical_to_index(points_mm)
        margin = margin_mm / self.spacing_mm
        starts = np.floor(index.min(axis=0) - margin + _INDEX_TOLERANCE).clip(0, self.shape)
        stops = np.ceil(index.max(axis=0) + margin + 1 - _INDEX_TOLERANCE).clip(0, self.shape)
        return tuple(slice(int(start), int(stop)) for start, stop in zip(starts, stops))

    def apply_transform(self, matrix: np.ndarray) -> Grid:
        """Return the grid whose voxel centers are this grid's, mapped by a 4x4 affine matrix."""
        linear_part = matrix[:3, :3]
        origin_mm = linear_part @ self.origin_mm + matrix[:3, 3]
        return replace(self, origin_mm=origin_mm, spacing_vectors=self.spacing_vectors @ linear_part.T)

    def crop(self, box: Box) -> Grid:
        """Return the grid of the voxels in `box`, which must have explicit start and stop indices."""
        shape = tuple(axis_range.stop - axis_range.start for axis_range in box)
        origin_mm = self.index_to_physical([axis_range.start for axis_range in box])
        if self.slice_offsets is None or shape[0] < 2:
            return Grid(shape, origin_mm, self.spacing_vectors)
        slice_range = box[0]
        offsets = self.slice_offsets[slice_range] - self.slice_offsets[slice_range.start]
        mean_step = offsets[-1] / (shape[0] - 1)
        return Grid(shape, origin_mm, self.spacing_vectors * [[mean_step], [1], [1]], offsets / mean_step)


def _interpolate_unbounded(x: np.ndarray, knots_x: np.ndarray, knots_y: np.ndarray) -> np.ndarray:
    """Interpolate linearly between the knots, and extrapolate the first and last segments."""
    segment = np.clip(np.searchsorted(knots_x, x) - 1, 0, len(knots_x) - 2)
    slopes = np.diff(knots_y) / np.diff(knots_x)
    return knots_y[segment] + (x - knots_x[segment]) * slopes[segment]
