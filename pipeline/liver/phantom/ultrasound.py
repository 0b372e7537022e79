"""Beam-by-beam simulation of a 3D B-mode ultrasound image of the liver phantom.

Tissue properties and scanner settings are drawn at random for each image. Changing the order of the random draws
changes every image.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from pipeline.core.grid import Grid
from pipeline.core.interpolation import sample_volume
from pipeline.core.painting import generate_smooth_noise
from pipeline.core.transforms import RigidTransform
from pipeline.core.volume import Volume
from pipeline.liver.phantom.abdomen import Abdomen, Organ, compute_occupancy
from pipeline.liver.phantom.probe import BEAM_SHAPE, ProbeGeometry
from pipeline.liver.ultrasound import BOUNDARY_HALF_WIDTH_MM


class _AcousticProperties(NamedTuple):
    min_backscatter: float  # relative to liver
    max_backscatter: float
    impedance: float  # MRayl
    attenuation: float  # per mm, in excess of that of liver


_ACOUSTIC_PROPERTIES = {
    Organ.AIR: _AcousticProperties(1, 2, 1.6, 0),  # coupling gel
    Organ.SKIN: _AcousticProperties(1, 3, 1.7, 0),
    Organ.FAT: _AcousticProperties(0.9, 3.5, 1.38, 0.003),
    Organ.MUSCLE: _AcousticProperties(0.35, 1.2, 1.68, 0.006),
    Organ.BONE: _AcousticProperties(1, 4, 3.0, 0.4),
    Organ.GAS: _AcousticProperties(2, 6, 0.0, 0.4),
    Organ.FLUID: _AcousticProperties(0.02, 0.3, 1.5, -0.008),
    Organ.BOWEL: _AcousticProperties(0.4, 1.6, 1.6, 0.002),
    Organ.KIDNEY: _AcousticProperties(0.4, 1.1, 1.63, 0),
    Organ.HEART: _AcousticProperties(0.05, 0.9, 1.62, -0.002),
    Organ.LIVER: _AcousticProperties(1, 1, 1.65, 0),
    Organ.LESION: _AcousticProperties(0.4, 2, 1.66, 0),
}
# One array for each property, indexed by `Organ`.
_MIN_BACKSCATTER, _MAX_BACKSCATTER, _IMPEDANCE, _ATTENUATION = np.array(
    [_ACOUSTIC_PROPERTIES[organ] for organ in Organ], np.float32
).T
_BLOOD_ATTENUATION = -0.006
# Where the transmission is lower, the tissue is in an acoustic shadow and gets no labels.
_MIN_VISIBLE_TRANSMISSION = 0.13
_MAX_VEIN_DISTANCE_FROM_LIVER_MM = 6
_NEAR_FIELD_SAMPLE_COUNT = 40
_COMPOUNDING_PROBABILITY = 0.4


@dataclass(frozen=True, eq=False)
class SimulatedUltrasound:
    """A B-mode image and its ground truth labels, in probe coordinates, whose origin is the apex of the fan.

    `b_mode` ranges from 1 to 255 inside the fan and is 0 outside. The labels are occupancies in [0, 1], and are 0 in
    acoustic shadows.
    """

    b_mode: Volume
    liver: Volume
    veins: Volume
    boundary: Volume


class _InsonifiedRegion:
    """The part of the abdomen that the beams cover, and the sampling from its grid to beam space."""

    def __init__(self, abdomen: Abdomen, beam_points_mm: np.ndarray) -> None:
        full_grid = abdomen.organs.grid
        corners_mm = full_grid.get_corners()
        self._beam_points_mm = beam_points_mm.clip(corners_mm.min(axis=0), corners_mm.max(axis=0))
        box = full_grid.get_bounding_box(self._beam_points_mm[::5, ::5, ::5].reshape(-1, 3), margin_mm=12)
        self.grid = full_grid.crop(box)
        self.organs = abdomen.organs.voxels[box]
        self.liver_distance_mm = abdomen.liver_distance_mm[box]
        self.portal_distance_mm = abdomen.portal_distance_mm[box]
        self.hepatic_distance_mm = abdomen.hepatic_distance_mm[box]
        self.labeled_vein_distance_mm = abdomen.labeled_vein_distance_mm[box]
        self.liver_occupancy = compute_occupancy(self.liver_distance_mm)

    def sample_beams(self, voxels: np.ndarray) -> np.ndarray:
        """Interpolate an array on `grid` at the beam samples. The result has shape `BEAM_SHAPE`."""
        return sample_volume(Volume(voxels, self.grid), self._beam_points_mm)


def simulate_ultrasound(
    abdomen: Abdomen,
    probe: ProbeGeometry,
    probe_to_patient: RigidTransform,
    spacing_mm: float,
    rng: np.random.Generator,
) -> SimulatedUltrasound:
    """Simulate one acquisition, scan-converted to a Cartesian grid with isotropic `spacing_mm`."""
    probe_points_mm = probe.get_sample_points()
    region = _InsonifiedRegion(abdomen, probe_to_patient.transform_points(probe_points_mm))
    amplitude, transmission = _simulate_echoes(region, probe, rng)
    b_mode = _compress_dynamic_range(_add_artifacts(amplitude, probe, rng), rng)

    display_grid = Grid.from_points(probe_points_mm[::5, ::3].reshape(-1, 3), spacing_mm, margin_mm=2)
    beam_indices = probe.physical_to_beam_index(display_grid.get_points())
    beam_index_grid = Grid(BEAM_SHAPE, np.zeros(3), np.eye(3))
    is_visible = transmission > _MIN_VISIBLE_TRANSMISSION

    def convert_to_cartesian(beam_values: np.ndarray) -> Volume:
        return Volume(sample_volume(Volume(beam_values, beam_index_grid), beam_indices), display_grid)

    def create_label(occupancy: np.ndarray) -> Volume:
        return convert_to_cartesian(np.where(is_visible, region.sample_beams(occupancy), 0))

    is_near_liver = region.liver_distance_mm < _MAX_VEIN_DISTANCE_FROM_LIVER_MM
    return SimulatedUltrasound(
        b_mode=convert_to_cartesian(b_mode),
        liver=create_label(region.liver_occupancy),
        veins=create_label(np.where(is_near_liver, compute_occupancy(region.labeled_vein_distance_mm), 0)),
        boundary=create_label(compute_occupancy(np.abs(region.liver_distance_mm) - BOUNDARY_HALF_WIDTH_MM)),
    )


def _simulate_echoes(
    region: _InsonifiedRegion, probe: ProbeGeometry, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the echo amplitude and the fraction of the beam that is transmitted, both in beam space."""
    vein_distance_mm = np.minimum(region.portal_distance_mm, region.hepatic_distance_mm)
    blood_occupancy = compute_occupancy(vein_distance_mm - rng.uniform(-0.2, 1))
    backscatter, heterogeneity = _simulate_backscatter(region, blood_occupancy, rng)

    range_mm = np.linspace(probe.near_mm, probe.far_mm, BEAM_SHAPE[2], dtype=np.float32)
    fan_angles = 2 * np.array([probe.half_elevation, probe.half_azimuth], np.float32)
    elevation_step, azimuth_step = fan_angles / np.array(BEAM_SHAPE[:2], np.float32)
    range_step_mm = range_mm[1] - range_mm[0]
    sample_spacings_mm = (range_mm * elevation_step, range_mm * azimuth_step, range_step_mm)
    reflections = _simulate_reflections(region, blood_occupancy, heterogeneity, sample_spacings_mm, rng)
    transmission = _simulate_transmission(region, blood_occupancy, range_step_mm, rng)
    amplitude = (backscatter + reflections) * transmission * _simulate_gain(range_mm, rng)

    # The operator adjusts the overall gain until the liver is visible.
    target_amplitude = rng.uniform(0.6, 1.5)
    typical_amplitude = np.percentile(amplitude[..., _NEAR_FIELD_SAMPLE_COUNT:], 65)
    return amplitude * (target_amplitude / typical_amplitude), transmission


def _simulate_backscatter(
    region: _InsonifiedRegion, blood_occupancy: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the diffuse backscatter in beam space, and the noise on `region.grid` that makes it heterogeneous."""
    # Liver is more homogeneous than the other organs.
    texture_amplitude = rng.uniform(0.2, 0.7) + region.liver_occupancy * np.float32(rng.uniform(-0.55, -0.2))
    heterogeneity = generate_smooth_noise(rng, region.grid, sigma_mm=rng.uniform(3, 9))
    fine_texture = rng.uniform(0, 0.25) * rng.standard_normal(region.grid.shape, np.float32)
    texture = texture_amplitude.clip(0.05) * heterogeneity + fine_texture
    organ_backscatter = _MIN_BACKSCATTER * (_MAX_BACKSCATTER / _MIN_BACKSCATTER) ** rng.random(len(Organ), np.float32)
    backscatter = organ_backscatter[region.organs] * np.exp(texture)

    # Portal veins have an echogenic sheath of fibrous tissue and fat.
    sheath_backscatter = rng.uniform(0, 1.6)
    sheath_thickness_mm = rng.uniform(0.5, 2.2)
    backscatter += sheath_backscatter * compute_occupancy(region.portal_distance_mm - sheath_thickness_mm)
    blood_contrast = min(rng.uniform(0.75, 1.1), 1.0)
    return region.sample_beams(backscatter * (1 - blood_contrast * blood_occupancy)), heterogeneity


def _simulate_reflections(
    region: _InsonifiedRegion,
    blood_occupancy: np.ndarray,
    heterogeneity: np.ndarray,
    sample_spacings_mm: tuple[np.ndarray, ...],
    rng: np.random.Generator,
) -> np.ndarray:
    """Return the specular reflections of organ interfaces, vein walls and the liver capsule, in beam space."""
    portal_walls = rng.uniform(2, 25) * compute_occupancy(region.portal_distance_mm - 1)
    vein_walls = portal_walls + rng.uniform(0, 5) * blood_occupancy
    organ_impedance = rng.uniform(6, 28) * _smooth_array(_IMPEDANCE[region.organs], sigma=0.6)
    liver_impedance = vein_walls + rng.uniform(2, 16) * region.liver_occupancy
    reflections = sum(
        _compute_specular_reflection(region.sample_beams(impedance), sample_spacings_mm, exponent=rng.uniform(1, 4))
        for impedance in (organ_impedance, liver_impedance)
    )
    reflectivity = np.exp(0.4 * region.sample_beams(heterogeneity)) * (1 - region.sample_beams(blood_occupancy)) ** 2
    return reflections * reflectivity


def _compute_specular_reflection(
    impedance: np.ndarray, sample_spacings_mm: tuple[np.ndarray, ...], exponent: float
) -> np.ndarray:
    """Compute the echo of the impedance gradient, which is strongest at normal incidence."""
    gradient = [difference / spacing_mm for difference, spacing_mm in zip(np.gradient(impedance), sample_spacings_mm)]
    gradient_norm = np.sqrt(sum(component**2 for component in gradient)) + np.float32(1e-6)
    incidence_cosine = np.abs(gradient[2]) / gradient_norm
    return gradient_norm * (0.08 + incidence_cosine ** np.float32(exponent))


def _simulate_transmission(
    region: _InsonifiedRegion, blood_occupancy: np.ndarray, range_step_mm: float, rng: np.random.Generator
) -> np.ndarray:
    """Return the fraction of each beam that remains after imperfect skin coupling and attenuation."""
    attenuation = _ATTENUATION[region.organs] * rng.uniform(0.5, 1.3) + _BLOOD_ATTENUATION * blood_occupancy
    total_attenuation = np.cumsum(region.sample_beams(attenuation), axis=-1) * range_step_mm
    coupling_loss = rng.uniform(0, 1.2) * (_generate_beam_noise(rng, sigma=9) - 0.4).clip(0)
    coupling = np.exp(-coupling_loss + 0.1 * _generate_beam_noise(rng, sigma=2))
    shadow_sigmas = (rng.uniform(0.5, 1.5), rng.uniform(1, 3), 0)
    return _smooth_array(np.exp(-total_attenuation), shadow_sigmas) * coupling


def _simulate_gain(range_mm: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the residual of the time gain compensation, combined with the loss of sensitivity off the probe axis."""
    elevation, azimuth, _ = np.ix_(*(np.linspace(-1, 1, size, dtype=np.float32) for size in BEAM_SHAPE))
    range_loss = rng.uniform(-0.002, 0.014) * (range_mm - range_mm[0])
    off_axis_loss = rng.uniform(0, 1.2) * (elevation**2 + azimuth**2)
    return np.exp(-range_loss - off_axis_loss)


def _add_artifacts(amplitude: np.ndarray, probe: ProbeGeometry, rng: np.random.Generator) -> np.ndarray:
    """Add beam width blur, side lobe clutter, near-field reverberation, a noise floor and speckle."""
    depth_mm = np.linspace(0, probe.far_mm - probe.near_mm, BEAM_SHAPE[2], dtype=np.float32)
    # A volume that is compounded from a sweep is smoother and has less contrast.
    compounding = rng.random()
    if rng.random() >= _COMPOUNDING_PROBABILITY:
        compounding = 0.0

    beam_sigmas = rng.uniform((0.2, 0.3, 0.2), (0.7, 1, 0.6)) + compounding * np.array([0.5, 1.2, 0.2])
    amplitude = _smooth_array(amplitude, tuple(beam_sigmas))
    clutter_level = rng.uniform(0.02, 0.15) + 0.5 * compounding
    amplitude += clutter_level * ndimage.uniform_filter(amplitude, (5, 17, 7))
    reverberation_envelope = rng.uniform(0, 3) * np.exp(-depth_mm / rng.uniform(3, 14))
    amplitude += reverberation_envelope * (1 + np.cos(depth_mm * rng.uniform(0.8, 2)) / 2)
    noise_floor = rng.uniform(0.01, 0.1 + 0.2 * compounding)
    amplitude += noise_floor * (1 + depth_mm / 100)

    white_noise = rng.standard_normal(BEAM_SHAPE, np.float32)
    speckle = _smooth_array(white_noise, sigma=rng.uniform(0.3, 0.9))
    speckle_contrast = rng.uniform(0.1, 0.5) * (1 - 0.85 * compounding)
    amplitude *= np.exp(speckle * (speckle_contrast / speckle.std()))
    return amplitude


def _compress_dynamic_range(amplitude: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Map amplitudes to gray levels from 1 to 255 by log compression and gamma correction."""
    knee_amplitude = np.exp(rng.uniform(np.log(0.08), np.log(1.5)))
    white_amplitude = rng.uniform(4, 14)
    gamma = rng.uniform(0.85, 1.4)
    brightness = np.log1p(amplitude / knee_amplitude) / np.log1p(white_amplitude / knee_amplitude)
    return (255 * brightness.clip(0, 1) ** gamma).clip(1, 255).astype(np.float32)


def _generate_beam_noise(rng: np.random.Generator, sigma: float) -> np.ndarray:
    """Generate smooth noise of unit variance that is constant along each beam: (elevation, azimuth, 1)."""
    noise = _smooth_array(rng.standard_normal(BEAM_SHAPE[:2]), (sigma, 2 * sigma))
    return (noise / noise.std())[..., None]


def _smooth_array(values: np.ndarray, sigma: float | tuple[float, ...]) -> np.ndarray:
    return ndimage.gaussian_filter(values, sigma, output=np.float32, truncate=2.5)
