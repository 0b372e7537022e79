"""Detection of the eyes: two similar, homogeneous spheres just under the skin, at an interocular distance.

No step depends on whether the globe is darker or brighter than its surroundings, so the same code serves CT and
every MR weighting. All images here have normalized intensities.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import combinations
from typing import NamedTuple

import numpy as np

from pipeline.core.filters import gaussian_smooth
from pipeline.core.grid import Grid
from pipeline.core.interpolation import sample_at_offsets, sample_volume
from pipeline.core.transforms import RigidTransform
from pipeline.core.vectors import compute_norms, create_sphere_directions
from pipeline.core.volume import Volume
from pipeline.head.intensities import normalize_ct
from pipeline.head.masks import HeadMasks

EYE_NAMES = ("Eye_R", "Eye_L")  # in the order of `sort_eyes`

# Candidates
_SUBCUTANEOUS_SIGMA_MM = 10
_SUBCUTANEOUS_RANGE = (0.7, 0.995)  # of the body mask, smoothed by that sigma
_INTERIOR_OFFSETS_MM = 6 * create_sphere_directions(12)
_SHELL_OFFSETS_MM = np.array([11.0, 14.5])[:, None, None] * create_sphere_directions(20)
_SHELL_CONTRAST_RANKS = slice(2, 10)  # the lower half of the 20 directions, without two outliers
_CT_VITREOUS_RANGE_HU = np.array([-40.0, 45.0])
_MR_VITREOUS_RANGE = (0.04, 1.0)
_MAX_INTERIOR_DEVIATION = 0.15
_NOISE_DEVIATION = 0.015
_MAX_RANKED_COUNT = 1500
_MAX_CANDIDATE_COUNT = 16
_MIN_CANDIDATE_DISTANCE_MM = 10

# Sphere fitting
_RAY_DIRECTIONS = create_sphere_directions(120)
_RAY_DISTANCES_MM = np.arange(4.0, 17.0, 0.5)
# Two more samples at each end, for central differences over 2 mm.
_PROFILE_DISTANCES_MM = np.arange(3.0, 18.0, 0.5)
_SPHERE_DESIGN_MATRIX = np.column_stack([_RAY_DIRECTIONS, np.ones(len(_RAY_DIRECTIONS))])
_INITIAL_RADIUS_MM = 10.5
_RADIUS_RANGE_MM = (7.5, 14.0)  # infant to adult
_EDGE_SEARCH_SIGMAS_MM = (5.0, 4.0, 3.0, 2.0, 1.5)
_REWEIGHTING_COUNT = 4
_MAX_CT_EDGE_CONTRAST = 0.2
_MIN_EDGE_STRENGTH = 0.02
_EDGE_WIDTH_MM = 3
_MAX_INLIER_RESIDUAL_MM = 1.3
_MIN_INLIER_FRACTION = 0.15

# Pairing
_MAX_RADIUS_DIFFERENCE_MM = 2
_INTENSITY_RELATIVE_TOLERANCE = 0.15  # of the sum of both intensities
_INTENSITY_ABSOLUTE_TOLERANCE = 0.02
_SEPARATION_RANGE_RADII = (4.2, 7.2)
_MAX_CENTER_DISTANCE_DIFFERENCE_MM = 12
_ORBIT_OFFSETS_MM = np.concatenate([radius_mm * _RAY_DIRECTIONS for radius_mm in (15, 20, 25, 32)])
_MIN_ORBIT_SAMPLE_COUNT = 100
# Sphericity times symmetry. MR needs a higher score, since its intensities exclude few candidates.
_MIN_PAIR_SCORES = {"CT": 0.48, "MR": 0.62}
_MIN_EXPECTED_PAIR_SCORE = 0.42

# Segmentation
_DISTANCE_MAP_SPACING_MM = 1.25
_DIRECTION_CONCENTRATION = 30  # of the von Mises-Fisher kernel that interpolates the radius between rays


@dataclass(frozen=True, eq=False)
class Eye:
    """A globe, as a fitted sphere and the edge points that support it."""

    center_mm: np.ndarray
    radius_mm: float
    sphericity: float  # the weighted fraction of rays whose edge lies on the sphere
    intensity: float  # the median of the interior
    surface_mm: np.ndarray  # (n, 3): the detected edge along each ray, or the sphere where there is none

    def apply_transform(self, rigid: RigidTransform) -> Eye:
        """Return the eye at the position to which `rigid` maps it."""
        return replace(
            self, center_mm=rigid.transform_points(self.center_mm), surface_mm=rigid.transform_points(self.surface_mm)
        )

    def compute_signed_distance_map(self) -> Volume:
        """Compute the radial distance to the surface in mm, positive inside."""
        grid = Grid.from_points(self.surface_mm, _DISTANCE_MAP_SPACING_MM, margin_mm=2)
        offsets_mm = grid.get_points() - self.center_mm
        distances_mm = np.maximum(compute_norms(offsets_mm), 1e-6)
        rays_mm = self.surface_mm - self.center_mm
        ray_lengths_mm = compute_norms(rays_mm)
        cosines = (offsets_mm / distances_mm[..., None]) @ (rays_mm.T / ray_lengths_mm)
        weights = np.exp(_DIRECTION_CONCENTRATION * (cosines - 1))
        radii_mm = weights @ ray_lengths_mm / weights.sum(-1)
        return Volume((radii_mm - distances_mm).astype(np.float32), grid)


class _SphereFit(NamedTuple):
    center_offset_mm: np.ndarray
    radius_mm: float
    ray_lengths_mm: np.ndarray  # from the rays' origin to the sphere


def sort_eyes(eyes: Iterable[Eye]) -> list[Eye]:
    """Sort `eyes` from the patient's right to the left."""
    return sorted(eyes, key=lambda eye: eye.center_mm[0])


def get_eye_centers_mm(eyes: Iterable[Eye]) -> np.ndarray:
    """Return the (n, 3) centers of `eyes`."""
    return np.array([eye.center_mm for eye in eyes])


def _get_subcutaneous_points(head: HeadMasks) -> np.ndarray:
    """Return the centers and corners of the mask voxels that lie at the depth of an eye."""
    smoothed = gaussian_smooth(head.body, _SUBCUTANEOUS_SIGMA_MM)
    lower, upper = _SUBCUTANEOUS_RANGE
    centers_mm = smoothed.with_voxels((smoothed.voxels > lower) & (smoothed.voxels < upper)).get_nonzero_points()
    half_diagonal_mm = smoothed.grid.spacing_vectors.sum(0) / 2
    return np.concatenate([centers_mm, centers_mm + half_diagonal_mm])


def _find_candidates(image: Volume, head: HeadMasks, modality: str) -> list[np.ndarray]:
    """Find points whose neighborhood is homogeneous, and contrasts in most directions with a shell around it."""
    points_mm = _get_subcutaneous_points(head)
    intensities = sample_volume(image, points_mm)
    interiors = sample_at_offsets(image, points_mm, _INTERIOR_OFFSETS_MM, np.nan)
    deviations = np.abs(interiors - intensities[:, None]).mean(1)
    lower, upper = normalize_ct(_CT_VITREOUS_RANGE_HU) if modality == "CT" else _MR_VITREOUS_RANGE
    is_plausible = (deviations < _MAX_INTERIOR_DEVIATION) & (intensities >= lower) & (intensities <= upper)
    if modality == "CT":
        is_plausible &= sample_volume(head.cranium, points_mm) == 0
    points_mm = points_mm[is_plausible]

    shells = sample_at_offsets(image, points_mm, _SHELL_OFFSETS_MM)
    directional_contrasts = np.abs(shells - intensities[is_plausible, None, None]).max(1)
    contrasts = np.sort(directional_contrasts, axis=1)[:, _SHELL_CONTRAST_RANKS].mean(1)
    scores = contrasts / (deviations[is_plausible] + _NOISE_DEVIATION)
    ranked_mm = points_mm[np.argsort(-scores, kind="stable")[:_MAX_RANKED_COUNT]]

    # Non-maximum suppression.
    candidates: list[np.ndarray] = []
    while len(ranked_mm) and len(candidates) < _MAX_CANDIDATE_COUNT:
        candidates.append(ranked_mm[0])
        ranked_mm = ranked_mm[compute_norms(ranked_mm - ranked_mm[0]) > _MIN_CANDIDATE_DISTANCE_MM]
    return candidates


def _compute_radial_gradients(image: Volume, center_mm: np.ndarray, modality: str) -> np.ndarray:
    """Compute the outward intensity change over 2 mm, for each ray at each of `_RAY_DISTANCES_MM`."""
    profiles = sample_at_offsets(image, center_mm, _RAY_DIRECTIONS[:, None] * _PROFILE_DISTANCES_MM[:, None], np.nan)
    if modality == "CT":
        # The globe ends at the sclera, at fat or at air. Saturation keeps the orbital bone beyond from dominating.
        interior_intensity = np.median(sample_at_offsets(image, center_mm, 4 * _RAY_DIRECTIONS))
        contrasts = np.minimum(np.abs(profiles - interior_intensity), _MAX_CT_EDGE_CONTRAST)
        profiles = np.maximum.accumulate(contrasts, axis=1)
    return np.nan_to_num(profiles[:, 4:] - profiles[:, :-4])


def _fit_sphere(edge_distances_mm: np.ndarray, ray_weights: np.ndarray) -> _SphereFit:
    """Fit a sphere to the edge along each ray, by iteratively reweighted least squares with a Cauchy loss."""
    weights = ray_weights
    for _ in range(_REWEIGHTING_COUNT):
        weighted_design = _SPHERE_DESIGN_MATRIX.T * weights
        solution = np.linalg.solve(weighted_design @ _SPHERE_DESIGN_MATRIX, weighted_design @ edge_distances_mm)
        ray_lengths_mm = _SPHERE_DESIGN_MATRIX @ solution
        weights = ray_weights / (1 + (edge_distances_mm - ray_lengths_mm) ** 2)
    return _SphereFit(solution[:3], float(solution[3]), ray_lengths_mm)


def _fit_eye(image: Volume, center_mm: np.ndarray, modality: str, slice_vector_mm: np.ndarray) -> Eye | None:
    """Fit the sphere near `center_mm` on which the gradient has the same sign in most directions, if there is one."""
    # Edges across thick slices are blurred, and get less weight.
    ray_weights = 1 / (1 + (_RAY_DIRECTIONS @ slice_vector_mm / 2) ** 2)
    radius_mm = _INITIAL_RADIUS_MM
    for sigma_mm in _EDGE_SEARCH_SIGMAS_MM:
        gradients = _compute_radial_gradients(image, center_mm, modality)
        window = np.exp(-0.5 * ((_RAY_DISTANCES_MM - radius_mm) / sigma_mm) ** 2)
        edge_strengths = gradients * window
        if edge_strengths.sum() <= 0:
            edge_strengths = -edge_strengths
        edge_distances_mm = _RAY_DISTANCES_MM[edge_strengths.argmax(1)]
        sphere = _fit_sphere(edge_distances_mm, ray_weights)

        is_interior = edge_distances_mm[:, None] - _EDGE_WIDTH_MM > _RAY_DISTANCES_MM
        max_interior_gradients = np.where(is_interior, np.abs(gradients), 0).max(1)
        is_inlier = np.abs(edge_distances_mm - sphere.ray_lengths_mm) < _MAX_INLIER_RESIDUAL_MM
        is_inlier &= edge_strengths.max(1) > np.maximum(max_interior_gradients, _MIN_EDGE_STRENGTH)
        if is_inlier.mean() < _MIN_INLIER_FRACTION:
            return None
        ray_lengths_mm = np.where(is_inlier, edge_distances_mm, sphere.ray_lengths_mm)
        surface_mm = center_mm + _RAY_DIRECTIONS * ray_lengths_mm[:, None]
        center_mm = center_mm + sphere.center_offset_mm
        radius_mm = sphere.radius_mm

    if not _RADIUS_RANGE_MM[0] <= radius_mm <= _RADIUS_RANGE_MM[1]:
        return None
    return Eye(
        center_mm=center_mm,
        radius_mm=radius_mm,
        sphericity=float(np.average(is_inlier, weights=ray_weights)),
        intensity=float(np.median(sample_at_offsets(image, center_mm, 5 * _RAY_DIRECTIONS))),
        surface_mm=surface_mm,
    )


def _is_plausible_pair(first: Eye, second: Eye, head: HeadMasks) -> bool:
    """Return whether the spheres are similar, an interocular distance apart, and equally far from the brain."""
    intensity_tolerance = (
        _INTENSITY_RELATIVE_TOLERANCE * (first.intensity + second.intensity) + _INTENSITY_ABSOLUTE_TOLERANCE
    )
    separation_radii = compute_norms(first.center_mm - second.center_mm) / ((first.radius_mm + second.radius_mm) / 2)
    center_distances_mm = compute_norms(get_eye_centers_mm([first, second]) - head.center_mm)
    return bool(
        abs(first.radius_mm - second.radius_mm) < _MAX_RADIUS_DIFFERENCE_MM
        and abs(first.intensity - second.intensity) < intensity_tolerance
        and _SEPARATION_RANGE_RADII[0] < separation_radii < _SEPARATION_RANGE_RADII[1]
        and np.ptp(center_distances_mm) < _MAX_CENTER_DISTANCE_DIFFERENCE_MM
    )


def _compute_orbit_symmetry(first: Eye, second: Eye, image: Volume) -> float:
    """Correlate the surroundings of `first` with the mirrored surroundings of `second`."""
    separation_mm = first.center_mm - second.center_mm
    normal = separation_mm / compute_norms(separation_mm)
    mirrored_offsets_mm = _ORBIT_OFFSETS_MM - 2 * np.outer(_ORBIT_OFFSETS_MM @ normal, normal)
    first_orbit = sample_at_offsets(image, first.center_mm, _ORBIT_OFFSETS_MM, np.nan)
    second_orbit = sample_at_offsets(image, second.center_mm, mirrored_offsets_mm, np.nan)
    valid_mask = np.isfinite(first_orbit + second_orbit)
    if valid_mask.sum() <= _MIN_ORBIT_SAMPLE_COUNT:
        return 0.0
    return np.corrcoef(first_orbit[valid_mask], second_orbit[valid_mask])[0, 1]


def _compute_pair_score(first: Eye, second: Eye, image: Volume, head: HeadMasks) -> float:
    if not _is_plausible_pair(first, second, head):
        return 0.0
    return (first.sphericity + second.sphericity) / 2 * _compute_orbit_symmetry(first, second, image)


def find_eyes(
    image: Volume, head: HeadMasks, modality: str, slice_vector_mm: np.ndarray, expected_mm: np.ndarray | None = None
) -> tuple[Eye, ...]:
    """Return both eyes, in no particular order, or none: a single sphere is not specific enough.

    `slice_vector_mm` is the offset between adjacent acquired slices. If the (2, 3) `expected_mm` is given, only
    those positions are tried, and a lower score is accepted.
    """
    if expected_mm is None:
        candidates_mm = _find_candidates(image, head, modality)
        min_score = _MIN_PAIR_SCORES[modality]
    else:
        candidates_mm = list(expected_mm)
        min_score = _MIN_EXPECTED_PAIR_SCORE
    fits = [_fit_eye(image, candidate_mm, modality, slice_vector_mm) for candidate_mm in candidates_mm]
    eyes = [eye for eye in fits if eye is not None]
    scores = {
        (first, second): _compute_pair_score(first, second, image, head) for first, second in combinations(eyes, 2)
    }
    if not scores:
        return ()
    best_pair = max(scores, key=lambda pair: scores[pair])
    return best_pair if scores[best_pair] > min_score else ()
