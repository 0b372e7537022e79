"""The cost of a pose: chamfer distances of the veins and the liver boundary, and the probe's distance to the skin."""

from typing import NamedTuple

import numpy as np

from pipeline.core.interpolation import sample_volume
from pipeline.core.kernels import inline_kernel, parallel_kernel, prange
from pipeline.liver.ct import LiverCT
from pipeline.liver.distance_maps import DISTANCE_LEVELS_PER_MM, MAX_DISTANCE_LEVEL
from pipeline.liver.settings import CostFunction, SearchSettings
from pipeline.liver.ultrasound import LABEL_THRESHOLD, Segmentation, UltrasoundVolume
from pipeline.registration.poses import compose_with_voxel_lookup, convert_poses_to_matrices, get_flat_voxel_indices

# The distance that is assumed for a point outside a distance map.
OUT_OF_BOUNDS_DISTANCE_MM = 100.0
_CENTROID_SAMPLE_COUNT = 2000
_DISTANCE_LEVEL_COUNT = MAX_DISTANCE_LEVEL + 1


@inline_kernel
def _compute_trimmed_mean(histogram: np.ndarray, cost_table: np.ndarray, included_count: int) -> float:
    """Average the costs of the `included_count` smallest distances. They are bytes, so a histogram replaces sorting."""
    total = 0.0
    remaining_count = included_count
    for level in range(_DISTANCE_LEVEL_COUNT):
        count = min(histogram[level], remaining_count)
        total += count * cost_table[level]
        remaining_count -= count
        if remaining_count == 0:
            break
    return total / included_count


@parallel_kernel
def _compute_chamfer_costs(
    distances: np.ndarray, matrices: np.ndarray, points: np.ndarray, cost_table: np.ndarray, included_count: int
) -> np.ndarray:
    costs = np.empty(len(matrices))
    flat_distances = distances.ravel()
    for pose_index in prange(len(matrices)):
        histogram = np.zeros(_DISTANCE_LEVEL_COUNT, np.int32)
        for voxel_index in get_flat_voxel_indices(matrices[pose_index], points, distances.shape):
            level = flat_distances[np.uint32(voxel_index)] if voxel_index >= 0 else MAX_DISTANCE_LEVEL
            histogram[level] += 1
        costs[pose_index] = _compute_trimmed_mean(histogram, cost_table, included_count)
    return costs


class _ChamferTerm(NamedTuple):
    """One feature of the ultrasound, and the distances to the same feature of the CT."""

    distances: np.ndarray  # quantized, on the CT's liver grid
    centered_points_mm: np.ndarray  # (3, n)
    cost_table: np.ndarray  # the weighted cost of each distance level
    included_count: int

    def compute_costs(self, voxel_matrices: np.ndarray) -> np.ndarray:
        return _compute_chamfer_costs(
            self.distances, voxel_matrices, self.centered_points_mm, self.cost_table, self.included_count
        )


def _create_cost_table(cost_function: CostFunction, clip_mm: float) -> np.ndarray:
    distances_mm = np.arange(_DISTANCE_LEVEL_COUNT) / DISTANCE_LEVELS_PER_MM
    match cost_function:
        case CostFunction.LTS_CD:
            return distances_mm**2
        case CostFunction.TACD:
            return distances_mm
        case CostFunction.CACD:
            return np.minimum(distances_mm, clip_mm)


class PoseCost:
    """The cost function of the global search. `center_mm` is the centroid of the liver in the ultrasound."""

    def __init__(
        self, ct: LiverCT, ultrasound: UltrasoundVolume, segmentation: Segmentation, settings: SearchSettings
    ) -> None:
        self._ct = ct
        self._ultrasound = ultrasound
        self._settings = settings
        self.center_mm = ultrasound.sample_points(segmentation.liver > LABEL_THRESHOLD, _CENTROID_SAMPLE_COUNT).mean(0)
        self._homogeneous_probe_mm = np.append(ultrasound.probe_mm - self.center_mm, 1)
        self._terms: list[_ChamferTerm] = []
        self._add_term(
            segmentation.boundary,
            ct.boundary_distances,
            weight=settings.boundary_weight,
            included_fraction=settings.boundary_fraction,
            clip_mm=settings.boundary_clip_mm,
        )
        self._add_term(
            segmentation.veins,
            ct.vein_distances,
            weight=settings.vein_weight,
            included_fraction=settings.vein_fraction,
            clip_mm=settings.vein_clip_mm,
        )

    def _add_term(
        self,
        probabilities: np.ndarray,
        distances: np.ndarray,
        *,
        weight: float,
        included_fraction: float,
        clip_mm: float,
    ) -> None:
        """Add the term of one label, unless the ultrasound does not contain that label."""
        points_mm = self._ultrasound.sample_points(probabilities > LABEL_THRESHOLD, self._settings.sample_count)
        if len(points_mm) == 0:
            return
        if self._settings.cost is CostFunction.CACD:
            included_count = len(points_mm)
        else:
            included_count = max(int(included_fraction * len(points_mm)), 1)
        centered_points_mm = np.ascontiguousarray((points_mm - self.center_mm).T, np.float32)
        cost_table = weight * _create_cost_table(self._settings.cost, clip_mm)
        self._terms.append(_ChamferTerm(distances, centered_points_mm, cost_table, included_count))

    def __call__(self, poses: np.ndarray) -> np.ndarray:
        """Compute the cost of each of the (n, 7) `poses`: a quaternion, then the position of `center_mm` in the CT."""
        matrices = convert_poses_to_matrices(poses)
        probe_positions_mm = matrices @ self._homogeneous_probe_mm
        skin_distances_mm = sample_volume(self._ct.skin_distance, probe_positions_mm, OUT_OF_BOUNDS_DISTANCE_MM)
        probe_costs = (skin_distances_mm - self._settings.probe_slack_mm).clip(0)
        voxel_matrices = compose_with_voxel_lookup(matrices, self._ct.grid)
        return probe_costs + sum(term.compute_costs(voxel_matrices) for term in self._terms)
