"""How the scheduler handles crashes of workers and internal errors."""

import pytest

from daemon.services import scheduler
from tests.support.series_factory import SeriesFactory


def test_a_crashing_case_is_attempted_three_times_and_runs_again_after_a_resend(harness, series_pair):
    harness.worker_outcome = "crash"
    harness.store_files(*series_pair)
    assert harness.run_until_idle() == [("failed", 1)]
    assert len(harness.jobs) == 3
    harness.worker_outcome = "passed"
    harness.store_files(*series_pair)
    assert harness.run_until_idle() == [("superseded", 1), ("sending", 1)]


@pytest.mark.parametrize("function_name", ["match_patient", "restore_candidate", "create_job"])
def test_an_error_for_one_patient_fails_that_case_and_the_others_continue(
    harness, series_pair, tmp_path, monkeypatch, function_name
):
    original_function = getattr(scheduler, function_name)

    def raise_for_first_patient(*arguments, **options):
        if function_name == "match_patient":
            # The first match must succeed, so that there is a case to fail.
            should_raise = arguments[2] == "p1" and bool(harness.jobs)
        else:
            should_raise = arguments[1].patient_key == "p1"
        if should_raise:
            raise AssertionError
        return original_function(*arguments, **options)

    other_factory = SeriesFactory(tmp_path / "other", "P2")
    harness.store_files(*series_pair, other_factory.write_series("CT"), other_factory.write_series("T2"))
    with monkeypatch.context() as patch:
        patch.setattr(scheduler, function_name, raise_for_first_patient)
        assert harness.run_until_idle() == [("failed", 1), ("sending", 1)]
    assert "AssertionError" in harness.database.cases.get_case(1).reason
    harness.actions.retry_case(1)
    assert harness.run_until_idle() == [("sending", 1), ("sending", 1)]
