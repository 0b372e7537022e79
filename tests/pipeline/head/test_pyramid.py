"""The preprocessing of a single head image."""

import numpy as np
import pytest

from pipeline.core.errors import InvalidInputError
from pipeline.head.eyes import get_eye_centers_mm
from pipeline.head.pyramid import preprocess_head
from tests.support.phantoms import QUICK_PHANTOM, STANDARD_PHANTOM, get_phantom_pyramid, get_phantom_volume


@pytest.mark.parametrize(("modality", "background_value"), [("CT", -1000), ("MR", 0)])
def test_empty_image_is_rejected(modality, background_value):
    volume = get_phantom_volume(QUICK_PHANTOM, "T2")
    with pytest.raises(InvalidInputError, match="no object"):
        preprocess_head(volume.with_voxels(np.full_like(volume.voxels, background_value)), modality)


@pytest.mark.integration
@pytest.mark.parametrize("contrast", ["CT", "T1", "T2"])
def test_both_eyes_are_detected(contrast):
    centers_mm = get_eye_centers_mm(get_phantom_pyramid(STANDARD_PHANTOM, contrast).eyes)
    if contrast != "CT":
        centers_mm = STANDARD_PHANTOM.mr_to_ct.transform_points(centers_mm)
    assert np.allclose(sorted(centers_mm.tolist()), [[-32, -71, -42], [32, -71, -42]], atol=4.5)


def test_no_eyes_are_detected_in_a_slab_above_the_orbits():
    slab = get_phantom_volume(QUICK_PHANTOM, "T2").crop((slice(29, 48), slice(0, 128), slice(0, 128)))
    assert preprocess_head(slab, "MR").eyes == ()
