"""Deletion of everything that the node holds about a patient."""

import shutil

import pytest

from daemon.cases.actions import CaseActions
from daemon.system.errors import DependencyError
from dicom_io.readers.files import read_header
from tests.support.dicom_files import list_dicom_files, modify_files
from tests.support.filesystem import raise_io_error, read_directory_tree
from tests.support.scheduler_harness import USER


def find_stored_words(harness, words):
    """Return those of the lower-case `words` that any file of the data directory contains, in any letter case."""
    contents = [content.lower() for content in read_directory_tree(harness.database.data_directory).values()]
    return {word for word in words if any(word.encode() in content for content in contents)}


def read_series_uid(directory):
    return read_header(list_dicom_files(directory)[0]).series_instance_uid


def test_a_purge_leaves_no_spelling_of_the_name_or_the_id_in_any_file(harness, series_pair):
    """The name is also stored in lower case without the caret, the ID as a key, and a comment as a release note."""
    identity = {"PatientName": "Quarrington^Wilhelmina", "PatientID": "MRN-Xyzzy"}
    modify_files(list_dicom_files(*series_pair), lambda image: image.update(identity))
    harness.worker_outcome = "held"
    harness.store_files(*series_pair)
    harness.run_until_idle()
    CaseActions(harness.database, harness.config, USER, "reviewed with Mrs Nickname").release_case(1)
    harness.run_until_idle()
    harness.deliver_next_job()
    words = {"quarrington", "wilhelmina", "quarrington wilhelmina", "mrn-xyzzy", "nickname"}
    assert find_stored_words(harness, words) == words
    harness.purge_patient("mrn-xyzzy")
    assert find_stored_words(harness, words) == set()


def test_corrected_instances_are_accepted_after_a_purge(delivered_harness, series_pair):
    delivered_harness.purge_patient("p1")
    modify_files(list_dicom_files(*series_pair), lambda image: setattr(image, "PatientName", "Corrected^Name"))
    assert set(delivered_harness.store_files(*series_pair)) == {"new"}
    assert delivered_harness.run_until_idle() == [("withdrawn", 1), ("sending", 2)]


@pytest.mark.integration
def test_a_purge_removes_earlier_computations_and_comments_from_every_file(harness, series_pair):
    commented_actions = CaseActions(harness.database, harness.config, USER, "as asked by Ms Phantom")
    harness.worker_outcome = "held"
    harness.store_files(*series_pair)
    harness.run_until_idle()
    (harness.jobs[0].output_directory / "report.pdf").write_text("Phantom^P1")
    commented_actions.retry_case(1)
    harness.run_until_idle()
    (harness.jobs[1].output_directory / "report.pdf").write_text("Phantom^P1")
    ct_uid, mr_uid = (read_series_uid(directory) for directory in series_pair)
    commented_actions.pair_series(ct_uid, mr_uid, None)
    (harness.database.cache_directory / f"head-{'0' * 32}.prepared").write_text("Phantom^P1")
    assert harness.run_command("purge", "P1", "--yes", "--comment", "Ms Phantom").returncode == 0
    assert find_stored_words(harness, {"phantom", ct_uid, mr_uid}) == set()
    entries = harness.database.audit.list_entries()
    assert [entry.event for entry in entries if entry.actor == USER] == ["queued", "paired"]
    assert entries[-1].event == "purged"


def test_results_that_a_worker_writes_after_a_purge_are_deleted(harness, series_pair):
    harness.on_process = lambda: harness.purge_patient("p1")
    harness.store_files(*series_pair)
    assert harness.run_until_idle() == [("withdrawn", 1)]
    assert list_dicom_files(harness.database.data_directory) == []


@pytest.mark.integration
def test_a_purge_that_cannot_delete_files_raises_and_can_be_finished(delivered_harness, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", raise_io_error)
        with pytest.raises(DependencyError, match=r"3 directories could not be deleted.*Input/output error"):
            delivered_harness.purge_patient("p1")
    assert delivered_harness.run_command("purge", "--case", 1, "--yes").returncode == 0
    assert list_dicom_files(delivered_harness.database.data_directory) == []


@pytest.mark.integration
@pytest.mark.parametrize("option", ["--case", "--series"])
def test_a_patient_without_an_id_is_purged_so_that_corrected_instances_are_accepted(harness, series_pair, option):
    paths = list_dicom_files(*series_pair)
    modify_files(paths, lambda image: setattr(image, "PatientID", ""))
    harness.store_files(*paths)
    assert harness.run_until_idle() == [("held", 1)]
    assert "use --case" in harness.run_command("purge", "", "--yes").stderr
    value = 1 if option == "--case" else read_series_uid(series_pair[0])
    assert harness.run_command("purge", option, value, "--yes").returncode == 0
    modify_files(paths, lambda image: setattr(image, "PatientID", "P1"))
    assert set(harness.store_files(*paths)) == {"new"}
    assert harness.run_until_idle() == [("withdrawn", 1), ("sending", 1)]
