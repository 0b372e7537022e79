"""Construction of datasets and of valid element values."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from pydicom import Dataset, config, uid
from pydicom.valuerep import format_number_as_ds, validate_value

from dicom_io.readers.elements import get_string

# The maximum number of characters in a value, by value representation (PS3.5 6.2).
MAX_SHORT_STRING_LENGTH = 16
MAX_LONG_STRING_LENGTH = 64
MAX_SHORT_TEXT_LENGTH = 1024

_FRACTION_DIGIT_COUNT = 9
_VALIDATED_VRS = ("DA", "TM", "CS")


def generate_uid(root: str | None = None) -> str:
    """Generate a UID under a site's `root`, or derive one from a UUID (root 2.25)."""
    return uid.generate_uid(f"{root}." if root else None)


def create_dataset(**attributes: Any) -> Dataset:
    """Create a dataset from attribute keywords and values."""
    dataset = Dataset()
    for keyword, value in attributes.items():
        setattr(dataset, keyword, value)
    return dataset


def format_decimal_strings(values: ArrayLike) -> list[str]:
    """Format finite numbers, in row-major order, as DS values of at most 16 characters."""
    # Rounding removes floating-point noise such as 6e-17, and adding 0.0 converts -0.0 to 0.0.
    numbers = np.ravel(values).astype(float).tolist()
    return [format_number_as_ds(round(number, _FRACTION_DIGIT_COUNT) + 0.0) for number in numbers]


def _is_valid_element(dataset: Dataset, keyword: str) -> bool:
    value_representation = dataset[keyword].VR
    if value_representation not in _VALIDATED_VRS:
        return True
    try:
        for value in get_string(dataset, keyword).split("\\"):
            validate_value(value_representation, value, config.RAISE)
    except ValueError:
        return False
    return True


def copy_valid_elements(source: Dataset, target: Dataset, keywords: Iterable[str]) -> None:
    """Copy elements unchanged. A missing element, or an invalid date, time or code string, is written empty."""
    for keyword in keywords:
        if keyword in source and _is_valid_element(source, keyword):
            target[keyword] = source[keyword]
        else:
            setattr(target, keyword, None)
