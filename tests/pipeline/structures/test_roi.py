"""Tests of the ROI signature."""

import numpy as np

from pipeline.structures.roi import Roi, compute_roi_signature
from tests.pipeline.structures.factories import GRID
from tests.support.series_factory import create_circular_contour


def compute_circle_signature(point_count, translation_mm=0.0):
    contour_mm = create_circular_contour(GRID, slice_index=5, radius_mm=10, point_count=point_count)
    return compute_roi_signature(Roi("circle", (contour_mm + translation_mm,)))


def test_signature_is_invariant_to_contour_resampling():
    assert np.allclose(compute_circle_signature(200), compute_circle_signature(60), atol=0.02)


def test_signature_changes_with_a_small_translation():
    assert not np.allclose(compute_circle_signature(200), compute_circle_signature(200, translation_mm=0.2), atol=0.05)
