"""Tests of the display windows."""

import numpy as np

from pipeline.visualization.windowing import create_window_function


def test_ct_window_separates_brain_tissues_and_bone_and_saturates_at_metal():
    values_hu = np.array([-1000, -100, 8, 30, 40, 500, 1400, 30000], np.float32)
    brightness = create_window_function(values_hu, "CT")(values_hu)
    assert (np.diff(brightness[:-1]) > 0.04).all()
    assert brightness[-1] == 1
