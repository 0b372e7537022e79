"""Randomly distorted patches of labeled volumes, on which the segmentation network is trained."""

import numpy as np
from scipy.spatial.transform import Rotation

from pipeline.core.grid import Grid
from pipeline.core.resampling import resample_volume
from pipeline.core.volume import Volume
from pipeline.learning.examples import Example
from pipeline.learning.settings import PreprocessingConfig

# Around the elevation, lateral and depth axes. A rotation around the beams changes an ultrasound's appearance least.
_MAX_ROTATION_DEGREES = np.array([20, 20, 30])
_MAX_SHEAR = 0.1
_GAIN_RANGE = (0.75, 1.3)
_CENTER_CANDIDATE_STRIDE = 4


def _sample_distortion(rng: np.random.Generator) -> np.ndarray:
    """Draw a 3x3 matrix that shears, rotates, and mirrors any axis except depth."""
    shear = np.eye(3) + (1 - np.eye(3)) * rng.uniform(-_MAX_SHEAR, _MAX_SHEAR, (3, 1))
    angles_degrees = rng.uniform(-1, 1, 3) * _MAX_ROTATION_DEGREES
    rotation = Rotation.from_euler("xzy", angles_degrees, degrees=True).as_matrix()
    elevation_sign = rng.choice([-1, 1])
    lateral_sign = rng.choice([-1, 1])
    return np.diag([elevation_sign, 1, lateral_sign]) @ rotation @ shear


def _sample_foreground_index(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    stride = _CENTER_CANDIDATE_STRIDE
    candidates = np.argwhere(image[::stride, ::stride, ::stride] > 0)
    return stride * candidates[rng.integers(len(candidates))]


def sample_random_patch(
    labeled_volume: np.ndarray, preprocessing: PreprocessingConfig, rng: np.random.Generator
) -> Example:
    """Sample one distorted patch, centered on a voxel that is positive in the first channel.

    `labeled_volume` has shape (channels, elevation, depth, lateral): the input channels, then the labels.
    """
    spacing_vectors = np.diag(preprocessing.voxel_spacing_mm)
    source_grid = Grid(labeled_volume.shape[1:], np.zeros(3), spacing_vectors)
    patch_spacing_vectors = spacing_vectors @ _sample_distortion(rng).T
    center_mm = source_grid.index_to_physical(_sample_foreground_index(labeled_volume[0], rng))
    origin_mm = center_mm - (np.array(preprocessing.shape) - 1) / 2 @ patch_spacing_vectors
    patch_grid = Grid(preprocessing.shape, origin_mm, patch_spacing_vectors)
    channels = [resample_volume(Volume(channel, source_grid), patch_grid).voxels for channel in labeled_volume]
    patch = np.stack(channels, -1)

    input_count = preprocessing.channel_count
    gains = rng.uniform(*_GAIN_RANGE, input_count).astype(np.float32)
    labels = patch[..., input_count:] > 0.5
    return Example(patch[..., :input_count] * gains, labels.astype(np.float32))
