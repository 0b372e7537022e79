"""What a batch run reports about its input paths, and when it reuses a result. The workers are replaced by a stub."""

import csv
import errno
import os
import shutil

import pytest

from daemon.domain.quality_record import QualityRecord
from daemon.tools import batch
from daemon.tools.batch_results import get_exit_status
from tests.support.dicom_files import list_dicom_files

LATIN_1_NAME = os.fsdecode("Müller".encode("latin-1"))


class StubPool:
    """Passes every case at once."""

    def __init__(self, *arguments):
        pass

    def process_job(self, job):
        (job.output_directory / "deformed_mr").mkdir(parents=True, exist_ok=True)
        (job.output_directory / "deformed_mr/0001.dcm").write_text("image")
        (job.output_directory / "quality.json").write_text(QualityRecord(verdict="passed").model_dump_json())

    def write_report(self, job, keep_view):
        (job.output_directory / "report.pdf").write_text("report")

    def close(self):
        pass


@pytest.fixture
def run_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(batch, "WorkerPool", StubPool)
    return lambda *paths: list(batch.BatchRunner(None, tmp_path / "out", lambda text: None).process_paths(paths))


@pytest.fixture
def ct_directory(series_factory):
    """The CT of a patient who also has a T2 series."""
    directory = series_factory.write_series("CT")
    series_factory.write_series("T2")
    return directory


def get_statuses(results):
    return [result.status for result in results]


def replace_with_dangling_link(path):
    path.unlink()
    path.symlink_to("missing")


def truncate_pixel_data(path):
    path.write_bytes(path.read_bytes()[:-20])


def truncate_header(path):
    path.write_bytes(path.read_bytes()[:300])


def erase_content(path):
    path.write_bytes(b"")


@pytest.mark.parametrize(
    "damage_file", [replace_with_dangling_link, truncate_pixel_data, truncate_header, erase_content]
)
def test_an_unreadable_last_slice_makes_its_series_incomplete(run_batch, ct_directory, damage_file):
    path = list_dicom_files(ct_directory)[-1]  # the other slices still form a regular volume
    damage_file(path)
    results = run_batch(ct_directory.parent)
    assert get_statuses(results) == ["unreadable", "held"]
    assert results[0].subject == str(path)
    assert "CT series 1" in results[1].reason
    assert results[1].reason.endswith(f"{path} cannot be read and may hold some of its images")
    assert get_exit_status(results) == 1


def test_an_empty_slice_without_a_suffix_is_recognized_by_its_name(run_batch, ct_directory):
    paths = [path.rename(path.with_name(f"IM{path.stem}")) for path in list_dicom_files(ct_directory)]
    (ct_directory / "DONE").touch()
    assert get_statuses(run_batch(ct_directory.parent)) == ["passed"]
    erase_content(paths[-1])
    assert get_statuses(run_batch(ct_directory.parent)) == ["unreadable", "held"]


@pytest.mark.parametrize(("parent_name", "status"), [("1-CT", "held"), (".", "passed")])
def test_an_unreadable_directory_is_reported_and_holds_the_series_around_it(
    run_batch, ct_directory, monkeypatch, parent_name, status
):
    unreadable_directory = ct_directory.parent / parent_name / "more"
    unreadable_directory.mkdir()
    scandir = os.scandir

    def scandir_or_deny(path):  # file modes do not apply to root
        if str(path) == str(unreadable_directory):
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", scandir_or_deny)
    results = run_batch(ct_directory.parent)
    assert get_statuses(results) == ["unreadable", status]
    assert results[0].subject == str(unreadable_directory)
    assert get_exit_status(results) == 1


@pytest.mark.parametrize("source", ["duplicate", "other series"])
def test_a_damaged_file_that_is_no_missing_slice_does_not_hold_the_series(
    run_batch, ct_directory, series_factory, source
):
    source_directory = ct_directory if source == "duplicate" else series_factory.write_series("T1")
    truncate_pixel_data(list_dicom_files(source_directory)[0].copy(ct_directory / "copy.dcm"))
    if source_directory != ct_directory:
        shutil.rmtree(source_directory)
    assert get_statuses(run_batch(ct_directory.parent)) == ["unreadable", "passed"]


@pytest.mark.filterwarnings("ignore:End of file reached")
@pytest.mark.filterwarnings("ignore:End of file reached")
def test_paths_that_are_not_utf_8_are_processed_and_reported(run_batch, ct_directory, tmp_path, caplog):
    # pydicom's warning and log record contain the path, which pytest-xdist cannot encode.
    caplog.set_level("ERROR", logger="pydicom")
    directory = ct_directory.parent.rename(tmp_path / LATIN_1_NAME)
    (directory / "broken.dcm").write_bytes(bytes(128) + b"DICM" + b"\xff" * 40)
    run_batch(directory)
    with (tmp_path / "out/summary.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [row["status"] for row in rows] == ["unreadable", "passed"]
    assert rows[0]["subject"] == f"{tmp_path}/M\\xfcller/broken.dcm"


@pytest.mark.parametrize("name", ["deformed_mr/0001.dcm", "report.pdf", "quality.json", "finished"])
@pytest.mark.parametrize("damage_file", [os.unlink, erase_content])
def test_a_case_is_computed_again_if_a_result_file_is_missing_or_truncated(run_batch, ct_directory, name, damage_file):
    (first_result,) = run_batch(ct_directory.parent)
    (first_result.directory / "comment.txt").write_text("added by a user")
    assert run_batch(ct_directory.parent)[0].is_resumed
    damage_file(first_result.directory / name)
    assert not run_batch(ct_directory.parent)[0].is_resumed
    assert (first_result.directory / name).stat().st_size > 0


def test_paths_without_dicom_are_described_and_start_no_worker(run_batch, tmp_path, monkeypatch):
    monkeypatch.setattr(batch, "WorkerPool", pytest.fail)
    for name in ("empty", "images"):
        (tmp_path / name).mkdir()
    for index in range(7):
        (tmp_path / f"images/{index}.png").touch()
    (tmp_path / "scan.zip").touch()
    results = run_batch(tmp_path / "empty", tmp_path / "images", tmp_path / "scan.zip")
    assert [result.reason for result in results] == [
        "the directory contains no files",
        "the directory contains no DICOM instance, only 0.png, 1.png, 2.png, 3.png, 4.png and 2 more",
        "the file is not a DICOM instance",
    ]
    assert get_exit_status(results) == 1


def test_overlapping_input_paths_are_not_reported_as_empty(run_batch, ct_directory, tmp_path):
    (tmp_path / "link").symlink_to(ct_directory)
    assert get_statuses(run_batch(ct_directory.parent, ct_directory, tmp_path / "link")) == ["passed"]
