"""The accuracy of the pose search, and the verdict on its results."""

import pytest

from pipeline.core.vectors import compute_norms
from pipeline.liver.checks import LIVER_CHECKS
from pipeline.liver.ct import preprocess_liver_ct
from pipeline.liver.phantom.patient import LiverPhantom
from pipeline.liver.pose_search import PoseSearch
from pipeline.liver.settings import CostFunction, SearchSettings
from pipeline.quality.checks import Verdict, create_tolerances_model, evaluate_checks
from tests.support.phantoms import get_liver_view

pytestmark = pytest.mark.integration


def compute_verdict(ct, ultrasound, segmentation):
    search = PoseSearch(ct, ultrasound, segmentation, SearchSettings())
    result = search.find_best_pose()
    metrics = search.compute_metrics(result.pose, result.second_best_score_ratio)
    tolerances_type = create_tolerances_model("LiverTolerances", LIVER_CHECKS)
    return evaluate_checks(LIVER_CHECKS, metrics, tolerances_type()).verdict


@pytest.mark.parametrize("cost_function", CostFunction)
def test_each_cost_function_finds_the_pose_within_2_mm(cost_function, liver_ct, ultrasound, segmentation):
    settings = SearchSettings.model_validate({"cost": cost_function})
    pose = PoseSearch(liver_ct, ultrasound, segmentation, settings).find_best_pose().pose
    ct_points_mm, ultrasound_points_mm = get_liver_view().create_landmarks()
    assert compute_norms(pose.transform_points(ultrasound_points_mm) - ct_points_mm).mean() < 2


def test_registration_to_the_same_patient_passes(liver_ct, ultrasound, segmentation):
    assert compute_verdict(liver_ct, ultrasound, segmentation) is Verdict.PASSED


def test_registration_to_another_patient_is_held(ultrasound, segmentation):
    other_phantom = LiverPhantom(77)
    other_ct = preprocess_liver_ct(other_phantom.simulate_ct(), other_phantom.create_liver_roi())
    assert compute_verdict(other_ct, ultrasound, segmentation) is Verdict.HELD
