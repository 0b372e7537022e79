"""Terminal output. Much of what is printed comes from received files, so none of it is read as markup."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import typer
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

EXIT_FAILURE = 1
EXIT_USAGE = 2
_UNLIMITED_WIDTH = 1_000_000

stdout = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
stderr = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def escape_control_characters(text: object) -> str:
    """Replace each character that could control the terminal, except newline, with a question mark."""
    return "".join(character if character.isprintable() or character == "\n" else "?" for character in str(text))


def print_message(text: object, style: str | None = None) -> None:
    """Print `text` to standard output, with control characters escaped."""
    stdout.print(escape_control_characters(text), style=style)


def print_json(value: Any) -> None:
    """Print `value` as indented JSON."""
    print(json.dumps(value, indent=1))


def _create_table(rows: Sequence[Mapping[str, Any]], columns: Sequence[str]) -> Table:
    cell_rows = [["" if row[key] is None else escape_control_characters(row[key]) for key in columns] for row in rows]
    table = Table(box=None, pad_edge=False)
    for key, column_cells in zip(columns, zip(*cell_rows)):
        longest_word_width = max(cell_len(word) for cell in (key, *column_cells) for word in cell.split(" "))
        table.add_column(Text(key.upper()), min_width=longest_word_width, overflow="fold")
    for row_cells in cell_rows:
        table.add_row(*map(Text, row_cells))
    return table


def print_table(rows: Sequence[Mapping[str, Any]], *columns: str) -> None:
    """Print the values of `rows` under the keys `columns`, or "none" if there are no rows.

    Cells wrap between words to fit a terminal, and not at all in a pipe or file. They are never truncated.
    """
    if not rows:
        print_message("none")
        return
    options = stdout.options if stdout.is_terminal else stdout.options.update_width(_UNLIMITED_WIDTH)
    text = "".join(segment.text for segment in stdout.render(_create_table(rows, columns), options))
    print("\n".join(line.rstrip() for line in text.splitlines()))


def exit_with_error(message: object, exit_status: int = EXIT_FAILURE) -> NoReturn:
    """Print `message` to standard error, and end the command."""
    stderr.print(escape_control_characters(message), style="red")
    raise typer.Exit(exit_status)
