"""Instances that are received more than once."""

import shutil

import pytest
from pydicom.uid import DeflatedExplicitVRLittleEndian

from tests.support.dicom_files import list_dicom_files, modify_files


def test_the_same_uid_with_other_pixels_is_rejected_and_the_stored_instance_is_kept(delivered_harness, series_pair):
    path = list_dicom_files(series_pair[0])[0]
    original_content = path.read_bytes()
    modify_files([path], lambda image: setattr(image, "PixelData", bytes(len(image.PixelData))))
    assert delivered_harness.store_files(path) == ["conflict"]
    stored_paths = list_dicom_files(delivered_harness.database.spool_directory)
    assert original_content in [stored_path.read_bytes() for stored_path in stored_paths]
    assert len(stored_paths) == 16


@pytest.mark.parametrize("damage", ["missing", "truncated", "changed byte", "directory missing"])
def test_sending_an_instance_again_repairs_its_stored_file(delivered_harness, series_pair, damage):
    source_path = list_dicom_files(series_pair[0])[0]
    content = source_path.read_bytes()
    stored_paths = list_dicom_files(delivered_harness.database.spool_directory)
    (stored_path,) = [path for path in stored_paths if path.read_bytes() == content]
    match damage:
        case "missing":
            stored_path.unlink()
        case "truncated":
            stored_path.write_bytes(content[:-1])
        case "changed byte":
            stored_path.write_bytes(content[:-1] + b"\xff")
        case "directory missing":
            shutil.rmtree(stored_path.parent)
    assert delivered_harness.store_files(source_path) == ["repaired"]
    assert stored_path.read_bytes() == content
    assert delivered_harness.run_until_idle() == [("done", 1)]


def test_a_damaged_file_is_repaired_from_another_encoding_but_not_from_another_instance(harness, series_pair):
    source_path = list_dicom_files(series_pair[0])[0]
    harness.store_files(source_path)
    list_dicom_files(harness.database.spool_directory)[0].write_bytes(b"")
    modify_files(
        [source_path], lambda image: setattr(image.file_meta, "TransferSyntaxUID", DeflatedExplicitVRLittleEndian)
    )
    deflated_content = source_path.read_bytes()
    modify_files([source_path], lambda image: setattr(image, "PatientID", "OTHER"))
    assert harness.store_files(source_path) == ["conflict"]
    assert harness.database.spool.store_instance(deflated_content, "ct-sim") == "repaired"
    (series,) = harness.database.series.list_by_patient("p1")
    assert series.instances[0].path.read_bytes() == deflated_content
