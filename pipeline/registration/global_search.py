"""The global search: an approximate rigid transform between two images, without an initial guess."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation
from scipy.special import xlogy

from pipeline.core.filters import gaussian_smooth
from pipeline.core.information import compute_mutual_information
from pipeline.core.interpolation import sample_volume
from pipeline.core.kernels import parallel_kernel, prange
from pipeline.core.transforms import RigidTransform
from pipeline.core.vectors import compute_norms
from pipeline.registration.differential_evolution import run_differential_evolution
from pipeline.registration.errors import NoOverlapError
from pipeline.registration.mutual_information import create_mutual_information_metric
from pipeline.registration.parameters import EvolutionParameters, GlobalSearchParameters, RegistrationParameters
from pipeline.registration.poses import (
    QUATERNION_SIZE,
    compose_with_voxel_lookup,
    convert_poses_to_matrices,
    convert_poses_to_transforms,
    get_flat_voxel_indices,
    select_distinct_transforms,
)
from pipeline.registration.pyramid import ImagePyramid
from pipeline.registration.rigid import optimize_rigid
from pipeline.registration.sampling import sample_mask, sample_overlap

_BIN_EDGE_STRIDE = 5  # bin edges are estimated from every fifth mask voxel
_DILATION_THRESHOLD = 0.1  # of the smoothed mask
_FIELD_OF_VIEW_MARGIN_MM = 2.0
_IDENTITY_QUATERNION = (0, 0, 0, 1)


class GlobalSearchResult(NamedTuple):
    """The best transform, to within a few mm, and how ambiguous it is."""

    transform: RigidTransform
    second_best_score_ratio: float  # 0 if there is no second optimum


class _Candidate(NamedTuple):
    transform: RigidTransform
    score: float


@parallel_kernel
def _compute_pose_scores(
    target_bins: np.ndarray,
    lookup_matrices: np.ndarray,
    points: np.ndarray,
    source_bins: np.ndarray,
    bin_count: int,
    n_log_n: np.ndarray,
) -> np.ndarray:
    """Compute, for each matrix, mutual information times the number of `points` that it maps into `target_bins`."""
    scores = np.empty(len(lookup_matrices))
    flat_target_bins = target_bins.ravel()
    for pose in prange(len(lookup_matrices)):
        voxel_indices = get_flat_voxel_indices(lookup_matrices[pose], points, target_bins.shape)
        joint = np.zeros((bin_count, bin_count), np.uint32)
        for n in range(len(source_bins)):
            if voxel_indices[n] >= 0:
                joint[source_bins[n], flat_target_bins[np.uint32(voxel_indices[n])]] += 1
        score = 0.0
        total_count = 0
        for first in range(bin_count):
            row_sum = 0
            column_sum = 0
            for second in range(bin_count):
                score += n_log_n[joint[first, second]]
                row_sum += joint[first, second]
                column_sum += joint[second, first]
            score -= n_log_n[row_sum] + n_log_n[column_sum]
            total_count += row_sum
        scores[pose] = score + n_log_n[total_count]
    return scores


def _assign_bins(intensities: np.ndarray, image: ImagePyramid, bin_count: int) -> np.ndarray:
    """Bin `intensities` with edges midway between the quantiles and equal intervals of `image` within its mask."""
    mask_intensities = sample_volume(image.coarse, image.mask.points_mm[::_BIN_EDGE_STRIDE])
    quantile_edges = np.quantile(mask_intensities, np.arange(1, bin_count) / bin_count)
    uniform_edges = np.linspace(0, mask_intensities.max(), bin_count + 1)[1:-1]
    return np.digitize(intensities, (quantile_edges + uniform_edges) / 2).astype(np.uint8)


def _sample_dilated_mask(image: ImagePyramid, parameters: EvolutionParameters) -> np.ndarray:
    mask = image.mask.volume
    dilated = gaussian_smooth(mask, parameters.margin_sigma_mm).voxels > _DILATION_THRESHOLD
    dilated &= image.field_of_view.contains_points(mask.grid.get_points(), _FIELD_OF_VIEW_MARGIN_MM)
    return sample_mask(mask.with_voxels(dilated), parameters.sample_count)


def _create_populations(
    initial_rotations: np.ndarray, center_mm: np.ndarray, parameters: EvolutionParameters, seed: int
) -> np.ndarray:
    """Draw (runs, size, 7) poses about the (runs, 4) quaternions `initial_rotations` and about `center_mm`."""
    rng = np.random.default_rng(seed)
    shape = (len(initial_rotations), parameters.population_size)
    quaternions = initial_rotations[:, None] + rng.normal(0, parameters.quaternion_sigma, (*shape, QUATERNION_SIZE))
    quaternions /= np.linalg.norm(quaternions, axis=-1, keepdims=True)
    positions_mm = center_mm + rng.normal(0, parameters.translation_sigma_mm, (*shape, 3))
    return np.concatenate([quaternions, positions_mm], axis=-1)


def _evolve_transforms(
    source: ImagePyramid, target: ImagePyramid, parameters: EvolutionParameters, seed: int
) -> list[RigidTransform]:
    """Return the best transform from `source` to `target` of each population, by descending score."""
    points_mm = _sample_dilated_mask(source, parameters)
    centered_points = np.ascontiguousarray((points_mm - source.mask.center_mm).T, np.float32)
    source_bins = _assign_bins(sample_volume(source.coarse, points_mm), source, parameters.bin_count)
    target_bins = _assign_bins(target.coarse.voxels, target, parameters.bin_count)
    counts = np.arange(parameters.sample_count + 1.0)
    n_log_n = xlogy(counts, counts)

    identity_rotations = np.tile(_IDENTITY_QUATERNION, (parameters.extra_identity_population_count, 1))
    initial_rotations = np.concatenate([Rotation.create_group("O").as_quat(), identity_rotations])
    initial_rotation_per_pose = np.repeat(initial_rotations, parameters.population_size, axis=0)
    min_dot_product = np.cos(np.radians(parameters.max_rotation_degrees) / 2)

    def compute_costs(poses: np.ndarray) -> np.ndarray:
        matrices = compose_with_voxel_lookup(convert_poses_to_matrices(poses), target.coarse.grid)
        scores = _compute_pose_scores(
            target_bins, matrices, centered_points, source_bins, parameters.bin_count, n_log_n
        )
        dot_products = (poses[:, :QUATERNION_SIZE] * initial_rotation_per_pose).sum(1)
        return np.where(np.abs(dot_products) > min_dot_product, -scores, 0.0)

    poses, _ = run_differential_evolution(
        compute_costs,
        _create_populations(initial_rotations, target.mask.center_mm, parameters, seed),
        parameters.generation_count,
        learning_period=parameters.learning_period,
        crossover_rate=parameters.crossover_rate,
        seed=seed,
    )
    return convert_poses_to_transforms(poses, source.mask.center_mm)


def _compute_score(
    fixed: ImagePyramid, moving: ImagePyramid, transform: RigidTransform, parameters: GlobalSearchParameters
) -> float:
    """Compute mutual information times the overlap volume, so that a small overlap cannot score highest."""
    points_mm, volume_mm3 = sample_overlap(fixed, moving, transform, parameters.score_sample_count)
    fixed_intensities = sample_volume(fixed.get_level(parameters.score_level), points_mm)
    moving_intensities = sample_volume(moving.get_level(parameters.score_level), transform.transform_points(points_mm))
    return compute_mutual_information(fixed_intensities, moving_intensities, parameters.score_bin_count) * volume_mm3


def _refine_transforms(
    fixed: ImagePyramid, moving: ImagePyramid, transforms: Sequence[RigidTransform], parameters: RegistrationParameters
) -> Iterator[_Candidate]:
    """Optimize and score each of `transforms`. Skip those under which the images do not overlap."""
    refinement = parameters.global_search.refinement
    for transform in transforms:
        try:
            metric = create_mutual_information_metric(fixed, moving, transform, refinement.metric)
            refined = optimize_rigid(
                transform, [metric], refinement.max_evaluations, rotation_scale_mm=parameters.rigid.rotation_scale_mm
            )
            score = _compute_score(fixed, moving, refined, parameters.global_search)
        except NoOverlapError:
            continue
        yield _Candidate(refined, score)


def run_global_search(
    fixed: ImagePyramid,
    moving: ImagePyramid,
    parameters: RegistrationParameters,
    initial_transforms: Sequence[RigidTransform] = (),
) -> GlobalSearchResult:
    """Find the transform from `fixed` to `moving` at any rotation. `initial_transforms` are further candidates.

    Raises `NoOverlapError` if no candidate makes the images overlap.
    """
    search = parameters.global_search
    probe_points_mm = fixed.mask.center_mm + search.probe_radius_mm * np.concatenate([np.eye(3), -np.eye(3)])

    def compute_distance_mm(first: RigidTransform, second: RigidTransform) -> float:
        differences_mm = first.transform_points(probe_points_mm) - second.transform_points(probe_points_mm)
        return float(compute_norms(differences_mm).mean())

    def are_distinct(first: RigidTransform, second: RigidTransform) -> bool:
        return compute_distance_mm(first, second) > search.min_candidate_distance_mm

    volumes_mm3 = (fixed.mask.volume_mm3, moving.mask.volume_mm3)
    is_partial = 2 * min(volumes_mm3) < max(volumes_mm3)
    max_score_ratio = search.max_partial_score_ratio if is_partial else search.max_score_ratio
    is_fixed_sampled = fixed.mask.volume_mm3 < search.fixed_sampling_volume_ratio * moving.mask.volume_mm3

    candidates = list(_refine_transforms(fixed, moving, initial_transforms, parameters))
    for seed in range(search.max_round_count):
        if is_fixed_sampled:
            transforms = _evolve_transforms(fixed, moving, search.evolution, seed)
        else:
            transforms = [inverse.invert() for inverse in _evolve_transforms(moving, fixed, search.evolution, seed)]
        transforms = select_distinct_transforms(transforms, are_distinct, search.refined_count)
        candidates.extend(_refine_transforms(fixed, moving, transforms, parameters))
        if not candidates:
            raise NoOverlapError

        best = max(candidates, key=lambda candidate: candidate.score)
        other_scores = [
            candidate.score
            for candidate in candidates
            if compute_distance_mm(candidate.transform, best.transform) > search.min_second_best_distance_mm
        ]
        score_ratio = max(other_scores, default=0.0) / max(best.score, 1e-9)
        if score_ratio < max_score_ratio:
            break
        is_fixed_sampled = not is_fixed_sampled
    return GlobalSearchResult(best.transform, score_ratio)
