import numpy as np
import pytest
from pydicom.valuerep import is_valid_ds

from dicom_io.writers.datasets import format_decimal_strings


@pytest.mark.parametrize("value", [0.0, 1 / 3, -123.456789012345, -1e6 / 7, 1.5e-7, -np.pi * 1e20])
def test_decimal_string_is_valid_and_precise(value):
    (text,) = format_decimal_strings(value)
    assert is_valid_ds(text)
    assert float(text) == pytest.approx(value, rel=1e-9, abs=1e-9)


def test_floating_point_noise_and_negative_zero_are_formatted_as_zero():
    assert format_decimal_strings([6e-17, -6e-17, -0.0]) == ["0.0", "0.0", "0.0"]
