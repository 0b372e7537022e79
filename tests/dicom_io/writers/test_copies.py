import numpy as np
from pydicom import dcmread

from dicom_io.writers.copies import write_uncompressed_copy
from tests.support.requirements import find_public_data


def test_copies_of_nine_transfer_syntaxes_have_the_same_pixels(tmp_path):
    source_paths = find_public_data("mr-transfer-syntaxes").iterdir()
    copies = [write_uncompressed_copy(path, tmp_path / f"{index}.dcm") for index, path in enumerate(source_paths)]
    expected, *others = (dcmread(copy.path).pixel_array for copy in copies)
    assert len(others) == 8
    for pixels in others:
        assert np.array_equal(pixels, expected)
