"""Candidates for the global search that align the eyes."""

import numpy as np
from scipy.spatial.transform import Rotation

from pipeline.core.information import compute_mutual_information
from pipeline.core.interpolation import sample_volume
from pipeline.core.transforms import RigidTransform
from pipeline.core.vectors import compute_norms
from pipeline.head.eyes import get_eye_centers_mm
from pipeline.head.parameters import HEAD_PARAMETERS
from pipeline.head.pyramid import HeadPyramid
from pipeline.registration.sampling import sample_mask

# About the interocular axis, relative to the pitch that aligns the directions to the brain's center.
_PITCH_ANGLES_DEGREES = np.arange(-42, 43, 6)


def get_eye_alignments(fixed: HeadPyramid, moving: HeadPyramid) -> list[RigidTransform]:
    """Return a transform for each of the two pairings of the eyes, at the pitch with the highest mutual information.

    The list is empty unless both images have eyes.
    """
    if not (fixed.eyes and moving.eyes):
        return []
    evolution = HEAD_PARAMETERS.global_search.evolution
    points_mm = sample_mask(fixed.head.body, evolution.sample_count)
    fixed_intensities = sample_volume(fixed.coarse, points_mm)

    def compute_score(transform: RigidTransform) -> float:
        moving_intensities = sample_volume(moving.coarse, transform.transform_points(points_mm), np.nan)
        valid_mask = np.isfinite(moving_intensities)
        mutual_information = compute_mutual_information(
            fixed_intensities[valid_mask], moving_intensities[valid_mask], evolution.bin_count
        )
        return mutual_information * valid_mask.sum()

    fixed_eyes_mm = get_eye_centers_mm(fixed.eyes)
    fixed_midpoint_mm = fixed_eyes_mm.mean(0)
    fixed_directions = [fixed_eyes_mm[1] - fixed_eyes_mm[0], fixed.head.center_mm - fixed_midpoint_mm]
    moving_eyes_mm = get_eye_centers_mm(moving.eyes)
    moving_midpoint_mm = moving_eyes_mm.mean(0)

    alignments = []
    for first_mm, second_mm in (moving_eyes_mm, moving_eyes_mm[::-1]):
        axis = (second_mm - first_mm) / compute_norms(second_mm - first_mm)
        moving_directions = [axis, moving.head.center_mm - moving_midpoint_mm]
        # The infinite weight aligns the interocular axes exactly.
        base_rotation = Rotation.align_vectors(moving_directions, fixed_directions, weights=[np.inf, 1])[0]
        rotations = Rotation.from_rotvec(np.outer(_PITCH_ANGLES_DEGREES, axis), degrees=True) * base_rotation
        transforms = [
            RigidTransform.from_point_pair(fixed_midpoint_mm, moving_midpoint_mm, rotation) for rotation in rotations
        ]
        alignments.append(max(transforms, key=compute_score))
    return alignments
