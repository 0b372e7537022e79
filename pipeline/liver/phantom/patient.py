"""A synthetic liver patient: a contrast-enhanced CT with a liver contour, and any number of ultrasound views."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.spatial.transform import Rotation

from pipeline.core.filters import gaussian_smooth
from pipeline.core.interpolation import sample_volume
from pipeline.core.transforms import RigidTransform
from pipeline.core.vectors import compute_norms
from pipeline.core.volume import Volume
from pipeline.liver.phantom.abdomen import Abdomen, Organ, compute_occupancy, paint_abdomen
from pipeline.liver.phantom.probe import ProbeGeometry
from pipeline.liver.phantom.ultrasound import SimulatedUltrasound, simulate_ultrasound
from pipeline.structures.contours import extract_contours
from pipeline.structures.roi import Roi

# CT numbers in the portal venous phase.
_ORGAN_HU = {
    Organ.AIR: -1000,
    Organ.SKIN: 40,
    Organ.FAT: -100,
    Organ.MUSCLE: 55,
    Organ.BONE: 600,
    Organ.GAS: -850,
    Organ.FLUID: 10,
    Organ.BOWEL: 60,
    Organ.KIDNEY: 170,
    Organ.HEART: 170,
    Organ.LIVER: 110,
    Organ.LESION: 70,
}
_VEIN_HU = 185.0
_CT_BLUR_SIGMA_MM = 0.9
_CT_NOISE_HU = 8
_MAX_LANDMARK_COUNT = 500
_CANDIDATE_POSE_COUNT = 12
_COARSE_BEAM_SHAPE = (5, 9, 40)
_MIN_TARGET_DEPTH_MM = 12
# The cosine of the largest acceptable angle between the probe axis and the direction to the axis of the trunk.
_MIN_INCIDENCE_COSINE = 0.6


@dataclass(frozen=True, eq=False)
class UltrasoundView:
    """One ultrasound acquisition and its ground truth transform."""

    ultrasound: SimulatedUltrasound
    ultrasound_to_ct: RigidTransform

    def create_landmarks(self) -> tuple[np.ndarray, np.ndarray]:
        """Create corresponding points in the visible liver, as (CT points, ultrasound points), each (n, 3) in mm."""
        liver = self.ultrasound.liver
        liver_points_mm = liver.with_voxels(liver.voxels > 0.9).get_nonzero_points()
        stride = len(liver_points_mm) // _MAX_LANDMARK_COUNT + 1
        ultrasound_points_mm = liver_points_mm[::stride]
        return self.ultrasound_to_ct.transform_points(ultrasound_points_mm), ultrasound_points_mm


@dataclass(frozen=True)
class LiverPhantom:
    """A synthetic patient. The same seed always gives identical images."""

    seed: int = 0

    @cached_property
    def abdomen(self) -> Abdomen:
        """The anatomy, in CT coordinates."""
        return paint_abdomen(self.seed)

    def simulate_ct(self) -> Volume:
        """Simulate a CT in the portal venous phase, in HU."""
        abdomen = self.abdomen
        rng = np.random.default_rng(self.seed)
        organ_hu = np.array([_ORGAN_HU[organ] for organ in Organ], np.float32)[abdomen.organs.voxels]
        blood_occupancy = compute_occupancy(np.minimum(abdomen.portal_distance_mm, abdomen.hepatic_distance_mm))
        ideal_hu = organ_hu * (1 - blood_occupancy) + _VEIN_HU * blood_occupancy
        image = gaussian_smooth(abdomen.organs.with_voxels(ideal_hu), _CT_BLUR_SIGMA_MM)
        return image.with_voxels(image.voxels + _CT_NOISE_HU * rng.standard_normal(image.grid.shape, np.float32))

    def create_liver_roi(self) -> Roi:
        """Contour the liver on the slices of the CT."""
        interior_distance = self.abdomen.organs.with_voxels(-self.abdomen.liver_distance_mm)
        return Roi("Liver", extract_contours(interior_distance, level=0.0), interpreted_type="ORGAN")

    def simulate_view(self, view_index: int = 0, spacing_mm: float = 1.0) -> UltrasoundView:
        """Simulate an ultrasound acquisition. Each `view_index` gives another probe, pose and scanner setting."""
        rng = np.random.default_rng([self.seed, view_index])
        probe = ProbeGeometry.create_random(rng)
        probe_to_ct = _choose_probe_pose(self.abdomen, probe, rng)
        return UltrasoundView(simulate_ultrasound(self.abdomen, probe, probe_to_ct, spacing_mm, rng), probe_to_ct)


def _choose_probe_pose(abdomen: Abdomen, probe: ProbeGeometry, rng: np.random.Generator) -> RigidTransform:
    """Draw poses on the skin between the sternum and the right flank, and choose the one that shows the most liver."""
    organs = abdomen.organs
    body_mask = organs.with_voxels((organs.voxels != Organ.AIR).astype(np.float32))
    liver_mask = organs.with_voxels((organs.voxels == Organ.LIVER).astype(np.float32))
    opaque_mask = organs.with_voxels(((organs.voxels == Organ.BONE) | (organs.voxels == Organ.GAS)).astype(np.float32))
    targets_mm = organs.with_voxels(abdomen.liver_distance_mm < -_MIN_TARGET_DEPTH_MM).get_nonzero_points()
    probe_points_mm = probe.get_sample_points(_COARSE_BEAM_SHAPE)

    poses = []
    visible_liver_fractions: list[float] = []
    # In radians about the axis of the trunk, from anterior toward the patient's right.
    angles = rng.uniform(-0.3, 1.7) + rng.normal(0, 0.15, _CANDIDATE_POSE_COUNT)
    for angle in angles:
        skin_mm, inward_direction = _find_skin_point(body_mask, angle, z_mm=rng.uniform(-50, 35))
        probe_axis = rng.choice(targets_mm) - skin_mm
        pose = _create_probe_pose(probe, skin_mm, probe_axis, rng)
        poses.append(pose)
        incidence_cosine = probe_axis @ inward_direction / compute_norms(probe_axis) / compute_norms(inward_direction)
        if incidence_cosine > _MIN_INCIDENCE_COSINE:
            beam_points_mm = pose.transform_points(probe_points_mm)
            is_unshadowed = np.cumsum(sample_volume(opaque_mask, beam_points_mm), axis=-1) < 0.5
            visible_liver = np.where(is_unshadowed, sample_volume(liver_mask, beam_points_mm), 0)
            visible_liver_fractions.append(visible_liver.mean())
        else:
            visible_liver_fractions.append(0.0)
    return poses[np.argmax(visible_liver_fractions)]


def _find_skin_point(body_mask: Volume, angle: float, z_mm: float) -> tuple[np.ndarray, np.ndarray]:
    """Trace a horizontal ray toward the axis of the trunk. Returns its first point in the body, and its direction."""
    ray_mm = np.outer(np.arange(200, 0, -1), (-np.sin(angle), -np.cos(angle), 0))
    ray_mm[:, 2] = z_mm
    skin_index = np.argmax(sample_volume(body_mask, ray_mm) > 0.5)
    return ray_mm[skin_index], ray_mm[-1] - ray_mm[0]


def _create_probe_pose(
    probe: ProbeGeometry, skin_mm: np.ndarray, probe_axis: np.ndarray, rng: np.random.Generator
) -> RigidTransform:
    """Place the probe face at `skin_mm`, pointing along `probe_axis`, with a random roll and contact offset."""
    lateral_direction = rng.normal(size=3)
    rotation = Rotation.align_vectors([probe_axis, lateral_direction], [[0, 1, 0], [1, 0, 0]], weights=[np.inf, 1])[0]
    contact_point_mm = np.array([0, probe.near_mm - rng.uniform(0, 5), 0])
    return RigidTransform.from_point_pair(contact_point_mm, skin_mm, rotation)
