"""ROIs as solids with a surface, for comparing the structures of two images."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.spatial import KDTree
from skimage.measure import marching_cubes

from pipeline.core.grid import Grid
from pipeline.core.resampling import resample_volume
from pipeline.core.vectors import compute_norms
from pipeline.core.volume import Volume
from pipeline.structures.rasterization import rasterize_roi
from pipeline.structures.roi import Roi
from pipeline.structures.signed_distance import EXTERIOR_DISTANCE_MM, compute_signed_distance_map

_MAX_VOXEL_COUNT = 1e6
_MIN_SPACING_MM = 1.0
_EXTRA_MARGIN_MM = 2
# About half the diagonal of a voxel face, so that the disks of adjacent vertices leave no gaps.
_DISK_RADIUS_VOXELS = 0.7


@dataclass(frozen=True, eq=False)
class RoiSurface:
    """An ROI as a signed distance map (positive inside) on an isotropic axial grid, and its zero isosurface."""

    name: str
    signed_distance: Volume

    @classmethod
    def from_roi(cls, roi: Roi, image_grid: Grid) -> RoiSurface | None:
        """Create the surface of `roi`, or return None if the ROI encloses no part of the image."""
        occupancy = rasterize_roi(roi, image_grid)
        if occupancy is None:
            return None
        corners_mm = occupancy.grid.get_corners()
        points_mm = np.concatenate(roi.contours_mm).clip(corners_mm.min(axis=0), corners_mm.max(axis=0))
        margin_mm = occupancy.grid.spacing_mm.max() + _EXTRA_MARGIN_MM
        box_volume_mm3 = np.prod(np.ptp(points_mm, axis=0) + 2 * margin_mm)
        spacing_mm = max(_MIN_SPACING_MM, np.cbrt(box_volume_mm3 / _MAX_VOXEL_COUNT))
        grid = Grid.from_points(points_mm, spacing_mm, margin_mm)
        signed_distance = resample_volume(compute_signed_distance_map(occupancy), grid, fill_value=EXTERIOR_DISTANCE_MM)
        return cls(roi.name, signed_distance) if signed_distance.voxels.max() > 0 else None

    @cached_property
    def interior_points_mm(self) -> np.ndarray:
        """The (n, 3) centers of the voxels inside the surface."""
        return self.signed_distance.with_voxels(self.signed_distance.voxels > 0).get_nonzero_points()

    @property
    def vertices_mm(self) -> np.ndarray:
        """The (n, 3) vertices of the surface mesh."""
        return self._vertices_and_normals[0]

    @property
    def normals(self) -> np.ndarray:
        """The (n, 3) unit normals at `vertices_mm`."""
        return self._vertices_and_normals[1]

    def find_nearest_vertices(self, points_mm: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Find the nearest vertex to each of (n, 3) points. Returns the (n, 3) vertices and their unit normals."""
        _, indices = self._vertex_tree.query(points_mm)
        return self.vertices_mm[indices], self.normals[indices]

    def compute_distances_mm(self, points_mm: np.ndarray) -> np.ndarray:
        """Compute the unsigned distance from each of (n, 3) points to the surface.

        Each vertex represents a small tangent disk, which gives subvoxel accuracy.
        """
        vertices_mm, normals = self.find_nearest_vertices(points_mm)
        offsets_mm = points_mm - vertices_mm
        normal_distances_mm = (offsets_mm * normals).sum(axis=1)
        tangential_distances_mm = compute_norms(offsets_mm - normal_distances_mm[:, None] * normals)
        disk_radius_mm = _DISK_RADIUS_VOXELS * self.signed_distance.grid.spacing_mm[0]
        return np.hypot(normal_distances_mm, (tangential_distances_mm - disk_radius_mm).clip(0))

    @cached_property
    def _vertices_and_normals(self) -> tuple[np.ndarray, np.ndarray]:
        grid = self.signed_distance.grid
        vertex_indices, _, index_normals, _ = marching_cubes(self.signed_distance.voxels, 0.0)
        return grid.index_to_physical(vertex_indices), index_normals @ grid.direction

    @cached_property
    def _vertex_tree(self) -> KDTree:
        return KDTree(self.vertices_mm)


@dataclass(frozen=True, eq=False)
class RoiSurfacePair:
    """The same structure in the fixed image and in the moving image."""

    fixed: RoiSurface
    moving: RoiSurface

    @property
    def name(self) -> str:
        """The name of the ROI in the fixed image."""
        return self.fixed.name
