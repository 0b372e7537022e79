"""The liver workflow's quality checks and their stored metrics."""

import pytest

from pipeline.liver.checks import LIVER_CHECKS
from pipeline.liver.metrics import LiverMetrics
from pipeline.quality.checks import Verdict, create_tolerances_model, evaluate_checks

LiverTolerances = create_tolerances_model("LiverTolerances", LIVER_CHECKS)

STORED_METRICS = {
    "liver_ml": 900.0,
    "vein_match": 0.5,
    "boundary_match": 0.65,
    "lc2": 0.3,
    "liver_match": 0.9,
    "rival_match": 0.55,
    "probe_to_skin_mm": 2.0,
}


def test_metrics_are_read_and_written_with_their_stored_keys():
    assert LiverMetrics.model_validate(STORED_METRICS).model_dump() == STORED_METRICS


@pytest.mark.parametrize(
    ("check_key", "metric_key", "limit_value", "failing_value"),
    [
        ("min_liver_ml", "liver_ml", 100, 99),
        ("min_vein_match", "vein_match", 0.2, 0.19),
        ("min_liver_match", "liver_match", 0.6, 0.59),
        ("max_rival_match", "rival_match", 0.8, 0.81),
    ],
)
def test_each_check_holds_the_case_just_beyond_its_default_tolerance(check_key, metric_key, limit_value, failing_value):
    def evaluate_value(value, *, enabled=True):
        metrics = LiverMetrics.model_validate(STORED_METRICS | {metric_key: value})
        return evaluate_checks(LIVER_CHECKS, metrics, LiverTolerances(enabled=enabled))

    assert evaluate_value(limit_value).verdict is Verdict.PASSED
    result = evaluate_value(failing_value)
    assert result.verdict is Verdict.HELD
    assert [check.key for check in result.checks if not check.passed] == [check_key]
    assert check_key in result.reason
    assert evaluate_value(failing_value, enabled=False).verdict is Verdict.PASSED
