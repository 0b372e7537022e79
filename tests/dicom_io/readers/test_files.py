from io import BytesIO

import pytest
from pydicom import dcmread, uid
from pydicom.fileset import FileSet

from daemon.tools.directory_scan import scan_directories
from dicom_io.readers.files import has_same_content, read_header
from pipeline.core.errors import InvalidInputError
from tests.support.dicom_files import list_dicom_files, modify_files


@pytest.fixture
def ct_slice_path(series_factory):
    return list_dicom_files(series_factory.write_series("CT"))[0]


def test_file_truncated_at_any_offset_is_rejected(series_factory):
    content = list_dicom_files(series_factory.write_series("T2"))[0].read_bytes()
    for length in range(0, len(content), 7):
        with pytest.raises(InvalidInputError):
            read_header(BytesIO(content[:length]))


def test_deflated_file_above_the_inflated_size_limit_is_rejected(ct_slice_path, monkeypatch):
    def deflate_with_large_pixel_data(image):
        image.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
        image.PixelData = bytes(2 << 20)

    monkeypatch.setattr("dicom_io.readers.files.MAX_INFLATED_BYTES", 1 << 20)
    modify_files([ct_slice_path], deflate_with_large_pixel_data)
    with pytest.raises(InvalidInputError, match="inflates to more than 1 MB"):
        read_header(ct_slice_path)


def test_content_comparison_ignores_the_transfer_syntax_but_not_the_pixels(ct_slice_path, tmp_path):
    image = dcmread(ct_slice_path)
    image.compress(uid.RLELossless, generate_instance_uid=False)
    image.save_as(tmp_path / "compressed.dcm")
    image.set_pixel_data(image.pixel_array + 1, "MONOCHROME2", 16, generate_instance_uid=False)
    image.save_as(tmp_path / "modified.dcm")
    assert has_same_content(ct_slice_path, tmp_path / "compressed.dcm")
    assert not has_same_content(ct_slice_path, tmp_path / "modified.dcm")


def test_file_set_with_a_dicomdir_and_no_file_extensions_is_read(series_factory, tmp_path):
    file_set = FileSet()
    for path in list_dicom_files(series_factory.write_series("CT"), series_factory.write_series("T2")):
        file_set.add(path)
    file_set.write(tmp_path / "disc")
    result = scan_directories([tmp_path / "disc"])
    assert result.unreadable_files == {}
    assert sorted(series.label for series in result.patients["p1"] if series.stack) == ["CT series 1", "T2 series 2"]
