"""What the retention policy deletes, and when."""

import time

import pytest

from daemon.services.retention import apply_retention_policy
from tests.support.scheduler_harness import SECONDS_PER_DAY


@pytest.mark.parametrize(
    ("worker_outcome", "is_delivered", "final_series_count", "final_result_count"),
    [("passed", True, 0, 0), ("passed", False, 2, 1), ("held", False, 2, 1)],
)
def test_retention_keeps_held_and_undelivered_cases(
    harness, series_factory, series_pair, worker_outcome, is_delivered, final_series_count, final_result_count
):
    database = harness.database
    harness.worker_outcome = worker_outcome
    harness.store_files(*series_pair, series_factory.write_series("T1", SeriesDescription="localizer"))
    harness.run_until_idle()
    if is_delivered:
        harness.deliver_next_job()
    for age_days, expected_series_count in ((0.5, 3), (2, 2), (400, final_series_count)):
        apply_retention_policy(database, harness.config, time.time() + age_days * SECONDS_PER_DAY)
        assert len(list(database.spool_directory.iterdir())) == expected_series_count
    assert len(list(database.results_directory.iterdir())) == final_result_count
