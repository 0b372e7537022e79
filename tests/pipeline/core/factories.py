"""Random grids and transforms for the tests of `pipeline.core`."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from pipeline.core.grid import Grid
from pipeline.core.painting import generate_smooth_noise
from pipeline.core.transforms import DisplacementFieldTransform, RigidTransform
from pipeline.core.volume import Volume

RAMP_GRADIENT = (1, 2, 3)

parametrize_seed = pytest.mark.parametrize("seed", range(12))


def create_random_grid(rng):
    """Create an oblique grid with gantry tilt. Half of the grids have non-uniform slice spacing."""
    shape = rng.integers(8, 20, 3)
    spacing_vectors = Rotation.random(rng=rng).as_matrix() * rng.uniform(0.5, 4, (3, 1))
    spacing_vectors[0] += rng.uniform(-0.3, 0.3) * spacing_vectors[1]
    positions = np.cumsum(np.r_[0, rng.choice([1.0, 2.0], shape[0] - 1)])
    slice_offsets = positions / positions[-1] * (shape[0] - 1) if rng.integers(2) else None
    return Grid(tuple(shape.tolist()), rng.uniform(-200, 200, 3), spacing_vectors, slice_offsets)


def create_random_field_transform(rng, amplitude_mm=1.5):
    """Create a transform with an arbitrary rigid component and a smooth displacement field."""
    field_grid = Grid.from_center((30, 30, 30), 6, (0, 0, 0))
    rigid = RigidTransform.from_point_pair(np.zeros(3), rng.normal(0, 30, 3), Rotation.random(rng=rng))
    noise = np.stack([generate_smooth_noise(rng, field_grid, sigma_mm=20) for _ in range(3)])
    return DisplacementFieldTransform(rigid, field_grid, amplitude_mm * noise)


def create_ramp_volume(grid):
    """Create a volume that is linear in the patient coordinates, so that trilinear interpolation is exact."""
    return Volume((grid.get_points() @ RAMP_GRADIENT).astype(np.float32), grid)
