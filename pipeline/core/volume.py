"""A 3D image: a voxel array and its grid."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pipeline.core.grid import Box, Grid

AIR_HU = -1000.0


@dataclass(frozen=True, eq=False)
class Volume:
    """A voxel array, indexed [slice, row, column], and the grid that locates it in the patient."""

    voxels: np.ndarray
    grid: Grid

    def __post_init__(self) -> None:
        if self.voxels.shape != self.grid.shape:
            raise ValueError(f"voxels.shape {self.voxels.shape} does not match grid.shape {self.grid.shape}")

    def with_voxels(self, voxels: np.ndarray) -> Volume:
        """Return a volume with other voxel values on the same grid."""
        return replace(self, voxels=voxels)

    def crop(self, box: Box) -> Volume:
        """Return the voxels in `box` as a contiguous volume."""
        return Volume(np.ascontiguousarray(self.voxels[box]), self.grid.crop(box))

    def flip_axes(self, physical_axes: Sequence[int]) -> Volume:
        """Reverse the storage order of the array axes closest to `physical_axes` (0, 1, 2 for x, y, z).

        Every voxel keeps its position in the patient. The slice spacing must be uniform.
        """
        grid = self.grid
        is_flipped = np.isin(np.abs(grid.direction).argmax(axis=1), physical_axes)
        origin_mm = grid.index_to_physical(np.where(is_flipped, np.array(grid.shape) - 1, 0))
        spacing_vectors = grid.spacing_vectors * np.where(is_flipped, -1, 1)[:, None]
        voxels = np.flip(self.voxels, tuple(np.flatnonzero(is_flipped)))
        return Volume(voxels, Grid(grid.shape, origin_mm, spacing_vectors))

    def get_nonzero_points(self) -> np.ndarray:
        """Return the centers of the nonzero voxels, as (n, 3) points in LPS mm."""
        return self.grid.index_to_physical(np.argwhere(self.voxels))
