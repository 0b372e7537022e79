"""The global search for the pose of an ultrasound in a CT, which needs no initial transform."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from pipeline.core.interpolation import sample_volume
from pipeline.core.transforms import RigidTransform
from pipeline.core.vectors import compute_norms
from pipeline.liver.ct import LiverCT
from pipeline.liver.metrics import LiverMetrics
from pipeline.liver.pose_cost import OUT_OF_BOUNDS_DISTANCE_MM, PoseCost
from pipeline.liver.settings import SearchSettings
from pipeline.liver.similarity import BoundaryOverlapMetric, LC2Metric, VesselCorrelationMetric
from pipeline.liver.ultrasound import LABEL_THRESHOLD, Segmentation, UltrasoundVolume
from pipeline.registration.differential_evolution import run_differential_evolution
from pipeline.registration.errors import NoOverlapError
from pipeline.registration.poses import convert_poses_to_transforms, select_distinct_transforms
from pipeline.registration.rigid import optimize_rigid

# Poses are compared at this many liver voxels. An ultrasound with fewer is not registered.
_LIVER_SAMPLE_COUNT = 500
# Two poses are distinct if they map those voxels farther apart than this, on average.
_DISTINCT_POSE_DISTANCE_MM = 15.0
_LIVER_OVERLAP_MARGIN_MM = 5

_GLOBAL_SEARCH_SEED = 0
# The number of random pairs of a skin point and a liver point from which one initial pose is selected.
_PAIRS_PER_INITIAL_POSE = 30

# Short runs from many initial poses find the second-best optimum, and often the optimum that all long runs miss.
_LOCAL_RESTART_COUNT = 64
_CANDIDATES_PER_LOCAL_RESTART = 40
_LOCAL_POPULATION_SIZE = 16
_LOCAL_GENERATION_COUNT = 70
_LOCAL_LEARNING_PERIOD = 10
_LOCAL_CROSSOVER_RATE = 0.9
_LOCAL_QUATERNION_STDDEV = 0.12
_LOCAL_TRANSLATION_STDDEV_MM = 12
# The fraction of the boundary points that each round of local restarts includes. Where the liver capsule is not
# visible, the network labels the fat of the body wall as boundary.
_ROUND_BOUNDARY_FRACTIONS = (0.7, 0.5, 0.35, 0.6)
# Another round runs while the second-best pose reaches this fraction of the best score.
_AMBIGUOUS_SCORE_RATIO = 0.78

_RANKED_POSE_COUNT = 32
_REFINED_POSE_COUNT = 7
_MAX_REFINEMENT_EVALUATIONS = 16
_MIN_SCORE = 1e-9


class PoseSearchResult(NamedTuple):
    """The best pose, and the score of the best distinct pose divided by its score."""

    pose: RigidTransform
    second_best_score_ratio: float


class _ScoredPose(NamedTuple):
    pose: RigidTransform
    score: float


class PoseSearch:
    """Finds and evaluates poses, which map ultrasound points to CT points.

    Raises `NoOverlapError` if the segmentation contains almost no liver.
    """

    def __init__(
        self, ct: LiverCT, ultrasound: UltrasoundVolume, segmentation: Segmentation, settings: SearchSettings
    ) -> None:
        self._ct = ct
        self._ultrasound = ultrasound
        self._segmentation = segmentation
        self._settings = settings

        liver_mask = segmentation.liver > LABEL_THRESHOLD
        self._liver_points_mm = ultrasound.sample_points(liver_mask, _LIVER_SAMPLE_COUNT)
        if len(self._liver_points_mm) < _LIVER_SAMPLE_COUNT:
            raise NoOverlapError(
                f"the ultrasound shows no liver: {len(self._liver_points_mm)} voxels are segmented as liver, "
                f"and the minimum is {_LIVER_SAMPLE_COUNT}"
            )
        self._liver_volume_ml = float(liver_mask.sum() * ultrasound.grid.voxel_volume_mm3 / 1000)

        self._cost = PoseCost(ct, ultrasound, segmentation, settings)
        self._vessel_metric = VesselCorrelationMetric(ct, ultrasound, segmentation)
        self._boundary_metric = BoundaryOverlapMetric(ct, ultrasound, segmentation)
        self._lc2_metric = LC2Metric(ct, ultrasound, segmentation)
        self._metrics = (self._vessel_metric, self._boundary_metric, self._lc2_metric)

    @cached_property
    def global_search_poses(self) -> list[RigidTransform]:
        """The unrefined result of each population of the configured search, lowest cost first."""
        settings = self._settings
        rng = np.random.default_rng(_GLOBAL_SEARCH_SEED)
        initial_poses = self._sample_initial_poses(settings.restart_count * settings.population_size, rng)
        populations = initial_poses.reshape(settings.restart_count, settings.population_size, -1)
        poses, _ = run_differential_evolution(
            self._cost, populations, settings.generation_count, learning_period=settings.learning_period
        )
        return convert_poses_to_transforms(poses, self._cost.center_mm)

    def find_best_pose(self) -> PoseSearchResult:
        """Refine and rank the poses of the global search and of as many rounds of local restarts as are needed."""
        refined_poses: list[_ScoredPose] = []
        for round_number, boundary_fraction in enumerate(_ROUND_BOUNDARY_FRACTIONS, 1):
            local_poses = self._run_local_restarts(boundary_fraction, seed=round_number)
            local_poses = select_distinct_transforms(local_poses, self._are_distinct, _RANKED_POSE_COUNT)
            candidates = sorted(local_poses, key=self._compute_score, reverse=True)
            if round_number == 1:
                candidates = self.global_search_poses + candidates
            for candidate in select_distinct_transforms(candidates, self._are_distinct, _REFINED_POSE_COUNT):
                pose = optimize_rigid(candidate, self._metrics, _MAX_REFINEMENT_EVALUATIONS)
                refined_poses.append(_ScoredPose(pose, self._compute_score(pose)))
            result = self._select_best_pose(refined_poses)
            if result.second_best_score_ratio < _AMBIGUOUS_SCORE_RATIO:
                break
        return result

    def compute_metrics(self, pose: RigidTransform, second_best_score_ratio: float) -> LiverMetrics:
        """Compute the quality metrics of `pose`."""
        liver_distances_mm = sample_volume(
            self._ct.liver_signed_distance, pose.transform_points(self._liver_points_mm), -OUT_OF_BOUNDS_DISTANCE_MM
        )
        probe_to_skin_mm = sample_volume(
            self._ct.skin_distance, pose.transform_points(self._ultrasound.probe_mm), OUT_OF_BOUNDS_DISTANCE_MM
        )
        return LiverMetrics(
            liver_volume_ml=self._liver_volume_ml,
            vessel_correlation=self._vessel_metric.compute_similarity(pose).value,
            boundary_overlap_fraction=self._boundary_metric.compute_similarity(pose).value,
            lc2=self._lc2_metric.compute_similarity(pose).value,
            liver_overlap_fraction=float((liver_distances_mm > -_LIVER_OVERLAP_MARGIN_MM).mean()),
            second_best_score_ratio=second_best_score_ratio,
            probe_to_skin_mm=float(probe_to_skin_mm),
        )

    def _sample_initial_poses(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Sample (count, 7) poses, at any roll, with the probe on the skin and aimed at the liver.

        The aimed-at point is about as far from the probe as the liver's centroid is in the ultrasound.
        """
        probe_to_center_mm = self._cost.center_mm - self._ultrasound.probe_mm
        center_depth_mm = compute_norms(probe_to_center_mm)
        targets_mm = rng.choice(self._ct.get_liver_points(), _PAIRS_PER_INITIAL_POSE * count)
        probes_mm = rng.choice(self._ct.skin_points_mm, _PAIRS_PER_INITIAL_POSE * count)
        beams_mm = targets_mm - probes_mm
        beam_lengths_mm = compute_norms(beams_mm)
        selection = rng.permutation(np.argsort(np.abs(beam_lengths_mm - center_depth_mm))[:count])

        depth_axes = beams_mm[selection] / beam_lengths_mm[selection, None]
        lateral_axes = np.cross(depth_axes, rng.normal(size=(count, 3)))
        lateral_axes /= compute_norms(lateral_axes)[:, None]
        elevation_axes = np.cross(lateral_axes, depth_axes)
        probe_to_ct = Rotation.from_matrix(np.stack([lateral_axes, depth_axes, elevation_axes], -1))
        ultrasound_to_probe = Rotation.align_vectors([[0, 1, 0]], [probe_to_center_mm])[0]
        centers_mm = probes_mm[selection] + center_depth_mm * depth_axes
        return np.hstack([(probe_to_ct * ultrasound_to_probe).as_quat(), centers_mm])

    def _run_local_restarts(self, boundary_fraction: float, seed: int) -> list[RigidTransform]:
        """Evolve a small population around each of the best initial poses. Return the results, lowest cost first."""
        rng = np.random.default_rng(seed)
        settings = self._settings.model_copy(update={"boundary_fraction": boundary_fraction})
        cost = PoseCost(self._ct, self._ultrasound, self._segmentation, settings)
        candidates = self._sample_initial_poses(_CANDIDATES_PER_LOCAL_RESTART * _LOCAL_RESTART_COUNT, rng)
        initial_poses = candidates[np.argsort(cost(candidates))[:_LOCAL_RESTART_COUNT]]

        stddevs = [_LOCAL_QUATERNION_STDDEV] * 4 + [_LOCAL_TRANSLATION_STDDEV_MM] * 3
        offsets = rng.normal(0, stddevs, (_LOCAL_RESTART_COUNT, _LOCAL_POPULATION_SIZE, len(stddevs)))
        populations = initial_poses[:, None] + offsets
        populations[..., :4] /= np.linalg.norm(populations[..., :4], axis=-1, keepdims=True)
        poses, _ = run_differential_evolution(
            cost,
            populations,
            _LOCAL_GENERATION_COUNT,
            learning_period=_LOCAL_LEARNING_PERIOD,
            crossover_rate=_LOCAL_CROSSOVER_RATE,
            seed=seed,
        )
        return convert_poses_to_transforms(poses, self._cost.center_mm)

    def _are_distinct(self, first: RigidTransform, second: RigidTransform) -> bool:
        offsets_mm = first.transform_points(self._liver_points_mm) - second.transform_points(self._liver_points_mm)
        return bool(compute_norms(offsets_mm).mean() > _DISTINCT_POSE_DISTANCE_MM)

    def _compute_score(self, pose: RigidTransform) -> float:
        return sum(metric.weight * metric.compute_similarity(pose).value for metric in self._metrics)

    def _select_best_pose(self, scored_poses: list[_ScoredPose]) -> PoseSearchResult:
        best = max(scored_poses, key=lambda scored: scored.score)
        distinct_scores = [scored.score for scored in scored_poses if self._are_distinct(scored.pose, best.pose)]
        return PoseSearchResult(best.pose, max(distinct_scores, default=0.0) / max(best.score, _MIN_SCORE))
