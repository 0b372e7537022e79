"""The anatomy of the head phantom, modeled with ellipsoids and noise. Each seed gives a different subject.

Positions and radii are those of an adult, as (x, y, z) in LPS mm from the center of the brain. The grid is scaled to
the requested size last. Changing the order of the random draws changes every phantom.
"""

import numpy as np

from pipeline.core.grid import Grid
from pipeline.core.painting import Canvas, compute_smooth_intersection, compute_smooth_union, generate_smooth_noise
from pipeline.core.volume import Volume
from pipeline.head.phantom.tissues import Tissue

_CANVAS_CORNERS_MM = ((-135, -122, -200), (135, 128, 88))
_SIDES = (-1, 1)  # the sign of x: the patient's right, then left
_SOFT_TISSUES = (Tissue.FAT, Tissue.MUSCLE)


def paint_head(seed: int, size: float = 1.0, spacing_mm: float = 1.0, has_metal: bool = False) -> Volume:
    """Create a map of `Tissue` labels. `size` is 1 for an adult and about 0.75 for a small child."""
    rng = np.random.default_rng(seed)
    canvas = Canvas(_CANVAS_CORNERS_MM, spacing_mm)
    cavity_distance = _compute_cranial_cavity_distance(canvas, rng)
    skull_thickness = 6 + 0.9 * generate_smooth_noise(rng, canvas.grid, sigma_mm=14)
    skin_distance = _compute_skin_distance(canvas, cavity_distance - skull_thickness, rng)

    _paint_soft_tissue(canvas, skin_distance, rng)
    _paint_skull(canvas, cavity_distance, skull_thickness)
    _paint_neck(canvas, rng)
    _paint_jaws(canvas)
    for side in _SIDES:
        _paint_air_spaces(canvas, side, rng)
        _paint_orbit(canvas, side)
    _paint_brain(canvas, cavity_distance, rng)
    _paint_deep_structures(canvas, rng)
    _paint_tumor(canvas, rng)
    _paint_equipment(canvas, skin_distance)
    if has_metal:
        _paint_dental_fillings(canvas)

    scale = size * rng.uniform(0.95, 1.05, 3)
    grid = canvas.grid
    return Volume(canvas.labels, Grid(grid.shape, grid.origin_mm * scale, grid.spacing_vectors * scale))


def _compute_cranial_cavity_distance(canvas: Canvas, rng: np.random.Generator) -> np.ndarray:
    _, y, z = canvas.get_coordinates()
    skull_base = compute_smooth_union([-24 - z, (-y - 26) * 0.8], blend_radius_mm=6)
    cranium = canvas.compute_ellipsoid_distance((0, 0, 0), (66, 85, 62))
    vault = compute_smooth_intersection([cranium, skull_base], blend_radius_mm=3)
    posterior_fossa = canvas.compute_ellipsoid_distance((0, 36, -42), (45, 36, 26))
    temporal_lobes = [canvas.compute_ellipsoid_distance((side * 40, -2, -34), (20, 32, 17)) for side in _SIDES]
    cavity = compute_smooth_union([vault, posterior_fossa, *temporal_lobes], blend_radius_mm=3)
    cavity += 1.6 * generate_smooth_noise(rng, canvas.grid, sigma_mm=20)
    return cavity


def _compute_skin_distance(canvas: Canvas, skull_distance: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    scalp = skull_distance - 6
    face = canvas.compute_ellipsoid_distance((0, -36, -78), rng.uniform(0.96, 1.04, 3) * (58, 53, 60))
    orbits = canvas.compute_ellipsoid_distance((0, -42, -42), (63, 48, 40))
    nose = canvas.compute_ellipsoid_distance((0, -92, -68), (10, 17, 19))
    neck = canvas.compute_ellipsoid_distance((0, 20, -130), (54, 54, 105))
    shoulders = canvas.compute_ellipsoid_distance((0, 35, -225), (150, 65, 62))
    return compute_smooth_union([scalp, face, orbits, nose, neck, shoulders], blend_radius_mm=3)


def _paint_soft_tissue(canvas: Canvas, skin_distance: np.ndarray, rng: np.random.Generator) -> None:
    is_muscle = generate_smooth_noise(rng, canvas.grid, sigma_mm=5) < 0.7
    canvas.labels[skin_distance < 0] = Tissue.SKIN
    canvas.labels[skin_distance < -1.8] = Tissue.FAT
    canvas.labels[(skin_distance < -5) & is_muscle] = Tissue.MUSCLE


def _paint_skull(canvas: Canvas, cavity_distance: np.ndarray, skull_thickness: np.ndarray) -> None:
    cortical_thickness_mm = 1.8
    is_marrow = (cavity_distance > cortical_thickness_mm) & (cavity_distance < skull_thickness - cortical_thickness_mm)
    canvas.labels[cavity_distance < skull_thickness] = Tissue.BONE
    canvas.labels[is_marrow] = Tissue.MARROW


def _paint_neck(canvas: Canvas, rng: np.random.Generator) -> None:
    for vertebra_z in range(-88, -200, -17):
        canvas.paint_ellipsoid(Tissue.BONE, (0, 22, vertebra_z), (21, 22, 7), over=_SOFT_TISSUES)
        canvas.paint_ellipsoid(Tissue.MARROW, (0, 9, vertebra_z), (10, 7, 5))
    canvas.paint_ellipsoid(Tissue.FLUID, (0, 25, -135), (10, 8, 85))  # spinal canal
    canvas.paint_ellipsoid(Tissue.AIR, (0, -14, -135), (rng.uniform(8, 13), 7, 62))  # airway


def _paint_jaws(canvas: Canvas) -> None:
    for angle in np.linspace(-1.5, 1.5, 15):
        arch_direction = np.array([np.sin(angle), -np.cos(angle), 0])
        mandible_mm = arch_direction * (38, 48, 0) + (0, -28, -122 + 9 * angle**2)
        tooth_mm = arch_direction * (24, 34, 0) + (0, -44, -98)
        canvas.paint_ellipsoid(Tissue.BONE, mandible_mm, (6, 7, 11), over=_SOFT_TISSUES)
        canvas.paint_ellipsoid(Tissue.BONE, tooth_mm, (4, 4, 9), over=_SOFT_TISSUES)


def _paint_air_spaces(canvas: Canvas, side: int, rng: np.random.Generator) -> None:
    """Paint the maxillary sinus, the nasal passage and the mastoid of one side."""
    sinus_center_mm = (side * 25, -60, -75)
    sinus_radii_mm = rng.uniform(0.75, 1.1, 3) * (14, 18, 13)
    canvas.paint_ellipsoid(Tissue.BONE, sinus_center_mm, sinus_radii_mm + 2.5, over=_SOFT_TISSUES)
    canvas.paint_ellipsoid(Tissue.AIR, sinus_center_mm, sinus_radii_mm)
    canvas.paint_ellipsoid(Tissue.AIR, (side * 5, -62, -66), (rng.uniform(2, 4), 36, 20), over=_SOFT_TISSUES)
    canvas.paint_ellipsoid(Tissue.BONE, (side * 55, 8, -60), (17, 16, 13), over=_SOFT_TISSUES)
    canvas.paint_ellipsoid(Tissue.AIR, (side * 57, 10, -63), rng.uniform(4, 9, 3), over=(Tissue.BONE,))


def _paint_orbit(canvas: Canvas, side: int) -> None:
    eye_mm = np.array([side * 32.0, -71, -42])
    replaced_by_fat = (*_SOFT_TISSUES, Tissue.BONE, Tissue.MARROW)
    canvas.paint_ellipsoid(Tissue.BONE, eye_mm + np.array([-2 * side, 17, 0]), (21, 24, 20), over=_SOFT_TISSUES)
    canvas.paint_ellipsoid(Tissue.FAT, eye_mm + np.array([-side, 10, 0]), (17, 27, 16), over=replaced_by_fat)
    canvas.paint_ellipsoid(Tissue.MUSCLE, eye_mm + np.array([-4 * side, 22, 0]), (2.5, 13, 2.5))  # optic nerve
    canvas.paint_ellipsoid(Tissue.SKIN, eye_mm, 14.5, over=(Tissue.AIR,))  # eyelid
    canvas.paint_ellipsoid(Tissue.SCLERA, eye_mm, 12.5)
    canvas.paint_ellipsoid(Tissue.VITREOUS, eye_mm, 11.3)
    canvas.paint_ellipsoid(Tissue.LENS, eye_mm + np.array([0, -8.5, 0]), (4.5, 2, 4.5))


def _paint_brain(canvas: Canvas, cavity_distance: np.ndarray, rng: np.random.Generator) -> None:
    x, _, z = canvas.get_coordinates()
    # The sulci follow the zero crossings of a noise field.
    sulcus_distance = np.abs(generate_smooth_noise(rng, canvas.grid, sigma_mm=4.5))
    depth_mm = -cavity_distance - 1.5
    is_brain = depth_mm > 0
    is_white_matter = (depth_mm > 3.5) & (sulcus_distance > 0.55 - (depth_mm - 16).clip(0) / 14)
    is_sulcus = sulcus_distance < 0.16 - depth_mm / 130
    is_longitudinal_fissure = (np.abs(x) < 1.1) & (z > 24)
    canvas.labels[cavity_distance < 0] = Tissue.FLUID
    canvas.labels[is_brain] = Tissue.GRAY_MATTER
    canvas.labels[is_white_matter] = Tissue.WHITE_MATTER
    canvas.labels[is_brain & (is_sulcus | is_longitudinal_fissure)] = Tissue.FLUID
    replaced_by_cord = (Tissue.FLUID, Tissue.GRAY_MATTER)
    canvas.paint_ellipsoid(Tissue.WHITE_MATTER, (0, 25, -130), (5.5, 4.5, 90), over=replaced_by_cord)


def _paint_deep_structures(canvas: Canvas, rng: np.random.Generator) -> None:
    """Paint the deep gray matter and the lateral ventricle of each side."""
    mean_radius_mm = rng.uniform(3.5, 7)
    for side in _SIDES:
        canvas.paint_ellipsoid(Tissue.GRAY_MATTER, (side * 19, -4, -6), rng.uniform(0.8, 1.2, 3) * (10, 18, 10))
        radius_mm = mean_radius_mm * rng.uniform(0.8, 1.2)
        half_length_mm = rng.uniform(26, 34)
        # A ventricle is a chain of spheres along an arc, from anterior (t = -1) to posterior (t = 1).
        for t in np.linspace(-1, 1, 24):
            lateral_offset_mm = radius_mm + 3 + 14 * max(t, 0) ** 2 + 4 * t**2
            center_mm = (side * lateral_offset_mm, half_length_mm * t, 15 - 13 * t**2)
            canvas.paint_ellipsoid(Tissue.VENTRICLE, center_mm, radius_mm * (1 - 0.3 * t**2))


def _paint_tumor(canvas: Canvas, rng: np.random.Generator) -> None:
    center_mm = rng.uniform((28, -35, 0), (38, 35, 25))
    center_mm[0] *= rng.choice(_SIDES)
    brain_tissues = (Tissue.GRAY_MATTER, Tissue.WHITE_MATTER, Tissue.FLUID)
    canvas.paint_ellipsoid(Tissue.TUMOR, center_mm, rng.uniform(9, 15, 3), over=brain_tissues)


def _paint_equipment(canvas: Canvas, skin_distance: np.ndarray) -> None:
    x, y, z = canvas.get_coordinates()
    is_couch = np.abs(y - 112 + x**2 / 900) < 2.5
    is_immobilization_mask = (np.abs(skin_distance - 3) < 0.9) & (y < 20) & (z > -150)
    canvas.labels[(is_couch | is_immobilization_mask) & (canvas.labels == Tissue.AIR)] = Tissue.PLASTIC


def _paint_dental_fillings(canvas: Canvas) -> None:
    canvas.paint_ellipsoid(Tissue.METAL, (22, -56, -100), 4)
    canvas.paint_ellipsoid(Tissue.METAL, (-17, -68, -100), 3)
