"""The image metric: regional mutual information at sample points, with its analytic gradient."""

import numpy as np
from numpy import float32, uint64

from pipeline.core.interpolation import apply_affine, interpolate_with_gradient, sample_volume
from pipeline.core.kernels import inline_kernel, parallel_kernel, prange, serial_kernel
from pipeline.core.transforms import RigidTransform, Transform
from pipeline.core.volume import Volume
from pipeline.registration.parameters import MutualInformationParameters, RegionParameters
from pipeline.registration.pyramid import ImagePyramid
from pipeline.registration.sampling import sample_overlap

# Each row of a region's histogram is regularized with this many samples of the global histogram.
_PRIOR_SAMPLE_COUNT = 10.0
# Added to every bin, to keep the logarithms finite.
_PSEUDOCOUNT = 0.05
_QUANTIZATION_LEVEL_COUNT = 1024
_REGION_JITTER_SEED = 1


@inline_kernel
def _locate_parzen_window(bin_position: float32) -> tuple[uint64, float32]:
    """Return the first of the three bins under a quadratic Parzen window, and the offset from the middle bin."""
    first_bin = int(bin_position + float32(0.5))
    return uint64(first_bin), bin_position - float32(first_bin)


@parallel_kernel
def _sample_moving_image(
    voxels: np.ndarray, physical_to_index: np.ndarray, points_mm: np.ndarray, max_bin: float, samples: np.ndarray
) -> None:
    """Fill the (n, 4) `samples` with each point's bin position and the intensity gradient along each array axis."""
    for n in prange(len(points_mm)):
        k, j, i = apply_affine(physical_to_index, points_mm[n, 0], points_mm[n, 1], points_mm[n, 2])
        intensity, samples[n, 1], samples[n, 2], samples[n, 3] = interpolate_with_gradient(voxels, k, j, i)
        samples[n, 0] = min(max(intensity, float32(0)), float32(1)) * float32(max_bin)


@serial_kernel
def _accumulate_joint_histogram(samples: np.ndarray, rows: np.ndarray, histogram: np.ndarray) -> None:
    for n in range(len(samples)):
        first_bin, offset = _locate_parzen_window(samples[n, 0])
        histogram[rows[n], first_bin] += float32(0.5) * (float32(0.5) - offset) ** 2
        histogram[rows[n], first_bin + uint64(1)] += float32(0.75) - offset * offset
        histogram[rows[n], first_bin + uint64(2)] += float32(0.5) * (float32(0.5) + offset) ** 2


@parallel_kernel
def _compute_point_gradients(
    samples: np.ndarray, rows: np.ndarray, log_ratios: np.ndarray, chain_matrix: np.ndarray, gradients: np.ndarray
) -> None:
    """Fill the (n, 3) `gradients`. `chain_matrix` converts intensity per voxel to bins per mm of displacement."""
    for n in prange(len(samples)):
        first_bin, offset = _locate_parzen_window(samples[n, 0])
        derivative_per_bin = (
            (offset - float32(0.5)) * log_ratios[rows[n], first_bin]
            - float32(2) * offset * log_ratios[rows[n], first_bin + uint64(1)]
            + (offset + float32(0.5)) * log_ratios[rows[n], first_bin + uint64(2)]
        )
        for axis in range(3):
            gradients[n, axis] = derivative_per_bin * (
                samples[n, 1] * chain_matrix[0, axis]
                + samples[n, 2] * chain_matrix[1, axis]
                + samples[n, 3] * chain_matrix[2, axis]
            )


class MutualInformationMetric:
    """A `Metric` of how well a point's fixed bin predicts its moving intensity, within the point's region.

    Each region has its own joint histogram, so a residual bias field, or a structure that only one image shows,
    affects that region alone. A region with few samples falls back on the global histogram. `weight` is the number
    of independent observations that the points represent. An `entropy_weight` of 1 is plain mutual information.
    """

    def __init__(
        self,
        points_mm: np.ndarray,
        moving: Volume,
        *,
        fixed_bins: np.ndarray,
        region_indices: np.ndarray,
        moving_bin_count: int,
        weight: float,
        entropy_weight: float,
    ) -> None:
        self.points_mm = np.ascontiguousarray(points_mm, float32)
        self.weight = weight
        self._entropy_weight = entropy_weight
        self._moving_voxels = moving.voxels
        self._physical_to_index = moving.grid.physical_to_index_matrix
        region_count = int(region_indices.max()) + 1
        fixed_bin_count = int(fixed_bins.max()) + 1
        column_count = moving_bin_count + 2  # the Parzen window extends one bin beyond each end
        self._histogram_shape = (region_count, fixed_bin_count, column_count)
        self._rows = (region_indices * fixed_bin_count + fixed_bins).astype(np.uint32)
        self._max_bin = moving_bin_count - 1.0
        self._samples = np.empty((len(points_mm), 4), float32)

    def get_value_and_derivative(self, displaced_mm: np.ndarray, rigid: RigidTransform) -> tuple[float, np.ndarray]:
        """Return the weighted mutual information in nats, and its (n, 3) gradient with respect to `displaced_mm`."""
        column_count = self._histogram_shape[2]
        physical_to_index = (self._physical_to_index @ rigid.matrix).astype(float32)
        _sample_moving_image(self._moving_voxels, physical_to_index, displaced_mm, self._max_bin, self._samples)
        counts = np.zeros(self._histogram_shape, float32)
        _accumulate_joint_histogram(self._samples, self._rows, counts.reshape(-1, column_count))

        global_counts = counts.sum(0)
        prior_counts = _PRIOR_SAMPLE_COUNT * global_counts / (global_counts.sum(1, keepdims=True) + 1) + _PSEUDOCOUNT
        joint = counts + prior_counts
        marginal = joint.sum(1, keepdims=True)
        log_conditional = np.log(joint / joint.sum(2, keepdims=True))
        log_marginal = np.log(marginal / marginal.sum(2, keepdims=True))
        log_ratios = log_conditional - self._entropy_weight * log_marginal
        log_ratios *= self.weight / len(displaced_mm)

        gradients = np.empty_like(self.points_mm)
        chain_matrix = physical_to_index[:3, :3] * float32(self._max_bin)
        log_ratio_rows = log_ratios.reshape(-1, column_count)
        _compute_point_gradients(self._samples, self._rows, log_ratio_rows, chain_matrix, gradients)
        return float((joint * log_ratios).sum(dtype=float)), gradients


def _assign_fixed_bins(intensities: np.ndarray, bin_count: int) -> np.ndarray:
    """Bin with half histogram equalization, so that the bins are narrowest at the most frequent intensities."""
    levels = (intensities.clip(0, 1) * (_QUANTIZATION_LEVEL_COUNT - 1)).astype(np.intp)
    cumulative_fractions = np.cumsum(np.bincount(levels, minlength=_QUANTIZATION_LEVEL_COUNT)) / len(levels)
    half_equalized = (np.linspace(0, 1, _QUANTIZATION_LEVEL_COUNT) + cumulative_fractions) / 2
    return np.rint(half_equalized * (bin_count - 1)).astype(np.intp)[levels]


def _assign_regions(points_mm: np.ndarray, center_mm: np.ndarray, regions: RegionParameters | None) -> np.ndarray:
    """Return a consecutive region index for each point.

    A point is assigned at random to one of the adjacent cubes, which interpolates between regions at no cost.
    """
    if regions is None:
        return np.zeros(len(points_mm), np.intp)
    count = regions.count_per_axis
    jitter = np.random.default_rng(_REGION_JITTER_SEED).random(points_mm.shape, float32)
    cubes = ((points_mm - center_mm) / regions.size_mm + count // 2 + jitter).astype(np.intp).clip(0, count - 1)
    flat_indices = (cubes[:, 0] * count + cubes[:, 1]) * count + cubes[:, 2]
    is_occupied = np.bincount(flat_indices) > 0
    return (np.cumsum(is_occupied) - 1)[flat_indices]


def create_mutual_information_metric(
    fixed: ImagePyramid, moving: ImagePyramid, transform: Transform, parameters: MutualInformationParameters
) -> MutualInformationMetric:
    """Create the metric on the overlap of the images under `transform`.

    The sample points stay constant during optimization, so the metric does not reward a larger overlap.
    Raises `NoOverlapError`.
    """
    points_mm, volume_mm3 = sample_overlap(
        fixed,
        moving,
        transform,
        parameters.sample_count,
        max_radius_mm=parameters.max_radius_mm,
        priority_density=parameters.priority_density,
    )
    fixed_intensities = sample_volume(fixed.get_level(parameters.level), points_mm)
    return MutualInformationMetric(
        points_mm,
        moving.get_level(parameters.level),
        fixed_bins=_assign_fixed_bins(fixed_intensities, parameters.fixed_bin_count),
        region_indices=_assign_regions(points_mm, fixed.mask.center_mm, parameters.regions),
        moving_bin_count=parameters.moving_bin_count,
        weight=volume_mm3 / parameters.observation_volume_mm3,
        entropy_weight=parameters.entropy_weight,
    )
