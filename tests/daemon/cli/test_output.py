"""Tables of received text, in a pipe and in a terminal."""

import pytest
from rich.console import Console

from daemon.cli import output

UID = "1.2." + "3" * 60
REASON = " ".join(["word"] * 100)


@pytest.fixture
def print_rows(monkeypatch, capsys):
    def print_rows(rows, *, is_terminal):
        monkeypatch.setattr(output, "stdout", Console(width=40, force_terminal=is_terminal))
        output.print_table(rows, *rows[0])
        return capsys.readouterr().out.splitlines()

    return print_rows


def test_a_pipe_gets_each_row_on_one_line(print_rows):
    lines = print_rows([{"uid": UID, "reason": REASON}, {"uid": "1.2", "reason": None}], is_terminal=False)
    assert lines == [f"{'UID':64}  REASON", f"{UID}  {REASON}", "1.2"]


def test_a_narrow_terminal_wraps_between_words_and_loses_none(print_rows):
    lines = print_rows([{"uid": UID, "reason": REASON}], is_terminal=True)
    assert len(lines) > 2
    assert " ".join(lines).split() == ["UID", "REASON", UID, *REASON.split()]


@pytest.mark.parametrize("is_terminal", [False, True])
def test_markup_is_printed_literally_and_control_characters_are_replaced(print_rows, is_terminal):
    lines = print_rows([{"name": "[red]A[/b] :smile: \x1b[2J"}], is_terminal=is_terminal)
    assert lines == ["NAME", "[red]A[/b] :smile: ?[2J"]
