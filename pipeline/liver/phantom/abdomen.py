"""The anatomy of the liver phantom: an upper abdomen with portal and hepatic veins. Each seed gives another subject.

Positions and radii are (x, y, z) in LPS mm from the axis of the trunk, at the level of the center of the liver.
Changing the order of the random draws changes every phantom.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import NamedTuple

import numpy as np

from pipeline.core.painting import Canvas, compute_smooth_intersection, compute_smooth_union, generate_smooth_noise
from pipeline.core.volume import Volume
from pipeline.liver.phantom.vessels import VesselSegment, compute_vessel_distance, generate_branches

SPACING_MM = 1.6

_CANVAS_CORNERS_MM = ((-185, -148, -125), (150, 148, 125))
# An ellipsoid with this radius in z is practically a cylinder within the canvas.
_CYLINDER_RADIUS_Z_MM = 900
# Thinner veins are visible on ultrasound but not on CT, so they are painted but excluded from the labels.
_MIN_LABELED_RADIUS_MM = 1.4
_MAX_LESION_COUNT = 3


class Organ(IntEnum):
    """A label in the organ map of the liver phantom. `HEART` also labels the aorta and the mesenteric vessels."""

    AIR = 0
    SKIN = auto()
    FAT = auto()
    MUSCLE = auto()
    BONE = auto()
    GAS = auto()
    FLUID = auto()
    BOWEL = auto()
    KIDNEY = auto()
    HEART = auto()
    LIVER = auto()
    LESION = auto()


@dataclass(frozen=True, eq=False)
class Abdomen:
    """A map of `Organ` labels, and signed distance maps (negative inside) on the same grid."""

    organs: Volume
    liver_distance_mm: np.ndarray
    portal_distance_mm: np.ndarray
    hepatic_distance_mm: np.ndarray  # includes the inferior vena cava
    labeled_vein_distance_mm: np.ndarray


class _EllipsoidOrgan(NamedTuple):
    label: Organ
    center_mm: np.ndarray
    radii_mm: np.ndarray


def compute_occupancy(distance_mm: np.ndarray) -> np.ndarray:
    """Convert a signed distance (negative inside) to the approximate fraction of each voxel that is inside."""
    return (0.5 - distance_mm / SPACING_MM).clip(0, 1)


def paint_abdomen(seed: int) -> Abdomen:
    """Create the anatomy of one subject."""
    rng = np.random.default_rng(seed)
    canvas = Canvas(_CANVAS_CORNERS_MM, SPACING_MM)
    grid = canvas.grid
    cavity_distance = _paint_abdominal_wall(canvas, rng)
    diaphragm_distance = _compute_diaphragm_distance(canvas, rng)
    _paint_bowel(canvas, cavity_distance < 0, rng)
    _paint_thorax(canvas, cavity_distance < 0, diaphragm_distance, rng)
    liver_distance, hilum_mm = _paint_liver_and_adjacent_organs(canvas, cavity_distance, diaphragm_distance, rng)

    liver_points_mm = grid.index_to_physical(2 * np.argwhere(liver_distance[::2, ::2, ::2] < -4))
    _paint_lesions(canvas, liver_points_mm, rng)
    portal_segments, hepatic_segments = _generate_veins(hilum_mm, liver_points_mm, rng)
    labeled_segments = [
        segment for segment in portal_segments + hepatic_segments if segment.radius_mm >= _MIN_LABELED_RADIUS_MM
    ]
    return Abdomen(
        organs=Volume(canvas.labels, grid),
        liver_distance_mm=liver_distance,
        portal_distance_mm=compute_vessel_distance(portal_segments, grid, SPACING_MM),
        hepatic_distance_mm=compute_vessel_distance(hepatic_segments, grid, SPACING_MM),
        labeled_vein_distance_mm=compute_vessel_distance(labeled_segments, grid, SPACING_MM),
    )


def _perturb_point(point_mm: Sequence[float], rng: np.random.Generator, sigma_mm: float = 7) -> np.ndarray:
    return np.asarray(point_mm) + rng.normal(0, sigma_mm, 3)


def _paint_abdominal_wall(canvas: Canvas, rng: np.random.Generator) -> np.ndarray:
    """Paint skin, fat, muscle and ribs, and return the signed distance to the body cavity."""
    labels = canvas.labels
    x, y, z = canvas.get_coordinates()
    fat_thickness_mm = rng.uniform(4, 22)
    wall_thickness_mm = rng.uniform(7, 16)
    cavity_radii_mm = (rng.uniform(118, 138), rng.uniform(82, 100), _CYLINDER_RADIUS_Z_MM)
    cavity_distance = canvas.compute_ellipsoid_distance((0, 0, 0), cavity_radii_mm)
    cavity_distance += 3 * generate_smooth_noise(rng, canvas.grid, sigma_mm=45)
    labels[cavity_distance < wall_thickness_mm + fat_thickness_mm] = Organ.SKIN
    labels[cavity_distance < wall_thickness_mm + fat_thickness_mm - 2] = Organ.FAT

    layer_distance = cavity_distance + 1.2 * generate_smooth_noise(rng, canvas.grid, sigma_mm=9)
    is_outside_fascia = np.abs(layer_distance - wall_thickness_mm / 2) > rng.uniform(0, 1.2)
    labels[(layer_distance < wall_thickness_mm) & is_outside_fascia] = Organ.MUSCLE
    labels[layer_distance < rng.uniform(0, 3)] = Organ.FAT

    # A rib has an elliptical cross section. Both offsets are in units of its radii.
    rib_spacing_mm = rng.uniform(26, 36)
    vertical_offset = ((z - 0.4 * y) % rib_spacing_mm - rib_spacing_mm / 2) / rng.uniform(4.5, 7)
    radial_offset = (cavity_distance - wall_thickness_mm / 2) / 3.5
    is_below_sternum = (y < 0) & (np.abs(x) < 0.9 * (75 - z))
    labels[(vertical_offset**2 + radial_offset**2 < 1) & ~is_below_sternum] = Organ.BONE
    return cavity_distance


def _compute_diaphragm_distance(canvas: Canvas, rng: np.random.Generator) -> np.ndarray:
    """Compute the signed distance to the two domes of the diaphragm, negative on the abdominal side."""
    x, y, z = canvas.get_coordinates()
    apex_z_mm = rng.uniform(65, 90)
    curvature = rng.uniform(0.6, 1.2)
    dome_z_mm = apex_z_mm - ((np.abs(x + 10) - 50) ** 2 / 170 + y**2 / 150) * curvature
    return 0.85 * (z - dome_z_mm) + 2.5 * generate_smooth_noise(rng, canvas.grid, sigma_mm=25)


def _paint_bowel(canvas: Canvas, cavity_mask: np.ndarray, rng: np.random.Generator) -> None:
    labels = canvas.labels
    noise = generate_smooth_noise(rng, canvas.grid, sigma_mm=rng.uniform(6, 12))
    wall_threshold = rng.uniform(-0.5, 0.6)
    content_label = rng.choice([Organ.FLUID, Organ.MUSCLE, Organ.BOWEL])
    gas_threshold = wall_threshold + rng.uniform(1, 2)
    labels[cavity_mask & (noise > wall_threshold)] = Organ.BOWEL
    labels[cavity_mask & (noise > wall_threshold + 0.7)] = content_label
    labels[cavity_mask & (noise > gas_threshold)] = Organ.GAS

    # The mesenteric vessels follow the curves along which two noise fields are both zero.
    first_noise = generate_smooth_noise(rng, canvas.grid, sigma_mm=6)
    second_noise = generate_smooth_noise(rng, canvas.grid, sigma_mm=6)
    labels[cavity_mask & (np.abs(first_noise) + np.abs(second_noise) < 0.2)] = Organ.HEART


def _paint_thorax(
    canvas: Canvas, cavity_mask: np.ndarray, diaphragm_distance: np.ndarray, rng: np.random.Generator
) -> None:
    """Paint the diaphragm, the lungs (or, in one subject of ten, a pleural effusion) and the heart."""
    canvas.labels[cavity_mask & (diaphragm_distance > 0)] = Organ.MUSCLE
    canvas.labels[cavity_mask & (diaphragm_distance > 3)] = Organ.GAS if rng.random() < 0.9 else Organ.FLUID
    heart_radii_mm = np.array([57, 44, 46])
    canvas.paint_ellipsoid(Organ.FAT, (18, -42, 88), (64, 50, 52), over=(Organ.GAS,))
    canvas.paint_ellipsoid(Organ.MUSCLE, (18, -42, 90), heart_radii_mm)
    canvas.paint_ellipsoid(Organ.HEART, (18, -42, 92), rng.uniform(0.6, 0.9) * heart_radii_mm)


def _paint_liver_and_adjacent_organs(
    canvas: Canvas, cavity_distance: np.ndarray, diaphragm_distance: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Paint the liver and the organs that indent it. Returns the signed distance to the liver, and its hilum."""
    right_lobe = canvas.compute_ellipsoid_distance(
        _perturb_point((-75, 0, 15), rng), rng.uniform(0.9, 1.15, 3) * (72, 92, 88)
    )
    left_lobe = canvas.compute_ellipsoid_distance(
        _perturb_point((5, -52, 32), rng), rng.uniform(0.8, 1.2, 3) * (85, 42, 45)
    )
    kidney_mm = _perturb_point((-65, 48, -65), rng)
    gallbladder_mm = _perturb_point((-52, -42, -38), rng)
    hilum_mm = _perturb_point((-28, -8, -12), rng, sigma_mm=4)
    adjacent_organs = [
        _EllipsoidOrgan(Organ.KIDNEY, kidney_mm, np.array([28, 26, 52])),
        _EllipsoidOrgan(Organ.FLUID, gallbladder_mm, rng.uniform(0.5, 1.3, 3) * (15, 28, 16)),
        _EllipsoidOrgan(Organ.BONE, np.array([0, 62, 0]), np.array([21, 20, _CYLINDER_RADIUS_Z_MM])),  # spine
        _EllipsoidOrgan(Organ.HEART, np.array([16, 30, 0]), np.array([11, 11, _CYLINDER_RADIUS_Z_MM])),  # aorta
    ]

    # A negated distance is the complement of a shape, so intersecting with it subtracts the shape.
    impressions = [
        -canvas.compute_ellipsoid_distance(organ.center_mm, organ.radii_mm + rng.uniform(1, 6))
        for organ in adjacent_organs
    ]
    impressions.append(-canvas.compute_ellipsoid_distance(hilum_mm + np.array([8, 0, -14]), (22, 13, 20)))
    lobes = compute_smooth_union([right_lobe, left_lobe], blend_radius_mm=10)
    irregular_lobes = lobes + 4 * generate_smooth_noise(rng, canvas.grid, sigma_mm=22)
    inner_cavity = cavity_distance + rng.uniform(0, 2)
    liver_distance = compute_smooth_intersection(
        [irregular_lobes, inner_cavity, diaphragm_distance, *impressions], blend_radius_mm=2.5
    )

    fat_thickness_mm = rng.uniform(-1, 4) + 2 * generate_smooth_noise(rng, canvas.grid, sigma_mm=20)
    canvas.labels[(cavity_distance < 0) & (diaphragm_distance < 0) & (liver_distance < fat_thickness_mm)] = Organ.FAT
    for organ in adjacent_organs:
        canvas.paint_ellipsoid(organ.label, organ.center_mm, organ.radii_mm)
    canvas.paint_ellipsoid(Organ.FAT, kidney_mm, (11, 10, 28))  # renal sinus
    canvas.labels[liver_distance < 0] = Organ.LIVER
    return liver_distance, hilum_mm


def _paint_lesions(canvas: Canvas, liver_points_mm: np.ndarray, rng: np.random.Generator) -> None:
    for _ in range(rng.integers(_MAX_LESION_COUNT + 1)):
        center_mm = rng.choice(liver_points_mm)
        radii_mm = rng.uniform(5, 20) * rng.uniform(0.8, 1.2, 3)
        canvas.paint_ellipsoid(Organ.LESION, center_mm, radii_mm, over=(Organ.LIVER,))


def _generate_veins(
    hilum_mm: np.ndarray, liver_points_mm: np.ndarray, rng: np.random.Generator
) -> tuple[list[VesselSegment], list[VesselSegment]]:
    """Generate the portal veins, and the hepatic veins with the inferior vena cava."""
    confluence_mm = _perturb_point((-24, 16, 66), rng, sigma_mm=3)
    portal_trunk = VesselSegment(np.array([8.0, 5, -70]), hilum_mm, radius_mm=6.0)
    lower_vena_cava = VesselSegment(np.array([-20.0, 28, -130]), confluence_mm, radius_mm=10.0)
    upper_vena_cava = VesselSegment(confluence_mm, np.array([0.0, -10, 100]), radius_mm=11.0)
    portal_branches = _generate_vein_tree(hilum_mm, liver_points_mm, rng)
    hepatic_branches = _generate_vein_tree(confluence_mm, liver_points_mm, rng)
    return [portal_trunk, *portal_branches], [lower_vena_cava, *hepatic_branches, upper_vena_cava]


def _generate_vein_tree(
    root_mm: np.ndarray, liver_points_mm: np.ndarray, rng: np.random.Generator
) -> list[VesselSegment]:
    terminal_count = rng.integers(120, 320)
    terminals_mm = rng.choice(liver_points_mm, terminal_count)
    root_radius_mm = rng.uniform(5.5, 8)
    terminal_radius_mm = root_radius_mm / np.cbrt(len(terminals_mm))
    return list(generate_branches(root_mm, terminals_mm, terminal_radius_mm, rng))
