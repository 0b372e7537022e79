"""Tests of the mapping between voxel indices and patient coordinates."""

import numpy as np

from pipeline.core.grid import Grid, is_box_empty
from tests.pipeline.core.factories import create_random_grid, parametrize_seed


@parametrize_seed
def test_physical_to_index_inverts_index_to_physical_inside_and_outside_the_grid(seed):
    rng = np.random.default_rng(seed)
    grid = create_random_grid(rng)
    indices = rng.uniform(-5, 25, (50, 3))
    assert np.allclose(grid.physical_to_index(grid.index_to_physical(indices)), indices)


@parametrize_seed
def test_crop_preserves_voxel_positions(seed):
    grid = create_random_grid(np.random.default_rng(seed))
    box = (slice(2, 7), slice(1, 5), slice(3, 8))
    assert np.allclose(grid.crop(box).get_points(), grid.get_points()[box])


def test_bounding_box_is_empty_only_for_points_outside_the_grid():
    grid = Grid.from_center((5, 5, 5), 1, (0, 0, 0))
    assert not is_box_empty(grid.get_bounding_box(np.array([[2.0, 0, 0]])))
    assert is_box_empty(grid.get_bounding_box(np.array([[3.0, 0, 0]])))
