"""Differential evolution on an analytic cost function."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from pipeline.registration.differential_evolution import run_differential_evolution

OPTIMAL_ROTATION = Rotation.random(rng=1)
OPTIMAL_POSITION_MM = 7


def compute_multimodal_costs(poses):
    rotation_errors = (Rotation.from_quat(poses[:, :4]) * OPTIMAL_ROTATION.inv()).magnitude()
    offsets_mm = poses[:, 4:] - OPTIMAL_POSITION_MM
    return rotation_errors + (offsets_mm**2 / 100 - np.cos(offsets_mm)).sum(1)


def test_global_minimum_is_found_among_many_local_minima():
    rng = np.random.default_rng(0)
    initial_poses = np.concatenate([Rotation.random(120, rng=rng).as_quat(), rng.uniform(-30, 30, (120, 3))], axis=1)

    poses, costs = run_differential_evolution(compute_multimodal_costs, initial_poses.reshape(3, 40, 7), 400)

    assert np.allclose(poses[0, 4:], OPTIMAL_POSITION_MM, atol=0.05)
    assert costs[0] == pytest.approx(-3, abs=0.02)


def test_population_with_too_few_donors_is_rejected():
    with pytest.raises(ValueError, match="population size is 5, and must be at least 6"):
        run_differential_evolution(compute_multimodal_costs, np.ones((1, 5, 7)), 1)
