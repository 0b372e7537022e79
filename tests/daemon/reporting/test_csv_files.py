"""Tables for spreadsheets, and landmarks as spreadsheets save them."""

import csv

import numpy as np
import pytest

from daemon.reporting.csv_files import read_landmarks, write_table
from pipeline.core.errors import InvalidInputError

PLAIN_CSV = "fixed_x,fixed_y,fixed_z,moving_x,moving_y,moving_z\n1.5,-2,3,4,5,6.25\n"


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@A1", " =1", "\t=1", "a;=1", 'a;"=1', "a\n=1"])
def test_no_cell_is_a_formula_at_any_separator(tmp_path, text):
    write_table([{"text": text, "number": -1.5}], tmp_path / "table.csv")
    lines = (tmp_path / "table.csv").read_text("utf-8-sig").splitlines()
    cells = [
        cell.strip(' \t"') for separator in ",;\t" for row in csv.reader(lines, delimiter=separator) for cell in row
    ]
    assert {cell for cell in cells if cell.startswith(tuple("=+-@"))} == {"-1.5"}


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + PLAIN_CSV.replace("\n", "\r\n") + ",,,,,\r\n",
        PLAIN_CSV.replace(",", ";").replace(".", ","),
        PLAIN_CSV.replace(",", "\t").upper().replace("_", " "),
        "Case 7, by two observers\n\n" + PLAIN_CSV.replace("-", "\N{MINUS SIGN}"),
        "name," + PLAIN_CSV.replace("\n1", "\nnasion,1") + "Total,1.5,-2,3,4,5,6.25",
        'name, moving_x, moving_y, moving_z, fixed_x, fixed_y, fixed_z\n"eye, left", 4, 5, 6.25, 1.5, -2, 3',
    ],
)
def test_landmarks_are_read_as_spreadsheets_save_them(tmp_path, text):
    (tmp_path / "landmarks.csv").write_text(text, newline="")
    assert np.hstack(read_landmarks(tmp_path / "landmarks.csv")).tolist() == [[1.5, -2, 3, 4, 5, 6.25]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (PLAIN_CSV.replace(".", ",").encode(), "line 2"),
        (PLAIN_CSV.replace("-2", "nan").encode(), "line 2"),
        (PLAIN_CSV.encode("utf-16"), "UTF-8"),
        (b"1,2,3,4,5,6", "header row"),
        (b"", "header row"),
        (PLAIN_CSV.split()[0].encode(), "no landmarks"),
    ],
)
def test_ambiguous_landmarks_are_refused_with_the_cause(tmp_path, content, message):
    (tmp_path / "landmarks.csv").write_bytes(content)
    with pytest.raises(InvalidInputError, match=message):
        read_landmarks(tmp_path / "landmarks.csv")
