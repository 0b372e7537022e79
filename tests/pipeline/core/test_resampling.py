"""Tests of resampling through a transform."""

import numpy as np

from pipeline.core.grid import Grid
from pipeline.core.resampling import resample_volume
from tests.pipeline.core.factories import (
    RAMP_GRADIENT,
    create_ramp_volume,
    create_random_field_transform,
    parametrize_seed,
)


@parametrize_seed
def test_resampling_reads_the_moving_volume_at_the_transformed_points(seed):
    transform = create_random_field_transform(np.random.default_rng(seed))
    moving = create_ramp_volume(Grid.from_center((60, 60, 60), 6, (0, 0, 0)))
    fixed_grid = Grid.from_center((5, 30, 31), 0.6, (0, 0, 0))
    expected = transform.transform_points(fixed_grid.get_points()) @ RAMP_GRADIENT
    assert np.allclose(resample_volume(moving, fixed_grid, transform).voxels, expected, atol=0.1)
