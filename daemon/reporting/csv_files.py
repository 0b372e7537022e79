"""CSV files: tables that the program writes, and landmarks that a person saved."""

import csv
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.core.errors import InvalidInputError

LANDMARKS_FILE = "landmarks.csv"
LANDMARK_COLUMNS = tuple(f"{role}_{axis}" for role in ("fixed", "moving") for axis in "xyz")
MAX_LANDMARK_BYTES = 1_000_000
_MAX_COORDINATE_MM = 1e5
_HEADER_LINE = re.compile(r"moving[\s_-]+z", re.IGNORECASE)
_SUMMARY_ROW = re.compile(r"\W*((grand )?totals?|sum|mean|average)\W*", re.IGNORECASE)
_FORMULA_START = re.compile(r"""(^|[;,\t\r\n])([\s"]*)(?=[=+\-@])""")


def _escape_formulas(value: Any) -> Any:
    """Keep text from becoming a formula, whichever separator a spreadsheet splits at."""
    return _FORMULA_START.sub(r"\1\2'", value) if isinstance(value, str) else value


def write_table(rows: Sequence[Mapping[str, Any]], path: Path) -> None:
    """Write `rows`, with a column for each key that any of them has."""
    with path.open("w", newline="", encoding="utf-8-sig", errors="backslashreplace") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(key for row in rows for key in row)))
        writer.writeheader()
        writer.writerows({key: _escape_formulas(value) for key, value in row.items()} for row in rows)


def write_landmarks(fixed_mm: np.ndarray, moving_mm: np.ndarray, path: Path) -> None:
    """Write corresponding points, each of shape (n, 3), in LPS."""
    coordinates = np.hstack([fixed_mm, moving_mm]).round(3).tolist()
    write_table([dict(zip(LANDMARK_COLUMNS, row)) for row in coordinates], path)


def _read_lines(path: Path) -> list[str]:
    try:
        if path.stat().st_size > MAX_LANDMARK_BYTES:
            raise InvalidInputError(f"{path} is larger than {MAX_LANDMARK_BYTES:,} bytes")
        text = path.read_text("utf-8-sig", "replace")
    except OSError as error:
        raise InvalidInputError(f"{path}: {error.strerror}") from None
    return text.replace("\N{MINUS SIGN}", "-").splitlines() or [""]


def _parse_landmark(column_names: Sequence[str], row: Sequence[str]) -> list[float]:
    cells = dict(zip(column_names, row, strict=True))
    coordinates = [float(cells[column].replace(",", ".")) for column in LANDMARK_COLUMNS]
    if not all(abs(coordinate) < _MAX_COORDINATE_MM for coordinate in coordinates):
        raise ValueError("a coordinate is out of range")
    return coordinates


def read_landmarks(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Read the fixed and the moving points, in LPS mm. Raises `InvalidInputError`."""
    lines = _read_lines(path)
    header_index = next((index for index, line in enumerate(lines) if _HEADER_LINE.search(line)), 0)
    reader = csv.reader(lines[header_index:], delimiter=max(",;\t", key=lines[header_index].count))
    column_names = [re.sub(r"[\s-]+", "_", name.strip().lower()) for name in next(reader, [])]
    if any(column_names.count(column) != 1 for column in LANDMARK_COLUMNS):
        columns = ", ".join(LANDMARK_COLUMNS)
        raise InvalidInputError(f"{path} must be UTF-8 text with a header row that names each of {columns} once")
    landmarks = []
    for row in reader:
        if not "".join(row).strip() or _SUMMARY_ROW.fullmatch(row[0]):
            continue
        try:
            landmarks.append(_parse_landmark(column_names, row))
        except ValueError:
            location = f"{path}, line {header_index + reader.line_num}"
            raise InvalidInputError(f"{location}: expected {len(column_names)} cells, with six numbers in mm") from None
    if not landmarks:
        raise InvalidInputError(f"{path} has no landmarks")
    coordinates = np.array(landmarks)
    return coordinates[:, :3], coordinates[:, 3:]
