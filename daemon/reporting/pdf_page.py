"""A4 pages of text, tables and images, in any script for which the machine has a font."""

import textwrap
import unicodedata
from collections.abc import Sequence
from functools import cache
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import font_manager, ft2font
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from matplotlib.image import BboxImage
from matplotlib.patches import Rectangle
from matplotlib.transforms import Bbox, TransformedBbox

WIDTH_MM = 210
HEIGHT_MM = 297
MARGIN_MM = 14
LINE_HEIGHT_MM = 4.1
PASSED_COLOR = "#17692f"
WARNING_COLOR = "#9a5b00"
FAILED_COLOR = "#b3261e"
_TEXT_WIDTH_MM = WIDTH_MM - 2 * MARGIN_MM
_DEFAULT_FONT_FAMILY = "DejaVu Sans"  # ships with matplotlib
_CHARACTER_WIDTH_MM = 1.72
_MM_PER_INCH = 25.4
_SIGNATURE_LINE_MM = 7.0


@cache
def _load_default_font() -> ft2font.FT2Font:
    return ft2font.FT2Font(font_manager.findfont(_DEFAULT_FONT_FAMILY))


@cache
def _list_system_fonts() -> list[str]:
    """List the font files, regular sans-serif ones first."""
    paths = font_manager.findSystemFonts()
    return sorted(paths, key=lambda path: ("Regular" not in path, "Sans" not in path, len(path), path))


@cache
def _register_font(path: str) -> str:
    font_manager.fontManager.addfont(path)
    return ft2font.FT2Font(path).family_name


@cache
def _find_font_family(character: str) -> str | None:
    if _load_default_font().get_char_index(ord(character)):
        return _DEFAULT_FONT_FAMILY
    for path in _list_system_fonts():
        font = ft2font.FT2Font(path)
        if font.scalable and font.get_char_index(ord(character)):
            return _register_font(path)
    return None


def _escape_character(character: str) -> str:
    """Replace a character that no font has by its code point, so that it is never dropped."""
    if unicodedata.category(character) == "Cc":
        return " "
    return character if _find_font_family(character) else f"[U+{ord(character):04X}]"


def _wrap_text(text: str, width_mm: float, max_lines: int) -> list[str]:
    wide_fraction = sum(unicodedata.east_asian_width(character) in "WF" for character in text) / max(len(text), 1)
    width = int(width_mm / _CHARACTER_WIDTH_MM / (1 + wide_fraction))
    return textwrap.wrap(text, width, max_lines=max_lines, placeholder=" …") or [""]


def _to_figure_bounds(x_mm: float, y_mm: float, width_mm: float, height_mm: float) -> tuple[float, float, float, float]:
    return x_mm / WIDTH_MM, 1 - (y_mm + height_mm) / HEIGHT_MM, width_mm / WIDTH_MM, height_mm / HEIGHT_MM


class PdfPage:
    """One page. Positions are in mm from its top left corner, and rows are added at `y_mm`."""

    def __init__(self, title: str, footer: str) -> None:
        self.figure = Figure((WIDTH_MM / _MM_PER_INCH, HEIGHT_MM / _MM_PER_INCH))
        self.y_mm = MARGIN_MM + 7.0
        self.draw_text(MARGIN_MM, MARGIN_MM + 2, title, size=13, weight="bold")
        self.draw_text(MARGIN_MM, HEIGHT_MM - 9, _wrap_text(footer, 220, 1)[0], size=6.5, color="#555555")

    def draw_text(self, x_mm: float, y_mm: float, text: str, size: float = 8, **style: Any) -> None:
        """Draw one line of `text`, literally, with its baseline at `y_mm`."""
        text = "".join(map(_escape_character, text))
        families = list(dict.fromkeys([_DEFAULT_FONT_FAMILY, *filter(None, map(_find_font_family, text))]))
        x, y, _, _ = _to_figure_bounds(x_mm, y_mm, 0, 0)
        self.figure.text(x, y, text, size=size, family=families, parse_math=False, **style)

    def draw_image(self, pixels: np.ndarray, x_mm: float, y_mm: float, width_mm: float, height_mm: float) -> None:
        """Draw RGB or RGBA `pixels` without interpolation."""
        bounds = Bbox.from_bounds(*_to_figure_bounds(x_mm, y_mm, width_mm, height_mm))
        box = TransformedBbox(bounds, self.figure.transFigure)
        self.figure.add_artist(BboxImage(box, data=pixels, interpolation="none"))

    def _draw_box(self, height_mm: float, **style: Any) -> None:
        x, y, width, height = _to_figure_bounds(MARGIN_MM - 2, self.y_mm, _TEXT_WIDTH_MM + 4, height_mm)
        self.figure.add_artist(Rectangle((x, y), width, height, zorder=0, linewidth=0.6, **style))

    def add_banner(self, headline: str, reason: str, color: str) -> None:
        """Add a colored box with a verdict and its reason."""
        lines = _wrap_text(reason, _TEXT_WIDTH_MM, 7)
        self._draw_box(10.5 + LINE_HEIGHT_MM * len(lines), color=color)
        self.draw_text(MARGIN_MM, self.y_mm + 7, headline, size=14, weight="bold", color="white")
        self.y_mm += 8
        for line in lines:
            self.add_row([line], [0], color="white")
        self.y_mm += 4

    def add_row(self, cells: Sequence[str], starts_mm: Sequence[float], max_lines: int = 1, **style: Any) -> None:
        """Add a table row whose columns begin at `starts_mm` from the left margin."""
        ends_mm = [*starts_mm[1:], _TEXT_WIDTH_MM]
        columns = [_wrap_text(cell, end - start, max_lines) for cell, start, end in zip(cells, starts_mm, ends_mm)]
        for start_mm, lines in zip(starts_mm, columns):
            for line_number, line in enumerate(filter(None, lines), 1):
                self.draw_text(MARGIN_MM + start_mm, self.y_mm + line_number * LINE_HEIGHT_MM, line, **style)
        self.y_mm += LINE_HEIGHT_MM * max(map(len, columns))

    def add_heading(self, cells: Sequence[str], starts_mm: Sequence[float]) -> None:
        """Add the header row of a table."""
        self.y_mm += 3
        self._draw_box(LINE_HEIGHT_MM + 1.2, color="#e8ebee")
        self.add_row(cells, starts_mm, weight="bold")
        self.y_mm += 1

    def add_signature(self, lines: Sequence[str]) -> None:
        """Add a box at the bottom of the page for a person to fill in."""
        self.y_mm = HEIGHT_MM - 18 - _SIGNATURE_LINE_MM * len(lines)
        self._draw_box(_SIGNATURE_LINE_MM * len(lines) + 3, fill=False, edgecolor="#555555")
        for line_number, line in enumerate(lines, 1):
            self.draw_text(MARGIN_MM, self.y_mm + _SIGNATURE_LINE_MM * line_number - 1, line)


def write_pdf(pages: Sequence[PdfPage], path: Path) -> bytes:
    """Write `pages` to `path`, and return the content of the file."""
    buffer = BytesIO()
    with PdfPages(buffer, metadata={"Creator": "regfuse"}) as document:
        for page in pages:
            document.savefig(page.figure)
    path.write_bytes(buffer.getvalue())
    return buffer.getvalue()
