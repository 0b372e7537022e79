"""The results of a batch run, its summary.csv and its exit status."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from daemon.domain.quality_record import QualityRecord
from daemon.reporting.csv_files import write_table
from daemon.workflows.registry import get_workflow
from pipeline.quality.checks import Bound

SUMMARY_FILE = "summary.csv"
_SUMMARY_DECIMALS = 4
_EXIT_PASSED = 0
_EXIT_FAILED = 1
_EXIT_NEEDS_REVIEW = 3


class BatchStatus(StrEnum):
    """The verdict of a case, or the reason that there is none."""

    PASSED = "passed"
    RIGID_ONLY = "rigid only"
    HELD = "held"
    FAILED = "failed"
    SKIPPED = "skipped"  # a series that no case uses, or an input path without DICOM instances
    UNREADABLE = "unreadable"  # a file or a directory


@dataclass(frozen=True, kw_only=True)
class BatchResult:
    """One row of the summary. `subject` is a series pair, an unused series or a path."""

    patient_id: str
    subject: str
    status: BatchStatus
    reason: str
    directory: Path | None = None
    quality: QualityRecord | None = None
    is_resumed: bool = False  # computed by an earlier run

    @property
    def is_case(self) -> bool:
        """Whether the row is about a case, computed or not."""
        return self.status not in (BatchStatus.SKIPPED, BatchStatus.UNREADABLE)


def _get_worst_check_values(quality: QualityRecord) -> dict[str, float]:
    """Return a value for each check key. Of several targets, it is the one nearest to failing."""
    bounds = {spec.key: spec.bound for spec in get_workflow(quality.workflow_name).checks}
    values: dict[str, float] = {}
    for check in quality.checks:
        select_worst = min if bounds.get(check.key) is Bound.MIN else max
        values[check.key] = select_worst(check.value, values.get(check.key, check.value))
    return values


def _get_metric_columns(quality: QualityRecord) -> dict[str, float]:
    columns = {}
    if quality.rigid:
        columns = {f"shift_{axis}_mm": distance for axis, distance in zip("xyz", quality.rigid.translation_mm)}
        columns["rotation_degrees"] = quality.rigid.rotation_degrees
    columns |= _get_worst_check_values(quality)
    return {name: round(value, _SUMMARY_DECIMALS) for name, value in columns.items()}


def _create_summary_row(result: BatchResult) -> dict[str, Any]:
    quality = result.quality
    row: dict[str, Any] = {
        "patient": result.patient_id,
        "subject": result.subject,
        "status": result.status,
        "reason": result.reason,
        "folder": result.directory.name if result.directory else None,
        "outcome": quality.outcome if quality else None,
        "days_between": quality.days_between if quality else None,
    }
    return row | _get_metric_columns(quality) if quality else row


def write_summary(results: Sequence[BatchResult], output_directory: Path) -> None:
    """Write summary.csv, with one row for each result."""
    write_table([_create_summary_row(result) for result in results], output_directory / SUMMARY_FILE)


def get_exit_status(results: Sequence[BatchResult]) -> int:
    """Return 1 if a case failed, an input is unreadable or there is no case, 0 if all passed, and otherwise 3."""
    statuses = {result.status for result in results if result.is_case}
    is_input_unreadable = any(result.status is BatchStatus.UNREADABLE for result in results)
    if not statuses or BatchStatus.FAILED in statuses or is_input_unreadable:
        return _EXIT_FAILED
    return _EXIT_PASSED if statuses == {BatchStatus.PASSED} else _EXIT_NEEDS_REVIEW
