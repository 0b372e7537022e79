"""The report of a case: a page of metrics and a page of images."""

from collections.abc import Sequence
from typing import Any

from daemon.domain.quality_record import QualityRecord
from daemon.reporting.pdf_page import FAILED_COLOR, LINE_HEIGHT_MM, PASSED_COLOR, WARNING_COLOR, PdfPage
from daemon.reporting.report_images import create_images_page
from daemon.reporting.report_tables import (
    MetricRow,
    format_metric_rows,
    get_check_rows,
    get_commissioning_status,
    get_summary_rows,
)
from dicom_io.readers.headers import Patient
from pipeline.quality.checks import CheckSpec, Verdict
from pipeline.visualization.case_view import CaseView

_TABLE_COLUMNS_MM = (0, 114, 129, 150, 169)
_SUMMARY_COLUMNS_MM = (0, 28)
_LAST_ROW_MM = 252
_MIN_METRIC_TABLE_MM = 24
_RESERVED_NOTE_LINES = 6
_SIGNATURE_LINES = (
    "Accuracy level (AAPM TG-132):   ☐ 0 whole scan    ☐ 1 local    "
    "☐ 2 usable, with risk    ☐ 3 diagnosis only    ☐ 4 not usable",
    "Comment:",
    f"{'Reviewed by:':72}{'Date:':40}Signature:",
)

type _TableRow = tuple[Sequence[str], str]  # the cells and their color


def _get_headline(record: QualityRecord) -> tuple[str, str]:
    """Return the text and the color of the banner."""
    if record.verdict is Verdict.HELD:
        is_held_by_gate = record.gate_verdict is Verdict.HELD and not record.is_overridden
        return ("HELD", FAILED_COLOR) if is_held_by_gate else ("WAITS FOR REVIEW", WARNING_COLOR)
    is_rigid_only = record.verdict is Verdict.RIGID_ONLY
    if record.is_overridden:
        return "RELEASED BY A PERSON, RIGID ONLY" if is_rigid_only else "RELEASED BY A PERSON", WARNING_COLOR
    return ("RIGID ONLY", WARNING_COLOR) if is_rigid_only else ("PASSED", PASSED_COLOR)


def _add_table(page: PdfPage, headings: Sequence[str], rows: Sequence[_TableRow], bottom_mm: float) -> None:
    """Add the rows that fit above `bottom_mm`, and the number of the others."""
    starts_mm = _TABLE_COLUMNS_MM[: len(headings)]
    max_lines = 2 if len(headings) == 1 else 1
    if rows:
        page.add_heading(headings, starts_mm)
    for index, (cells, color) in enumerate(rows):
        if page.y_mm + 2 * LINE_HEIGHT_MM > bottom_mm and index < len(rows) - 1:
            page.add_row([f"and {len(rows) - index} more, in the console and in quality.json"], [0], style="italic")
            return
        page.add_row(cells, starts_mm, max_lines, color=color)


def _add_summary(page: PdfPage, record: QualityRecord, patient: Patient) -> None:
    # Each script of a name has its own row, so that a right-to-left one cannot reorder another.
    for index, name in enumerate(filter(None, patient.name.replace("^", " ").split("="))):
        page.add_row(["" if index else "Patient", name], _SUMMARY_COLUMNS_MM, 2)
    identification = f"{patient.id}, born {patient.birth_date}" if patient.birth_date else patient.id
    for row in (("Patient ID", identification), *get_summary_rows(record)):
        page.add_row(row, _SUMMARY_COLUMNS_MM, 2)
    is_as_commissioned, sentence = get_commissioning_status(record)
    color = "black" if is_as_commissioned else FAILED_COLOR
    page.add_row(["Commissioning", sentence], _SUMMARY_COLUMNS_MM, 4, color=color)


def _add_tables(
    page: PdfPage, record: QualityRecord, specs: Sequence[CheckSpec[Any]], metric_rows: Sequence[MetricRow]
) -> None:
    bottom_mm: float = _LAST_ROW_MM
    if record.notes:
        bottom_mm -= 6 + LINE_HEIGHT_MM * min(len(record.notes), _RESERVED_NOTE_LINES)
    check_rows: list[_TableRow] = []
    for row in get_check_rows(record, specs):
        cells = [row.label, row.rigid_value, row.deformable_value, row.tolerance, "passed" if row.passed else "FAILED"]
        check_rows.append((cells, "black" if row.passed else FAILED_COLOR))
    _add_table(page, ("Check", "Rigid", "Deformable", "Tolerance", ""), check_rows, bottom_mm - _MIN_METRIC_TABLE_MM)
    formatted_rows = [(cells, "black") for cells in format_metric_rows(metric_rows)]
    _add_table(page, ("Metrics without a tolerance", "Before", "Rigid", "Deformable"), formatted_rows, bottom_mm)
    _add_table(page, ("Notes",), [([note], "black") for note in record.notes], _LAST_ROW_MM)


def create_report_pages(
    record: QualityRecord,
    specs: Sequence[CheckSpec[Any]],
    metric_rows: Sequence[MetricRow],
    patient: Patient,
    view: CaseView | None,
) -> list[PdfPage]:
    """Create the pages of a report. A case without a registration has no `view`, and so only the first page."""
    footer = f"regfuse is not a certified medical device. Computed {record.computed_at}. Patient ID {patient.id}"
    page = PdfPage("Registration report", footer)
    headline, color = _get_headline(record)
    reason = record.reason or ""
    page.add_banner(headline, reason[:1].upper() + reason[1:], color)
    _add_summary(page, record, patient)
    _add_tables(page, record, specs, metric_rows)
    page.add_signature(_SIGNATURE_LINES)
    return [page, create_images_page(record, view, footer)] if view else [page]
