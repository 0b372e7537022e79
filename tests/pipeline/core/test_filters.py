"""Tests of downsampling and slice subdivision."""

import numpy as np
import pytest

from pipeline.core.filters import downsample_and_smooth, subdivide_slices
from pipeline.core.grid import Grid
from tests.pipeline.core.factories import create_ramp_volume, create_random_grid, parametrize_seed


@parametrize_seed
def test_downsampling_gives_uniform_slices_without_shifting_the_image(seed):
    volume = create_ramp_volume(create_random_grid(np.random.default_rng(seed)))
    downsampled = downsample_and_smooth(volume, spacing_mm=3.0)
    assert downsampled.grid.slice_offsets is None
    assert np.allclose(downsampled.voxels, create_ramp_volume(downsampled.grid).voxels, atol=0.01)


@pytest.mark.parametrize("slice_spacing_mm", range(2, 14))
def test_subdividing_slices_reaches_the_spacing_without_shifting_the_image(slice_spacing_mm):
    volume = create_ramp_volume(Grid.from_center((16, 4, 4), (slice_spacing_mm, 1, 1), (0, 0, 0)))
    subdivided = subdivide_slices(volume, max_spacing_mm=1.7)
    expected = create_ramp_volume(subdivided.grid)
    center_index = len(subdivided.voxels) // 2
    assert subdivided.grid.spacing_mm[0] <= 1.7
    assert np.allclose(subdivided.voxels[center_index], expected.voxels[center_index], atol=0.1 * slice_spacing_mm)
