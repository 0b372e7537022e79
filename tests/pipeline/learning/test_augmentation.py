"""Random patches of labeled volumes."""

import numpy as np

from pipeline.learning.augmentation import sample_random_patch
from pipeline.learning.enums import Preset
from pipeline.learning.settings import PRESETS


def test_patches_keep_labels_aligned_and_never_mirror_the_depth_axis():
    depth = np.broadcast_to(np.arange(1, 201, dtype=np.float32)[:, None], (120, 200, 200))
    labeled_volume = np.stack([depth, depth, depth > 100, depth > 100, depth > 0]).astype(np.float32)
    for seed in range(8):
        patch = sample_random_patch(labeled_volume, PRESETS[Preset.ULTRASOUND], np.random.default_rng(seed))
        patch_depth = patch.inputs[..., 0]
        is_deep = patch.target[..., 0] > 0
        is_inside = patch.target[..., 2] > 0
        depth_increments = np.diff(patch_depth, axis=1)[is_inside[:, 1:] & is_inside[:, :-1]]
        assert np.median(depth_increments) > 0.5
        assert patch_depth[is_deep].min(initial=999) > patch_depth[~is_deep].max(initial=0) - 2
