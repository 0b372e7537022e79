"""Typed access to data elements that may be absent, empty or malformed."""

import math
from typing import Any

from pydicom import Dataset
from pydicom.multival import MultiValue


def get_values(dataset: Dataset, keyword: str) -> list[Any]:
    """Return the values of an element as a list, which is empty if the element is absent or empty."""
    value = dataset.get(keyword)
    if value is None or value == "":
        return []
    return list(value) if isinstance(value, MultiValue | list) else [value]


def get_string(dataset: Dataset, keyword: str) -> str:
    """Return the values of an element joined by backslashes, or "" if the element is absent."""
    return "\\".join(str(value) for value in get_values(dataset, keyword)).strip()


def get_floats(dataset: Dataset, keyword: str) -> tuple[float, ...]:
    """Return the values of an element, or () if the element is absent or any value is not a finite number."""
    try:
        values = tuple(float(value) for value in get_values(dataset, keyword))
    except TypeError, ValueError:
        return ()
    return values if all(map(math.isfinite, values)) else ()


def get_float(dataset: Dataset, keyword: str) -> float | None:
    """Return the first value of `get_floats`, if there is one."""
    values = get_floats(dataset, keyword)
    return values[0] if values else None


def get_integer(dataset: Dataset, keyword: str) -> int | None:
    """Return the first value of `get_floats` truncated to an integer, if there is one."""
    value = get_float(dataset, keyword)
    return None if value is None else int(value)


def get_functional_group(dataset: Dataset, frame_index: int, sequence_keyword: str) -> Dataset:
    """Return the dataset that holds a frame's attributes of one functional group macro.

    The per-frame group takes precedence over the shared group. If neither has the macro, as in a single-frame
    image, the result is `dataset` itself.
    """
    locations = (("PerFrameFunctionalGroupsSequence", frame_index), ("SharedFunctionalGroupsSequence", 0))
    for groups_keyword, index in locations:
        groups = dataset.get(groups_keyword) or ()
        if index < len(groups) and (items := groups[index].get(sequence_keyword)):
            return items[0]
    return dataset
