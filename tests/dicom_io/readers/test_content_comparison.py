"""Comparison of two encodings of an instance."""

from pydicom import dcmread, uid

from dicom_io.readers.files import has_same_content
from tests.support.dicom_files import list_dicom_files


def test_pixel_data_are_decoded_for_a_comparison_only_up_to_max_decoded_bytes(series_factory, tmp_path):
    original_path = list_dicom_files(series_factory.write_series("CT"))[0]
    compressed_path = tmp_path / "compressed.dcm"
    dataset = dcmread(original_path)
    dataset.compress(uid.RLELossless, generate_instance_uid=False)
    dataset.save_as(compressed_path)
    decoded_bytes = dataset.pixel_array.nbytes
    assert has_same_content(original_path, compressed_path, decoded_bytes)
    assert not has_same_content(original_path, compressed_path, decoded_bytes - 1)
