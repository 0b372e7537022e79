"""The input of a registration: an image at three resolutions, with the mask in which it is sampled."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from pipeline.core.filters import downsample_and_smooth, subdivide_slices
from pipeline.core.grid import Grid
from pipeline.core.transforms import RigidTransform
from pipeline.core.volume import Volume
from pipeline.registration.parameters import PyramidLevel, PyramidParameters


def reposition_volume(volume: Volume, rigid: RigidTransform) -> Volume:
    """Apply `rigid` to the grid of `volume`, without resampling."""
    return Volume(volume.voxels, volume.grid.apply_transform(rigid.matrix))


@dataclass(frozen=True, eq=False)
class SamplingMask:
    """The part of an image in which metrics are sampled, on a coarse grid."""

    volume: Volume  # 1 inside, 0 outside
    center_mm: np.ndarray  # the center of rotation, and the origin of sampling radii and histogram regions
    priority_voxels: np.ndarray | None = None  # boolean, on the grid of `volume`: may be sampled more densely

    @cached_property
    def points_mm(self) -> np.ndarray:
        """The (n, 3) centers of the mask's voxels."""
        return self.volume.get_nonzero_points()

    @cached_property
    def is_priority(self) -> np.ndarray:
        """Whether each of `points_mm` is a priority voxel."""
        if self.priority_voxels is None:
            return np.zeros(len(self.points_mm), bool)
        return self.priority_voxels[self.volume.voxels > 0]

    @property
    def volume_mm3(self) -> float:
        """The total volume of the mask's voxels."""
        return len(self.points_mm) * self.volume.grid.voxel_volume_mm3

    def apply_transform(self, rigid: RigidTransform) -> SamplingMask:
        """Return the same voxels at the position to which `rigid` maps them."""
        center_mm = rigid.transform_points(self.center_mm)
        return SamplingMask(reposition_volume(self.volume, rigid), center_mm, self.priority_voxels)


@dataclass(frozen=True, eq=False, kw_only=True)
class ImagePyramid:
    """Intensities normalized to [0, 1] at three resolutions, on the image's own axes."""

    field_of_view: Grid  # of the acquired image; the levels may be cropped
    mask: SamplingMask
    fine: Volume
    medium: Volume
    coarse: Volume

    def get_level(self, level: PyramidLevel) -> Volume:
        """Return the image at `level`."""
        levels = {PyramidLevel.FINE: self.fine, PyramidLevel.MEDIUM: self.medium, PyramidLevel.COARSE: self.coarse}
        return levels[level]

    def with_mask(self, mask: SamplingMask) -> ImagePyramid:
        """Return the same image with another sampling mask."""
        return ImagePyramid(
            field_of_view=self.field_of_view, mask=mask, fine=self.fine, medium=self.medium, coarse=self.coarse
        )

    def apply_transform(self, rigid: RigidTransform) -> Self:
        """Return the same voxels at the position to which `rigid` maps them."""
        return replace(
            self,
            field_of_view=self.field_of_view.apply_transform(rigid.matrix),
            mask=self.mask.apply_transform(rigid),
            fine=reposition_volume(self.fine, rigid),
            medium=reposition_volume(self.medium, rigid),
            coarse=reposition_volume(self.coarse, rigid),
        )


def build_pyramid(
    normalized: Volume, field_of_view: Grid, mask: SamplingMask, parameters: PyramidParameters
) -> ImagePyramid:
    """Build the pyramid of an image whose intensities lie in [0, 1]."""
    fine = downsample_and_smooth(normalized, parameters.fine.spacing_mm, parameters.fine.sigma_mm)
    medium = downsample_and_smooth(normalized, parameters.medium.spacing_mm, parameters.medium.sigma_mm)
    coarse = downsample_and_smooth(medium, parameters.coarse.spacing_mm, parameters.coarse.sigma_mm)
    return ImagePyramid(
        field_of_view=field_of_view,
        mask=mask,
        fine=subdivide_slices(fine, parameters.fine.max_slice_spacing_mm),
        medium=subdivide_slices(medium, parameters.medium.max_slice_spacing_mm),
        coarse=subdivide_slices(coarse, parameters.coarse.max_slice_spacing_mm),
    )
