"""Fixtures that run cases through a database and a scheduler."""

from contextlib import closing

import pytest

from tests.support.scheduler_harness import SchedulerHarness


@pytest.fixture
def harness(tmp_path):
    """A harness with an empty database."""
    with closing(SchedulerHarness(tmp_path)) as harness:
        yield harness


@pytest.fixture
def series_pair(series_factory):
    """The directories of a CT series and a T2 series of the patient P1."""
    return series_factory.write_series("CT"), series_factory.write_series("T2")


@pytest.fixture
def delivered_harness(harness, series_pair):
    """A harness in which case 1, of `series_pair`, is done."""
    harness.store_files(*series_pair)
    harness.run_until_idle()
    harness.deliver_next_job()
    return harness
