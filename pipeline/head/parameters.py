"""The registration parameters of the head. `pipeline.registration.parameters` explains each field."""

import math
from dataclasses import replace

from pipeline.registration.parameters import (
    ContourParameters,
    DeformableParameters,
    EvolutionParameters,
    FieldPriorParameters,
    GlobalSearchParameters,
    LevelParameters,
    MutualInformationParameters,
    PassParameters,
    PostprocessingParameters,
    PriorKernel,
    PyramidLevel,
    PyramidParameters,
    RegionParameters,
    RegistrationParameters,
    RigidParameters,
)

# Whole voxels are merged to about this spacing before any other step.
WORKING_SPACING_MM = 1.05
# The neck bends, so rigid transforms are estimated and evaluated within this distance of the brain's center.
SKULL_RADIUS_MM = 110.0
# Paired contours whose mean distance is larger disagree with the registration.
MAX_CONTOUR_DISTANCE_MM = 2.0

# A typical distance of brain tissue from the brain's center.
_BRAIN_RADIUS_MM = 60.0

_GLOBAL_METRIC = MutualInformationParameters(
    level=PyramidLevel.MEDIUM,
    sample_count=12_000,
    fixed_bin_count=20,
    moving_bin_count=20,
    observation_volume_mm3=2500.0,
    max_radius_mm=SKULL_RADIUS_MM,
)
_REGIONAL_METRIC = replace(
    _GLOBAL_METRIC,
    level=PyramidLevel.FINE,
    sample_count=30_000,
    fixed_bin_count=36,
    moving_bin_count=26,
    # The skull's edges are strong, but lie slightly differently in CT and MR. The brain's are weak, but unbiased.
    priority_density=5,
    regions=RegionParameters(size_mm=34.0, count_per_axis=16),
)
# A displacement field can follow the neck, so it is sampled in the whole mask.
DEFORMABLE_METRIC = replace(_REGIONAL_METRIC, sample_count=300_000, max_radius_mm=math.inf, entropy_weight=0.75)

HEAD_PARAMETERS = RegistrationParameters(
    pyramid=PyramidParameters(
        fine=LevelParameters(sigma_mm=0.6, max_slice_spacing_mm=1.7),
        medium=LevelParameters(spacing_mm=2.0, sigma_mm=1.0, max_slice_spacing_mm=2.6),
        coarse=LevelParameters(spacing_mm=4.0, sigma_mm=2.0, max_slice_spacing_mm=4.5),
    ),
    global_search=GlobalSearchParameters(
        evolution=EvolutionParameters(
            sample_count=1500,
            bin_count=8,
            margin_sigma_mm=5.0,
            population_size=20,
            generation_count=40,
            learning_period=10,
            crossover_rate=0.9,
            extra_identity_population_count=4,
            quaternion_sigma=0.15,
            translation_sigma_mm=14.0,
            max_rotation_degrees=65.0,
        ),
        refined_count=6,
        refinement=PassParameters(
            metric=replace(
                _GLOBAL_METRIC, level=PyramidLevel.COARSE, sample_count=3000, fixed_bin_count=12, moving_bin_count=12
            ),
            max_evaluations=14,
        ),
        score_sample_count=6000,
        score_bin_count=16,
        score_level=PyramidLevel.MEDIUM,
        probe_radius_mm=_BRAIN_RADIUS_MM,
        min_candidate_distance_mm=10.0,
        min_second_best_distance_mm=20.0,
        max_score_ratio=0.7,
        # For a slab of under half the head, a wrong optimum can reach a ratio of 0.7 to the next.
        max_partial_score_ratio=0.5,
        max_round_count=4,
        fixed_sampling_volume_ratio=0.7,
    ),
    rigid=RigidParameters(
        initial_pass=PassParameters(metric=_GLOBAL_METRIC, max_evaluations=15),
        final_pass=PassParameters(metric=_REGIONAL_METRIC, max_evaluations=12),
        rotation_scale_mm=_BRAIN_RADIUS_MM,
    ),
    deformable=DeformableParameters(
        prior=FieldPriorParameters(
            kernels=(
                # Local anatomical change.
                PriorKernel(width_mm=20.0, amplitude_mm=0.85),
                PriorKernel(width_mm=29.0, amplitude_mm=1.5),
                # Close to a polynomial of low order, as the geometric distortion of an MR scanner is.
                PriorKernel(width_mm=100.0, amplitude_mm=4.5),
            ),
            grid_spacing_mm=6.0,
            min_variance_mm2=3e-5,
        ),
        observation_precision=0.02,
        initial_pass=PassParameters(
            metric=replace(DEFORMABLE_METRIC, level=PyramidLevel.MEDIUM, sample_count=30_000), max_evaluations=30
        ),
        final_pass=PassParameters(metric=DEFORMABLE_METRIC, max_evaluations=20),
        postprocessing=PostprocessingParameters(
            sample_count=8000, max_radius_mm=SKULL_RADIUS_MM - 5, peak_percentile=99.5, noise_peak_range_mm=(0.5, 0.9)
        ),
    ),
    contours=ContourParameters(
        max_sample_count=400,
        min_sample_count=20,
        max_mean_distance_mm=MAX_CONTOUR_DISTANCE_MM,
        observation_count=2.0,
        sigma_mm=1.0,
    ),
)

# The backward registration only yields the inverse consistency error, so it uses fewer samples.
INVERSE_CONSISTENCY_PARAMETERS = replace(
    HEAD_PARAMETERS,
    deformable=replace(
        HEAD_PARAMETERS.deformable,
        final_pass=replace(
            HEAD_PARAMETERS.deformable.final_pass, metric=replace(DEFORMABLE_METRIC, sample_count=120_000)
        ),
    ),
)
