"""Tests of `Volume`."""

import numpy as np
import pytest

from pipeline.core.grid import Grid
from pipeline.core.volume import Volume
from tests.pipeline.core.factories import create_ramp_volume


def test_voxel_shape_must_match_grid_shape():
    with pytest.raises(ValueError, match=r"\(2, 3, 4\) does not match grid.shape \(4, 3, 2\)"):
        Volume(np.zeros((2, 3, 4)), Grid.from_center((4, 3, 2), 1, (0, 0, 0)))


def test_flip_axes_reverses_the_storage_order_and_preserves_voxel_positions():
    volume = create_ramp_volume(Grid.from_center((3, 4, 5), (3, 2, 1), (7, 8, 9)))
    flipped = volume.flip_axes([0])
    assert np.array_equal(flipped.voxels, volume.voxels[:, :, ::-1])
    assert np.allclose(flipped.voxels, create_ramp_volume(flipped.grid).voxels)
