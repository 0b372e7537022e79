"""Contours that arrive after a case was computed."""

import pytest

from daemon.domain.errors import InvalidActionError
from daemon.domain.job import NewJob
from dicom_io.writers.phantom import create_study
from tests.support.dicom_files import list_dicom_files, modify_files


@pytest.fixture
def contours_path(series_factory, series_pair):
    """A structure set on the MR, which references all its images."""
    return series_factory.write_structure_set(series_pair[1])


def deliver_files(harness, *paths):
    harness.store_files(*paths)
    harness.run_until_idle()
    harness.deliver_next_job()


def rename_roi(path, name):
    modify_files([path], lambda dataset: setattr(dataset.StructureSetROISequence[0], "ROIName", name))


def test_contours_that_return_to_an_earlier_version_are_mapped_again(delivered_harness, contours_path):
    for name in ("A", "B", "A"):
        rename_roi(contours_path, name)
        deliver_files(delivered_harness, contours_path)
    assert delivered_harness.run_until_idle() == [("done", version) for version in (1, 2, 3, 4)]
    (mapped_path,) = delivered_harness.jobs[-1].attachment_paths["moving"]
    assert mapped_path.read_bytes() == contours_path.read_bytes()


def test_contours_on_an_older_mr_are_mapped_through_its_own_transform(
    delivered_harness, series_factory, series_pair, contours_path
):
    harness = delivered_harness
    deliver_files(harness, series_factory.write_series("T2", create_study("P1", days_ago=1)))
    deliver_files(harness, contours_path)
    deliver_files(harness, series_factory.write_structure_set(series_pair[0]))
    older_job, newer_job, moving_job, fixed_job = harness.jobs
    assert moving_job.parent.directory == older_job.output_directory
    assert moving_job.parent.changed_roles == {"moving"}
    assert fixed_job.parent.directory == newer_job.output_directory
    assert fixed_job.parent.changed_roles == {"fixed"}


def test_a_retry_supersedes_the_follow_ups_and_uses_their_contours(delivered_harness, contours_path):
    harness = delivered_harness
    harness.worker_outcome = "held"
    harness.store_files(contours_path)
    assert harness.run_until_idle() == [("done", 1), ("held", 2)]
    harness.worker_outcome = "passed"
    harness.actions.retry_case(1)
    with pytest.raises(InvalidActionError, match="case 2 is superseded"):
        harness.actions.release_case(2)
    assert harness.run_until_idle() == [("superseded", 1), ("superseded", 2), ("sending", 2)]
    assert isinstance(harness.jobs[-1], NewJob)
    assert len(harness.jobs[-1].attachment_paths["moving"]) == 1


def test_a_retry_of_a_follow_up_maps_its_contours_again(delivered_harness, contours_path):
    deliver_files(delivered_harness, contours_path)
    delivered_harness.actions.retry_case(2)
    assert delivered_harness.run_until_idle() == [("done", 1), ("superseded", 2), ("sending", 3)]
    assert delivered_harness.jobs[-1].parent.changed_roles == {"moving"}


@pytest.mark.parametrize("state", ["queued", "done"])
def test_contours_that_reference_missing_images_stop_the_case(harness, series_pair, contours_path, state):
    ct_directory, mr_directory = series_pair
    *early_paths, late_path = list_dicom_files(mr_directory)
    harness.is_healthy = state == "done"
    harness.store_files(ct_directory, *early_paths)
    harness.run_until_idle()
    if state == "done":
        harness.deliver_next_job()
    assert harness.run_until_idle() == [(state, 1)]
    harness.is_healthy = True
    harness.store_files(contours_path)
    assert harness.run_until_idle()[-1] == ("waiting", 1)
    assert len(harness.jobs) == (state == "done")
    if state == "done":
        (alert,) = harness.list_alerts()
        assert "lacks 1 of the 8 images" in alert
    harness.store_files(late_path)
    assert harness.run_until_idle()[-1][0] == "sending"
    assert len(harness.jobs[-1].attachment_paths["moving"]) == 1
