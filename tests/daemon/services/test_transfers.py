"""A series is complete only when its transfer has ended cleanly."""

import time

import pytest

from daemon.services import storage_scp
from daemon.services.transfers import MIN_IDLE_SECONDS
from dicom_io.readers.files import read_header
from tests.support.dicom_files import list_dicom_files
from tests.support.scheduler_harness import FakeAssociation

# The first slices of a series of 8 are a volume without gaps.
PART_SIZE = 6


@pytest.fixture
def mr_paths(harness, series_pair):
    """The files of the MR, in order. The CT has been received."""
    harness.close_association(harness.receive_files(series_pair[0]))
    return list_dicom_files(series_pair[1])


@pytest.mark.parametrize("is_killed", [False, True])
def test_an_interrupted_series_is_held_until_a_clean_transfer(harness, mr_paths, is_killed):
    association = harness.receive_files(*mr_paths[:PART_SIZE])
    assert harness.run_until_idle() == [("waiting", 1)]
    if is_killed:
        harness.restart_scheduler()
    else:
        harness.close_association(association, is_aborted=True)
    assert harness.run_until_idle() == [("held", 1)]
    (alert,) = harness.list_alerts()
    assert alert.startswith(f"T2 series 2 is incomplete: its transfer was {'interrupted' if is_killed else 'aborted'}")
    harness.close_association(harness.receive_files(*mr_paths[PART_SIZE:]))
    assert harness.run_until_idle() == [("sending", 1)]
    (job,) = harness.jobs
    assert len(job.inputs["moving"].instances) == len(mr_paths)


def test_a_release_accepts_an_incomplete_series_as_it_was_and_is_noted(harness, mr_paths):
    harness.close_association(harness.receive_files(*mr_paths[:PART_SIZE]), is_aborted=True)
    harness.run_until_idle()
    harness.actions.release_case(1)
    assert harness.run_until_idle() == [("sending", 1)]
    assert harness.jobs[0].notes == (
        "T2 series 2 is incomplete: its transfer was aborted; a user released the series as it is",
    )
    harness.close_association(harness.receive_files(mr_paths[PART_SIZE]), is_aborted=True)
    assert harness.run_until_idle() == [("superseded", 1), ("held", 1)]


def test_refused_images_are_missing_until_they_are_stored(harness, mr_paths, monkeypatch):
    association = harness.receive_files(*mr_paths[:PART_SIZE])
    with monkeypatch.context() as patch:
        patch.setattr(storage_scp, "get_disk_reserve_problem", lambda *_: "the disk is full")
        harness.close_association(harness.receive_files(*mr_paths[PART_SIZE:], association=association))
    assert harness.run_until_idle() == [("held", 1)]
    assert "the node refused 2 of its images" in harness.list_alerts()[0]
    harness.close_association(harness.receive_files(mr_paths[PART_SIZE]))
    assert harness.run_until_idle() == [("held", 1)]
    harness.close_association(harness.receive_files(mr_paths[-1]))
    assert harness.run_until_idle() == [("sending", 1)]


@pytest.mark.parametrize("byte_count", [200, -10])
def test_a_truncated_image_makes_its_series_incomplete(harness, mr_paths, byte_count):
    association = harness.receive_files(*mr_paths[:-1])
    assert not harness.receive_content(association, mr_paths[-1].read_bytes()[:byte_count], read_header(mr_paths[-1]))
    harness.close_association(association)
    assert harness.run_until_idle() == [("held", 1)]


def test_an_aborted_repetition_leaves_a_complete_series_complete(delivered_harness, series_pair):
    association = delivered_harness.receive_files(*list_dicom_files(series_pair[1])[:PART_SIZE])
    delivered_harness.close_association(association, is_aborted=True)
    assert delivered_harness.run_until_idle() == [("done", 1)]


def test_a_clean_transfer_in_parallel_does_not_complete_an_aborted_one(harness, mr_paths):
    clean_association = harness.receive_files(*mr_paths[:3])
    harness.close_association(harness.receive_files(*mr_paths[3:PART_SIZE]), is_aborted=True)
    harness.run_until_idle()
    harness.close_association(clean_association)
    assert harness.run_until_idle() == [("held", 1)]


def test_a_repetition_counts_although_the_broken_connection_is_noticed_later(harness, mr_paths):
    broken_association = harness.receive_files(*mr_paths[:PART_SIZE])
    harness.close_association(harness.receive_files(*mr_paths))
    harness.close_association(broken_association, is_aborted=True)
    assert harness.run_until_idle() == [("sending", 1)]


@pytest.mark.parametrize(("is_interleaved", "expected_state"), [(False, "sending"), (True, "held")])
def test_a_resumed_transfer_completes_the_series_that_were_sent_before(
    harness, series_pair, is_interleaved, expected_state
):
    ct_paths, mr_paths = map(list_dicom_files, series_pair)
    first_paths = [*ct_paths[:PART_SIZE], *mr_paths[:PART_SIZE]]
    if is_interleaved:
        first_paths.sort(key=lambda path: path.name)
    harness.close_association(harness.receive_files(*first_paths), is_aborted=True)
    assert harness.run_until_idle() == [("held", 1)]
    harness.close_association(harness.receive_files(*mr_paths[PART_SIZE:]))
    assert harness.run_until_idle() == [(expected_state, 1)]


def test_a_transfer_can_be_resumed_several_times(harness, series_pair):
    paths = list_dicom_files(*series_pair)
    for start, stop in ((0, 3), (3, 11)):
        harness.close_association(harness.receive_files(*paths[start:stop]), is_aborted=True)
        harness.run_until_idle()
    harness.close_association(harness.receive_files(*paths[11:]))
    assert harness.run_until_idle() == [("sending", 1)]


def test_a_structure_set_that_references_exactly_the_stored_images_completes_an_aborted_series(
    harness, series_factory, mr_paths
):
    harness.close_association(harness.receive_files(*mr_paths), is_aborted=True)
    assert harness.run_until_idle() == [("held", 1)]
    harness.store_files(series_factory.write_structure_set(mr_paths[0].parent))
    assert harness.run_until_idle() == [("sending", 1)]


def test_an_association_that_stays_open_delays_a_case_only_for_a_limited_time(harness, mr_paths, monkeypatch):
    association = harness.receive_files(*mr_paths)
    assert harness.run_until_idle() == [("waiting", 1)]
    get_monotonic_time = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: get_monotonic_time() + MIN_IDLE_SECONDS + 1)
    assert harness.run_until_idle() == [("sending", 1)]
    harness.close_association(association, is_aborted=True)
    assert harness.run_until_idle() == [("sending", 1)]


def test_a_failed_retrieve_is_incomplete_although_its_instances_came_on_a_clean_association(harness, mr_paths):
    retrieve_association = FakeAssociation()
    transfers = harness.context.transfers
    series_uid = read_header(mr_paths[0]).series_instance_uid
    with pytest.raises(TimeoutError), transfers.track_retrieve(retrieve_association, "p1", series_uid):
        harness.close_association(harness.receive_files(*mr_paths[:PART_SIZE]))
        raise TimeoutError
    harness.close_association(retrieve_association)
    assert harness.run_until_idle() == [("held", 1)]
    assert "its retrieve did not succeed" in harness.list_alerts()[0]
