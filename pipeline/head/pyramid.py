"""The preprocessing of one head image, which serves any number of registrations."""

from dataclasses import dataclass, replace
from typing import Self, override

import numpy as np

from pipeline.core.filters import downsample_and_smooth
from pipeline.core.transforms import RigidTransform
from pipeline.core.volume import Volume
from pipeline.head.eyes import Eye, find_eyes
from pipeline.head.intensities import normalize_intensities
from pipeline.head.masks import HeadMasks, segment_head
from pipeline.head.parameters import HEAD_PARAMETERS, WORKING_SPACING_MM
from pipeline.registration.pyramid import ImagePyramid, build_pyramid


@dataclass(frozen=True, eq=False, kw_only=True)
class HeadPyramid(ImagePyramid):
    """An image cropped to the head, at about 1, 2 and 4 mm, with its masks and eyes."""

    modality: str
    head: HeadMasks
    eyes: tuple[Eye, ...]  # two or none

    @override
    def apply_transform(self, rigid: RigidTransform) -> Self:
        return replace(
            super().apply_transform(rigid),
            head=self.head.apply_transform(rigid),
            eyes=tuple(eye.apply_transform(rigid) for eye in self.eyes),
        )

    def mirror_image(self) -> Self:
        """Negate x. The result is a head of the patient's size and shape, with different fine anatomy."""
        return self.apply_transform(RigidTransform(np.diag([-1.0, 1, 1, 1])))

    def find_eyes_near(self, expected_mm: np.ndarray) -> tuple[Eye, ...]:
        """Repeat the eye detection at the (2, 3) `expected_mm`, with a lower threshold."""
        return find_eyes(self.fine, self.head, self.modality, self.field_of_view.spacing_vectors[0], expected_mm)


def preprocess_head(volume: Volume, modality: str) -> HeadPyramid:
    """Segment, crop and normalize `volume`, build its pyramid, and detect the eyes.

    `modality` is "CT", with voxels in HU, or "MR". Raises `InvalidInputError` if the image is empty.
    """
    downsampled = downsample_and_smooth(volume, WORKING_SPACING_MM)
    head = segment_head(downsampled, modality)
    cropped = downsampled.crop(downsampled.grid.get_bounding_box(head.body.grid.get_corners()))
    normalized = normalize_intensities(cropped, modality, head)
    pyramid = build_pyramid(normalized, volume.grid, head.sampling_mask, HEAD_PARAMETERS.pyramid)
    return HeadPyramid(
        field_of_view=pyramid.field_of_view,
        mask=pyramid.mask,
        fine=pyramid.fine,
        medium=pyramid.medium,
        coarse=pyramid.coarse,
        modality=modality,
        head=head,
        eyes=find_eyes(pyramid.fine, head, modality, volume.grid.spacing_vectors[0]),
    )
