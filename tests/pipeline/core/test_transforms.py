"""Tests of rigid and displacement field transforms."""

import numpy as np

from pipeline.core.transforms import RigidTransform, compute_jacobian_determinant
from pipeline.core.vectors import compute_norms
from tests.pipeline.core.factories import create_random_field_transform, parametrize_seed


@parametrize_seed
def test_inverse_field_maps_points_back(seed):
    rng = np.random.default_rng(seed)
    transform = create_random_field_transform(rng)
    points_mm = rng.uniform(-30, 30, (200, 3))
    errors_mm = compute_norms(transform.invert().transform_points(transform.transform_points(points_mm)) - points_mm)
    assert errors_mm.mean() < 0.02
    assert errors_mm.max() < 0.1


@parametrize_seed
def test_compose_with_applies_the_rigid_transform_first(seed):
    rng = np.random.default_rng(seed)
    transform = create_random_field_transform(rng)
    points_mm = rng.uniform(-30, 30, (200, 3))
    first = create_random_field_transform(rng).rigid
    expected_mm = transform.transform_points(first.transform_points(points_mm))
    assert np.allclose(transform.compose_with(first).transform_points(points_mm), expected_mm, atol=1e-3)


@parametrize_seed
def test_from_landmarks_recovers_a_rigid_transform(seed):
    rng = np.random.default_rng(seed)
    expected = create_random_field_transform(rng).rigid
    points_mm = rng.uniform(-30, 30, (200, 3))
    fitted = RigidTransform.from_landmarks(points_mm, expected.transform_points(points_mm))
    assert np.allclose(fitted.matrix, expected.matrix)


def test_limit_gradient_removes_folding():
    rng = np.random.default_rng(0)
    folded = create_random_field_transform(rng, amplitude_mm=40)
    points_mm = rng.uniform(-80, 80, (5000, 3))
    assert compute_jacobian_determinant(folded, points_mm).min() < 0
    assert compute_jacobian_determinant(folded.limit_gradient(), points_mm).min() > 0.02


def test_jacobian_determinant_of_a_rigid_transform_is_one():
    rng = np.random.default_rng(0)
    rigid = create_random_field_transform(rng).rigid
    assert np.allclose(compute_jacobian_determinant(rigid, rng.uniform(-80, 80, (5000, 3))), 1)
