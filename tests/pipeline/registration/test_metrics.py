"""The analytic gradient of each metric equals the central difference of its value."""

import numpy as np
import pytest

from pipeline.head.parameters import HEAD_PARAMETERS
from pipeline.head.registration import register_head_rigid
from pipeline.registration.contour_metric import create_contour_metric
from pipeline.registration.mutual_information import create_mutual_information_metric
from pipeline.registration.parameters import MutualInformationParameters, PyramidLevel
from pipeline.structures.pairing import pair_rois
from tests.support.phantoms import QUICK_PHANTOM


@pytest.fixture(scope="module")
def rigid(ct, t2):
    return register_head_rigid(ct, t2).rigid


def assert_gradient_matches_central_difference(metric, rigid):
    step_mm = np.float32([0.05, -0.04, 0.03])
    displaced_mm = metric.points_mm + 30 * step_mm  # away from the optimum, where the gradient vanishes
    value_after, _ = metric.get_value_and_derivative(displaced_mm + step_mm, rigid)
    value_before, _ = metric.get_value_and_derivative(displaced_mm - step_mm, rigid)
    _, gradients = metric.get_value_and_derivative(displaced_mm, rigid)
    assert gradients.sum(0) @ step_mm * 2 == pytest.approx(value_after - value_before, rel=0.03)


def test_mutual_information_gradient_matches_central_difference(ct, t2, rigid):
    parameters = MutualInformationParameters(
        level=PyramidLevel.MEDIUM,
        sample_count=20_000,
        fixed_bin_count=20,
        moving_bin_count=20,
        observation_volume_mm3=2500.0,
        max_radius_mm=110.0,
    )
    assert_gradient_matches_central_difference(create_mutual_information_metric(ct, t2, rigid, parameters), rigid)


def test_contour_gradient_matches_central_difference(ct, t2, rigid):
    ct_rois = QUICK_PHANTOM.create_rois("CT")
    pairs = pair_rois(ct_rois, ct.field_of_view, QUICK_PHANTOM.create_rois("T2"), t2.field_of_view, "ventric")
    metric = create_contour_metric(pairs.guiding[0], rigid, t2.field_of_view, HEAD_PARAMETERS.contours)
    assert_gradient_matches_central_difference(metric, rigid)
