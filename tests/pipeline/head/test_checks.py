"""Each check reads its own metric, from its stored key, and limits it on the correct side."""

import json
from typing import NamedTuple

import numpy as np
import pytest

from pipeline.head.checks import HEAD_CHECKS, HeadTolerances
from pipeline.head.metrics import HeadMetrics
from pipeline.quality.checks import Verdict, evaluate_checks

# As stored in quality.json. All numbers differ, so a check that reads another metric gets another value.
STORED_METRICS = {
    "brain_overlap_ml": 1200.0,
    "overlap_share": {"fixed": 0.81, "moving": 0.99},
    "brain_detail": 0.11,
    "mirror_share": 0.31,
    "rival_share": 0.42,
    "images": {"rigid": {"mutual_information": 0.71, "ncc": 0.33}},
    "structures": {"GTV": {"rigid": {"dice": 0.88, "mean_distance_mm": 0.52, "p95_distance_mm": 1.07}}},
    "guided_by": ["Ventricles"],
    "eyes_mm": {"fixed": [[-32.0, -71.0, -42.0], [33.0, -70.0, -41.0]], "moving": []},
    "deformation": {
        "information_gain": -0.02,
        "displacement_mm": {"min": 0.05, "mean": 1.5, "p95": 2.9, "max": 3.6},
        "largest_at_mm": [10.0, 20.0, 30.0],
        "jacobian": {"min": 0.85, "mean": 1.01, "p95": 1.12, "max": 1.21},
        "inverse_consistency_mm": {"min": 0.01, "mean": 0.45, "p95": 0.95, "max": 1.7},
        "targets": {"GTV (moving)": {"shift_mm": 2.2, "volume_change": -0.08}},
    },
}
METRICS = HeadMetrics.model_validate(STORED_METRICS)


class ExpectedCheck(NamedTuple):
    key: str
    value: float
    default: float
    failure_verdict: Verdict


EXPECTED_CHECKS = [
    ExpectedCheck("min_brain_overlap_ml", 1200.0, 150.0, Verdict.HELD),
    ExpectedCheck("min_brain_detail", 0.11, 0.015, Verdict.HELD),
    ExpectedCheck("max_mirror_share", 0.31, 0.8, Verdict.HELD),
    ExpectedCheck("max_rival_share", 0.42, 0.9, Verdict.HELD),
    ExpectedCheck("max_mean_displacement_mm", 1.5, 4.0, Verdict.HELD),
    ExpectedCheck("max_displacement_mm", 3.6, 10.0, Verdict.RIGID_ONLY),
    ExpectedCheck("min_jacobian", 0.85, 0.6, Verdict.RIGID_ONLY),
    ExpectedCheck("max_jacobian", 1.21, 1.6, Verdict.RIGID_ONLY),
    ExpectedCheck("max_inverse_consistency_mm", 0.45, 3.0, Verdict.RIGID_ONLY),
    ExpectedCheck("max_information_loss", 0.02, 0.05, Verdict.RIGID_ONLY),
    ExpectedCheck("max_target_shift_mm", 2.2, 7.0, Verdict.RIGID_ONLY),
    ExpectedCheck("max_target_volume_change", 0.08, 0.25, Verdict.RIGID_ONLY),
]


def evaluate_metrics(metrics, **tolerances):
    return evaluate_checks(HEAD_CHECKS, metrics, HeadTolerances(**tolerances))


def test_checks_have_the_documented_order_values_and_defaults():
    result = evaluate_metrics(METRICS)

    assert result.verdict is Verdict.PASSED
    actual = [(check.key, check.value, check.tolerance) for check in result.checks]
    assert actual == [(check.key, check.value, check.default) for check in EXPECTED_CHECKS]


@pytest.mark.parametrize("expected", EXPECTED_CHECKS, ids=lambda expected: expected.key)
def test_check_passes_at_its_tolerance_and_fails_alone_just_beyond(expected):
    strictness_factor = 1.001 if expected.key.startswith("min_") else 0.999
    strict_tolerance = {expected.key: expected.value * strictness_factor}

    result = evaluate_metrics(METRICS, **strict_tolerance)

    assert result.verdict is expected.failure_verdict
    assert [check.key for check in result.checks if not check.passed] == [expected.key]
    assert expected.key in result.reason
    assert evaluate_metrics(METRICS, **{expected.key: expected.value}).verdict is Verdict.PASSED
    assert evaluate_metrics(METRICS, enabled=False, **strict_tolerance).verdict is Verdict.PASSED


@pytest.mark.parametrize("is_enabled", [True, False])
def test_reason_lists_the_failed_checks_of_both_stages(is_enabled):
    tolerances = {"min_brain_detail": 1, "max_rival_share": 0.1, "min_jacobian": 0.9, "max_target_shift_mm": 1}
    result = evaluate_metrics(METRICS, enabled=is_enabled, **tolerances)
    assert result.verdict is (Verdict.HELD if is_enabled else Verdict.PASSED)
    rigid_reason, deformable_reason = result.reason.split("the deformable registration is out of tolerance")
    assert [key for key in tolerances if key in rigid_reason] == ["min_brain_detail", "max_rival_share"]
    assert [key for key in tolerances if key in deformable_reason] == ["min_jacobian", "max_target_shift_mm"]


def test_nan_metric_fails():
    metrics = METRICS.model_copy(update={"high_pass_mutual_information": np.nan})
    assert evaluate_metrics(metrics).verdict is Verdict.HELD


def test_rigid_only_registration_has_no_checks_of_the_field():
    result = evaluate_metrics(METRICS.model_copy(update={"deformation": None}))
    assert [check.key for check in result.checks] == [check.key for check in EXPECTED_CHECKS[:4]]


@pytest.mark.parametrize(("ratio", "is_swap_reported"), [(1.0, False), (1.3, True)])
def test_left_right_swap_is_reported_only_if_the_mirrored_image_matches_better(ratio, is_swap_reported):
    result = evaluate_metrics(METRICS.model_copy(update={"mirrored_mi_ratio": ratio}))
    assert result.verdict is Verdict.HELD
    assert ("left and right may be swapped" in result.reason) == is_swap_reported


def test_metrics_are_serialized_with_their_stored_keys():
    assert json.loads(METRICS.model_dump_json()) == STORED_METRICS


def test_record_without_the_position_of_the_maximum_displacement_is_readable():
    deformation = {key: value for key, value in STORED_METRICS["deformation"].items() if key != "largest_at_mm"}
    metrics = HeadMetrics.model_validate(STORED_METRICS | {"deformation": deformation})
    assert metrics.deformation.max_displacement_position_mm == []
