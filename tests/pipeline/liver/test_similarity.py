"""The similarity metrics that refine and rank poses."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from pipeline.core.transforms import RigidTransform
from pipeline.liver.similarity import BoundaryOverlapMetric, LC2Metric, VesselCorrelationMetric
from tests.support.phantoms import get_liver_view

pytestmark = pytest.mark.integration


@pytest.mark.parametrize("metric_type", [VesselCorrelationMetric, BoundaryOverlapMetric, LC2Metric])
def test_gradients_match_central_differences(metric_type, liver_ct, ultrasound, segmentation):
    metric = metric_type(liver_ct, ultrasound, segmentation)

    def compute_similarity(translation_mm):
        translation = RigidTransform.from_point_pair(np.zeros(3), translation_mm, Rotation.identity())
        return metric.compute_similarity(get_liver_view().ultrasound_to_ct @ translation)

    offset_mm = np.full(3, 2.0)
    step_mm = np.array([0.06, -0.04, 0.05])
    expected = (compute_similarity(offset_mm + step_mm).value - compute_similarity(offset_mm - step_mm).value) / 2
    assert compute_similarity(offset_mm).gradients.sum(0) @ step_mm == pytest.approx(expected, rel=0.1)
