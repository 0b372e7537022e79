"""The tuning parameters of a registration. Each anatomy supplies its own values."""

import math
from dataclasses import dataclass
from enum import StrEnum


class PyramidLevel(StrEnum):
    """A resolution level of an image pyramid."""

    FINE = "fine"
    MEDIUM = "medium"
    COARSE = "coarse"


@dataclass(frozen=True, kw_only=True)
class LevelParameters:
    """How one pyramid level is filtered."""

    spacing_mm: float = 0.0
    """Whole voxels are merged to about this spacing. 0 keeps the input's spacing."""
    sigma_mm: float
    """Gaussian smoothing, which suppresses noise and widens the capture range."""
    max_slice_spacing_mm: float
    """Thicker slices are subdivided, since linear interpolation between them biases the metric."""


@dataclass(frozen=True, kw_only=True)
class PyramidParameters:
    """The levels of an image pyramid. `coarse` is computed from `medium`, the others from the input."""

    fine: LevelParameters
    medium: LevelParameters
    coarse: LevelParameters


@dataclass(frozen=True, kw_only=True)
class RegionParameters:
    """A lattice of cubes about the mask's center, each with its own joint histogram."""

    size_mm: float
    """Small enough for the bias field to be nearly constant, large enough to fill a histogram."""
    count_per_axis: int
    """Points beyond the lattice belong to its outermost cubes."""


@dataclass(frozen=True, kw_only=True)
class MutualInformationParameters:
    """Where mutual information is sampled, and how it is binned and weighted."""

    level: PyramidLevel
    sample_count: int
    """Run time is proportional to this count, and sampling noise falls with its square root."""
    fixed_bin_count: int
    moving_bin_count: int
    """More bins separate more tissues, and need more samples."""
    observation_volume_mm3: float
    """The volume that counts as one independent observation, since the errors of adjacent samples correlate."""
    max_radius_mm: float = math.inf
    """Samples lie within this distance of the mask's center, to exclude what does not move rigidly with it."""
    priority_density: int = 1
    """The factor by which the mask's priority voxels are sampled more densely, and weighted more."""
    regions: RegionParameters | None = None
    """None uses one joint histogram for the whole image."""
    entropy_weight: float = 1.0
    """The weight of the moving image's entropy; 1 is plain mutual information.

    At 1 a displacement field is rewarded for expanding heterogeneous tissue, and at 0 for compressing it.
    """


@dataclass(frozen=True, kw_only=True)
class PassParameters:
    """One run of a local optimizer, on a constant set of sample points."""

    metric: MutualInformationParameters
    max_evaluations: int


@dataclass(frozen=True, kw_only=True)
class EvolutionParameters:
    """Differential evolution over rigid poses, with one population for each of the 24 axis-aligned rotations."""

    sample_count: int
    bin_count: int
    """Few samples in few bins, since the metric is evaluated for every pose of every generation."""
    margin_sigma_mm: float
    """The mask is dilated by this Gaussian: background samples widen the capture range."""
    population_size: int
    generation_count: int
    learning_period: int
    """The number of generations over which the strategy probabilities and crossover rates adapt."""
    crossover_rate: float
    """The initial mean. It should be high, since rotation and translation are coupled."""
    extra_identity_population_count: int
    """Further populations at the identity rotation, which is by far the most probable."""
    quaternion_sigma: float
    translation_sigma_mm: float
    """The standard deviations of each initial population, about its rotation and the mask's center."""
    max_rotation_degrees: float
    """A population stays this close to its initial rotation. Any rotation is within 63 degrees of one of the 24."""


@dataclass(frozen=True, kw_only=True)
class GlobalSearchParameters:
    """The search for the rigid transform without an initial guess."""

    evolution: EvolutionParameters
    refined_count: int
    """The number of distinct transforms from each round that are refined and scored."""
    refinement: PassParameters
    score_sample_count: int
    score_bin_count: int
    score_level: PyramidLevel
    """Refined transforms are ranked by mutual information with these settings."""
    probe_radius_mm: float
    """The distance between two transforms is measured at this radius about the mask's center."""
    min_candidate_distance_mm: float
    """Closer transforms converge on the same optimum, so only the better one is refined."""
    min_second_best_distance_mm: float
    """Only a transform this far from the best one counts as a second optimum."""
    max_score_ratio: float
    """The search is repeated, with the images' roles swapped, while the second optimum reaches this ratio."""
    max_partial_score_ratio: float
    """The same if one mask has under half the other's volume: it matches at many positions, so it needs a margin."""
    max_round_count: int
    fixed_sampling_volume_ratio: float
    """The first round samples the fixed image if its mask is smaller than this fraction of the moving one.

    Nearly all samples of the smaller image overlap the other at the correct transform.
    """


@dataclass(frozen=True, kw_only=True)
class RigidParameters:
    """The local optimization that follows the global search."""

    initial_pass: PassParameters
    final_pass: PassParameters
    """Only this pass uses contours, once the images alone have shown which of them are plausible."""
    rotation_scale_mm: float
    """A rotation is parametrized by its arc length at this radius, to be commensurate with a translation."""


@dataclass(frozen=True, kw_only=True)
class PriorKernel:
    """One Gaussian kernel of the displacement field's prior covariance."""

    width_mm: float
    amplitude_mm: float


@dataclass(frozen=True, kw_only=True)
class FieldPriorParameters:
    """The Gaussian prior of the displacement field, and its discretization."""

    kernels: tuple[PriorKernel, ...]
    """From the narrowest, which sets the number of basis functions, to the widest."""
    grid_spacing_mm: float
    """Well below the narrowest kernel's width, so that trilinear interpolation adds little error."""
    min_variance_mm2: float
    """Basis functions with a smaller prior variance are dropped."""


@dataclass(frozen=True, kw_only=True)
class PostprocessingParameters:
    """How a displacement field is separated from its rigid part and from noise."""

    sample_count: int
    max_radius_mm: float
    """The closest rigid transform is fitted within this distance of the mask's center."""
    peak_percentile: float
    """The percentile of displacement that counts as the field's peak, so that single outliers do not."""
    noise_peak_range_mm: tuple[float, float]
    """A field whose peak is below this range is the method's noise and is removed; within it, scaled linearly."""


@dataclass(frozen=True, kw_only=True)
class DeformableParameters:
    """The optimization of the displacement field."""

    prior: FieldPriorParameters
    observation_precision: float
    """The approximate Fisher information of one observation, in 1/mm2. It only scales the optimizer's steps."""
    initial_pass: PassParameters
    final_pass: PassParameters
    """Only this pass uses contours, once the images alone have shown which of them are plausible."""
    postprocessing: PostprocessingParameters


@dataclass(frozen=True, kw_only=True)
class ContourParameters:
    """How pairs of contours contribute to the metric."""

    max_sample_count: int
    min_sample_count: int
    """A contour with fewer samples in the moving field of view is not used."""
    max_mean_distance_mm: float
    """A pair that image registration alone leaves farther apart is assumed to be wrong, and is not used."""
    observation_count: float
    """The independent observations that a whole contour counts for: few, so that the images dominate."""
    sigma_mm: float
    """The delineation error of one observation."""


@dataclass(frozen=True, kw_only=True)
class RegistrationParameters:
    """All parameters of the registration of one anatomy."""

    pyramid: PyramidParameters
    global_search: GlobalSearchParameters
    rigid: RigidParameters
    deformable: DeformableParameters
    contours: ContourParameters
