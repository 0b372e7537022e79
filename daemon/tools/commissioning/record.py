"""The commissioning report, as PDF and as JSON."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from daemon.reporting.pdf_page import FAILED_COLOR, PASSED_COLOR, PdfPage, write_pdf
from daemon.tools.commissioning.runs import TrialResult
from daemon.workflows.trials import Measurement
from pipeline.quality.checks import Bound, Verdict

_TITLE = "Commissioning report"
# The left edges of the columns: trial, metric, value, tolerance and result.
_COLUMN_STARTS_MM = (0, 52, 128, 148, 166)
_FULL_WIDTH = (0,)
_PAGE_BREAK_MM = 248  # leaves room for the signature box
_TRIAL_GAP_MM = 1.5
_METHOD = (
    "Each phantom was sent by C-STORE through a node with this route's settings to a mock treatment planning system. "
    "The target registration error (TRE) is measured from the received objects at up to 500 landmarks. The tolerances "
    "of AAPM TG-132 are half a voxel for the rigid TRE, 2 mm mean and 5 mm maximum for the deformable TRE, and 2 mm "
    "for the mean distance to agreement of contours. Other tolerances are specific to this program. "
    "The site's scanners and planning system were not tested."
)
_SIGNATURE_FIELDS = ("Comment:", f"{'Accepted by:':72}{'Date:':40}Signature:")


def format_pass_or_fail(passed: bool) -> str:
    """Return the word for a result. A failure is in upper case, so that it stands out."""
    return "passed" if passed else "FAILED"


def _format_value(measurement: Measurement) -> str:
    return f"{measurement.value:.3f}"


def _format_tolerance(measurement: Measurement) -> str:
    return f"{'≥' if measurement.bound is Bound.MIN else '≤'} {measurement.tolerance:.3g}"


def format_measurement(measurement: Measurement) -> str:
    """Format the name, the value and, in parentheses, the tolerance."""
    return f"{measurement.name} {_format_value(measurement)} ({_format_tolerance(measurement)})"


class _ReportLayout:
    """Lays out tables of trial results, and starts a new page when one is full."""

    def __init__(self, footer: str) -> None:
        self._footer = footer
        self.pages = [PdfPage(_TITLE, footer)]

    @property
    def page(self) -> PdfPage:
        return self.pages[-1]

    def add_row(self, cells: Sequence[str], column_starts_mm: Sequence[float], max_lines: int, **style: Any) -> None:
        if self.page.y_mm > _PAGE_BREAK_MM:
            self.pages.append(PdfPage(f"{_TITLE}, continued", self._footer))
        self.page.add_row(cells, column_starts_mm, max_lines, **style)

    def _add_result_row(self, cells: Sequence[str], passed: bool) -> None:
        color = "black" if passed else FAILED_COLOR
        self.add_row([*cells, format_pass_or_fail(passed)], _COLUMN_STARTS_MM, max_lines=2, color=color)

    def _add_trial(self, result: TrialResult) -> None:
        self.page.y_mm += _TRIAL_GAP_MM
        verdict_cells = [result.name, "verdict", result.verdict, result.expected_verdict]
        self._add_result_row(verdict_cells, result.verdict == result.expected_verdict)
        if result.verdict != Verdict.PASSED:
            self.add_row(["", result.reason], _COLUMN_STARTS_MM[:2], max_lines=8, style="italic")
        for measurement in result.measurements:
            cells = ["", measurement.name, _format_value(measurement), _format_tolerance(measurement)]
            self._add_result_row(cells, measurement.passed)

    def add_table(self, title: str, results: Sequence[TrialResult]) -> None:
        if results:
            self.page.add_heading((title, "Metric", "Value", "Tolerance", "Result"), _COLUMN_STARTS_MM)
        for result in results:
            self._add_trial(result)


def _create_pages(
    route_name: str,
    state: Mapping[str, Any],
    phantom_results: Sequence[TrialResult],
    site_results: Sequence[TrialResult],
) -> list[PdfPage]:
    layout = _ReportLayout(f"regfuse is not a certified medical device. Route {route_name}, {state['date']}.")
    passed_count = sum(result.passed for result in phantom_results)
    summary = (
        f"{passed_count} of {len(phantom_results)} phantom trials were within tolerance. "
        f"Route {route_name}, regfuse {state['version']}, model {state['model'] or 'none'}."
    )
    if passed_count == len(phantom_results):
        layout.page.add_banner("PASSED", summary, PASSED_COLOR)
    else:
        layout.page.add_banner("FAILED", summary, FAILED_COLOR)
    layout.add_row([_METHOD], _FULL_WIDTH, max_lines=6)
    layout.add_table("Phantom trial", phantom_results)
    layout.add_table("Site case (informative)", site_results)
    layout.add_row([""], _FULL_WIDTH, max_lines=1)
    settings = "; ".join(f"{key} {value}" for key, value in state["settings"].items())
    layout.add_row([f"Settings: {settings}"], _FULL_WIDTH, max_lines=10, size=7)
    layout.page.add_signature(_SIGNATURE_FIELDS)
    return layout.pages


def _serialize_measurement(measurement: Measurement) -> dict[str, Any]:
    return {
        "name": measurement.name,
        "value": float(measurement.value),
        "goal": float(measurement.tolerance),
        "at_least": measurement.bound is Bound.MIN,
    }


def _serialize_result(result: TrialResult) -> dict[str, Any]:
    return {
        "name": result.name,
        "verdict": result.verdict,
        "reason": result.reason,
        "measures": [_serialize_measurement(measurement) for measurement in result.measurements],
        "expected": result.expected_verdict,
        "passed": result.passed,
    }


def write_commissioning_record(
    route_name: str,
    state: Mapping[str, Any],
    phantom_results: Sequence[TrialResult],
    site_results: Sequence[TrialResult],
    pdf_path: Path,
) -> None:
    """Write the report to `pdf_path`, and its data to a .json file beside it.

    `state` is from `get_commissioning_state`. Only `phantom_results` decide whether the route passes.
    """
    write_pdf(_create_pages(route_name, state, phantom_results, site_results), pdf_path)
    record = {
        "route": route_name,
        "passed": all(result.passed for result in phantom_results),
        **state,
        "phantoms": [_serialize_result(result) for result in phantom_results],
        "site": [_serialize_result(result) for result in site_results],
    }
    pdf_path.with_suffix(".json").write_text(json.dumps(record, indent=1))
