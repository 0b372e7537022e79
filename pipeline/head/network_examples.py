"""Training examples for the registration network, from one pair of heads."""

from collections.abc import Iterator
from itertools import product

import numpy as np
from scipy.spatial.transform import Rotation

from pipeline.core.grid import AXIAL_DIRECTION, Grid
from pipeline.core.painting import generate_smooth_noise
from pipeline.core.resampling import resample_volume
from pipeline.core.transforms import DisplacementFieldTransform, RigidTransform, Transform
from pipeline.core.vectors import compute_norms
from pipeline.head.network_inputs import compute_loss_images, compute_network_input, create_network_grid
from pipeline.head.pyramid import HeadPyramid
from pipeline.learning.examples import Example
from pipeline.learning.settings import PreprocessingConfig

# The in-plane rotations for each augmentation factor. Above a factor of 1, each is combined with four mirrorings.
_ROTATIONS_DEGREES = {1: (0,), 4: (0,), 12: (0, -20, 20), 20: (0, -20, -10, 10, 20)}

# A synthetic field is the sum of smooth noise at three scales.
_FIELD_SHAPE = (36, 36, 36)
_FIELD_SPACING_MM = 8.0
_NOISE_SIGMA_RANGES_MM = ((35, 60), (18, 28), (11, 16))
_MAX_NOISE_AMPLITUDES = (1, 0.7, 0.35)
# Negative values are clipped, so about one field in ten is zero.
_MEAN_DISPLACEMENT_RANGE_MM = (-0.3, 2.8)
_RESIDUAL_TRANSLATION_STDDEV_MM = 0.2
_HEAD_POINT_STRIDE = 20


def create_augmented_directions(factor: int) -> list[np.ndarray]:
    """Create 1, 4, 12 or 20 grid directions, by mirroring the rows and columns and rotating within the slice."""
    mirror_signs = list(product((1, -1), repeat=2))[:factor]
    rotations = Rotation.from_rotvec(np.outer(_ROTATIONS_DEGREES[factor], (0, 0, 1)), degrees=True).as_matrix()
    return [
        (AXIAL_DIRECTION * (x_sign, y_sign, 1)) @ rotation.T
        for rotation in rotations
        for x_sign, y_sign in mirror_signs
    ]


def generate_unsupervised_examples(
    fixed: HeadPyramid,
    moving: HeadPyramid,
    rigid: RigidTransform,
    preprocessing: PreprocessingConfig,
    augmentation_factor: int,
) -> Iterator[Example]:
    """Generate one example for each augmented direction. Its target holds the images that the loss compares."""
    for direction in create_augmented_directions(augmentation_factor):
        grid = create_network_grid(fixed, preprocessing, direction)
        yield Example(
            inputs=compute_network_input(fixed, moving, rigid, grid, preprocessing),
            target=compute_loss_images(fixed, moving, rigid, grid, preprocessing),
        )


def _generate_noise_field(field_grid: Grid, rng: np.random.Generator) -> DisplacementFieldTransform:
    sigmas_mm = [rng.uniform(low_mm, high_mm) for low_mm, high_mm in _NOISE_SIGMA_RANGES_MM]
    amplitudes = rng.random(len(sigmas_mm)) * _MAX_NOISE_AMPLITUDES
    displacements = sum(
        amplitude * np.stack([generate_smooth_noise(rng, field_grid, sigma_mm) for _ in range(3)])
        for amplitude, sigma_mm in zip(amplitudes, sigmas_mm)
    )
    return DisplacementFieldTransform(RigidTransform(), field_grid, np.asarray(displacements, np.float32))


def _generate_synthetic_field(fixed: HeadPyramid, rng: np.random.Generator) -> DisplacementFieldTransform:
    """Generate a smooth field of random magnitude, with only the small rigid part that rigid registration leaves."""
    center_mm = fixed.head.center_mm
    field_grid = Grid.from_center(_FIELD_SHAPE, _FIELD_SPACING_MM, center_mm)
    grid_points_mm = field_grid.get_points()
    head_points_mm = fixed.head.body_points_mm[::_HEAD_POINT_STRIDE]

    noise = _generate_noise_field(field_grid, rng)
    displaced_head_mm = noise.transform_points(head_points_mm)
    rigid_correction = RigidTransform.from_landmarks(head_points_mm, displaced_head_mm).invert()
    noise_magnitude_mm = compute_norms(rigid_correction.transform_points(displaced_head_mm) - head_points_mm).mean()
    mapped_mm = rigid_correction.transform_points(noise.transform_points(grid_points_mm))
    field = DisplacementFieldTransform.from_mapped_points(RigidTransform(), field_grid, mapped_mm)

    magnitude_mm = max(rng.uniform(*_MEAN_DISPLACEMENT_RANGE_MM), 0.0)
    field = field.scale_field(magnitude_mm / noise_magnitude_mm).limit_gradient()

    translation_mm = rng.normal(0, _RESIDUAL_TRANSLATION_STDDEV_MM, 3)
    residual = RigidTransform.from_point_pair(center_mm, center_mm + translation_mm, Rotation.identity())
    mapped_mm = residual.transform_points(field.transform_points(grid_points_mm))
    return DisplacementFieldTransform.from_mapped_points(RigidTransform(), field_grid, mapped_mm)


def generate_supervised_examples(
    fixed: HeadPyramid,
    moving: HeadPyramid,
    ground_truth: Transform,
    preprocessing: PreprocessingConfig,
    example_count: int,
    seed: int,
) -> Iterator[Example]:
    """Generate examples whose input is misaligned by a synthetic field, and whose target restores `ground_truth`.

    `ground_truth` maps fixed to moving points. A target's channels are the field's components and the voxel weights.
    """
    rng = np.random.default_rng(seed)
    directions = create_augmented_directions(max(_ROTATIONS_DEGREES))
    for _ in range(example_count):
        target_field = _generate_synthetic_field(fixed, rng)
        field_grid = target_field.field_grid
        misaligned_mm = ground_truth.transform_points(target_field.invert().transform_points(field_grid.get_points()))
        initial = DisplacementFieldTransform.from_mapped_points(ground_truth.rigid, field_grid, misaligned_mm)

        grid = create_network_grid(fixed, preprocessing, directions[rng.integers(len(directions))])
        points_mm = grid.get_points()
        is_in_moving_image = moving.fine.grid.contains_points(ground_truth.transform_points(points_mm))
        weights = resample_volume(fixed.head.body, grid).voxels * is_in_moving_image
        displacements_mm = (target_field.transform_points(points_mm) - points_mm) @ grid.direction.T
        yield Example(
            inputs=compute_network_input(fixed, moving, initial, grid, preprocessing),
            target=np.concatenate([displacements_mm, weights[..., None]], -1),
        )
