"""Procedural modeling for the digital phantoms: ellipsoids, smooth set operations and correlated noise.

Shapes are arrays of signed distances in mm, negative inside.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from pipeline.core.filters import gaussian_smooth
from pipeline.core.grid import Box, Grid
from pipeline.core.resampling import resample_volume
from pipeline.core.volume import Volume

_FULL_BOX = (slice(None), slice(None), slice(None))
# Distances are clipped to this magnitude so that their exponentials stay within the range of float32.
_MAX_BLEND_DISTANCE_MM = 60
_NOISE_SAMPLES_PER_SIGMA = 1.5


def generate_smooth_noise(rng: np.random.Generator, grid: Grid, sigma_mm: float) -> np.ndarray:
    """Generate Gaussian noise on `grid`, with unit variance and a correlation length of about `sigma_mm`."""
    noise_grid = Grid.from_points(grid.get_corners(), sigma_mm / _NOISE_SAMPLES_PER_SIGMA, margin_mm=2 * sigma_mm)
    white_noise = Volume(rng.standard_normal(noise_grid.shape, np.float32), noise_grid)
    noise = gaussian_smooth(white_noise, sigma_mm)
    return resample_volume(noise.with_voxels(noise.voxels / noise.voxels.std()), grid).voxels


def compute_smooth_union(distances: Sequence[np.ndarray], blend_radius_mm: float) -> np.ndarray:
    """Compute the union of shapes with rounded joints: the soft minimum of their signed distances."""
    clipped_distances = (distance.clip(-_MAX_BLEND_DISTANCE_MM, _MAX_BLEND_DISTANCE_MM) for distance in distances)
    return -blend_radius_mm * np.log(sum(np.exp(-distance / blend_radius_mm) for distance in clipped_distances))


def compute_smooth_intersection(distances: Sequence[np.ndarray], blend_radius_mm: float) -> np.ndarray:
    """Compute the intersection of shapes with rounded edges: the soft maximum of their signed distances."""
    return -compute_smooth_union([-distance for distance in distances], blend_radius_mm)


class Canvas:
    """A label map on an isotropic axial grid between two corner points. All labels are initially 0."""

    def __init__(self, corners_mm: ArrayLike, spacing_mm: float) -> None:
        self.grid = Grid.from_points(np.array(corners_mm, float), spacing_mm)
        self.labels = np.zeros(self.grid.shape, np.uint8)

    def get_coordinates(self, box: Box = _FULL_BOX) -> list[np.ndarray]:
        """Return the x, y and z coordinates of the voxels in `box`, as float32 arrays that broadcast to its shape."""
        axis_indices = [np.arange(size, dtype=np.float32)[axis_range] for size, axis_range in zip(self.grid.shape, box)]
        xyz_indices = reversed(np.ix_(*axis_indices))
        spacing_mm = float(self.grid.spacing_mm[0])
        return [index * spacing_mm + float(origin_mm) for index, origin_mm in zip(xyz_indices, self.grid.origin_mm)]

    def compute_ellipsoid_distance(self, center_mm: ArrayLike, radii_mm: ArrayLike, box: Box = _FULL_BOX) -> np.ndarray:
        """Approximate the signed distance to an axis-aligned ellipsoid. `radii_mm` is a scalar or (x, y, z)."""
        radii = np.broadcast_to(radii_mm, 3).tolist()
        normalized_offsets = [
            (coordinate - float(center)) / radius
            for coordinate, center, radius in zip(self.get_coordinates(box), np.asarray(center_mm), radii)
        ]
        # A first-order estimate: the implicit function, `level - 1`, divided by the norm of its gradient.
        level = np.sqrt(sum(offset**2 for offset in normalized_offsets)) + 1e-6
        squared_gradient = sum((offset / radius) ** 2 for offset, radius in zip(normalized_offsets, radii))
        return (level - 1) * level / np.sqrt(squared_gradient + 1e-12)

    def paint_ellipsoid(
        self, label: int, center_mm: ArrayLike, radii_mm: ArrayLike, over: tuple[int, ...] = ()
    ) -> None:
        """Set the voxels inside an ellipsoid to `label`. If `over` is not empty, only those labels are replaced."""
        corners_mm = np.array([np.subtract(center_mm, radii_mm), np.add(center_mm, radii_mm)])
        box = self.grid.get_bounding_box(corners_mm)
        box_labels = self.labels[box]
        mask = self.compute_ellipsoid_distance(center_mm, radii_mm, box) < 0
        if over:
            mask &= np.isin(box_labels, over)
        box_labels[mask] = label
