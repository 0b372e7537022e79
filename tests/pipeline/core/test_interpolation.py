"""Tests of trilinear interpolation."""

import numpy as np
from scipy import ndimage

from pipeline.core.interpolation import sample_volume
from pipeline.core.volume import Volume
from tests.pipeline.core.factories import create_random_grid, parametrize_seed


@parametrize_seed
def test_sample_volume_matches_scipy(seed):
    rng = np.random.default_rng(seed)
    grid = create_random_grid(rng)
    volume = Volume(rng.random(grid.shape, np.float32), grid)
    indices = rng.uniform(0, 7, (200, 3))
    expected = ndimage.map_coordinates(volume.voxels, indices.T, order=1)
    assert np.allclose(sample_volume(volume, grid.index_to_physical(indices)), expected, atol=1e-4)


@parametrize_seed
def test_sample_volume_returns_the_fill_value_outside_the_volume(seed):
    rng = np.random.default_rng(seed)
    grid = create_random_grid(rng)
    volume = Volume(rng.random(grid.shape, np.float32), grid)
    points_mm = grid.index_to_physical([[-0.6, 1, 1], [1, 1, 99]])
    assert sample_volume(volume, points_mm, fill_value=-7).tolist() == [-7, -7]
