"""The rows of text in which the report and the console present a quality record."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from daemon.domain.quality_record import QualityRecord
from pipeline.core.stage import Stage
from pipeline.quality.checks import Bound, CheckResult, CheckSpec

# The words for a positive and a negative translation along each LPS axis.
_DIRECTIONS = (("left", "right"), ("posterior", "anterior"), ("superior", "inferior"))


class MetricRow(NamedTuple):
    """A metric without a tolerance, at the stages for which it was computed."""

    label: str
    values: Mapping[Stage, float]


class CheckRow(NamedTuple):
    """A formatted check. The value of the stage that it does not belong to is empty."""

    label: str
    rigid_value: str
    deformable_value: str
    tolerance: str
    passed: bool


def _format_number(value: float) -> str:
    if abs(value) >= 100:
        return f"{value:.0f}"
    return f"{value:.3g}" if abs(value) >= 0.1 else f"{value:.3f}"


def _format_translation(translation_mm: Sequence[float]) -> str:
    components = zip(translation_mm, _DIRECTIONS)
    return ", ".join(f"{abs(mm):.1f} mm {negative if mm < 0 else positive}" for mm, (positive, negative) in components)


def get_commissioning_status(record: QualityRecord) -> tuple[bool, str]:
    """Return whether the case ran as commissioned, and a sentence that says so."""
    status = record.commissioning
    if status is None:
        return False, "This route has not been commissioned."
    if status.differences:
        return False, f"Differs from the commissioning of {status.date}: {'; '.join(status.differences)}."
    return True, f"Settings, version and model are as commissioned on {status.date}."


def get_summary_rows(record: QualityRecord) -> list[tuple[str, str]]:
    """Return the name and the text of each row that describes the inputs and the transform."""
    rows = []
    for role, series in record.series.items():
        parts = (series.label, series.description, series.study_date, series.dimensions)
        rows.append((role.capitalize(), ", ".join(filter(None, parts))))
    rows.append(("Days between", "unknown" if record.days_between is None else str(record.days_between)))
    if rigid := record.rigid:
        x, y, z = rigid.rotation_vector_degrees
        rows.append(("Translation", f"{_format_translation(rigid.translation_mm)}, from fixed to moving"))
        rows.append(("Rotation", f"{rigid.rotation_degrees:.1f}° ({x:.1f}° about R-L, {y:.1f}° A-P, {z:.1f}° I-S)"))
    if deformation := record.deformation:
        position = ", ".join(f"{mm:.0f}" for mm in deformation.max_displacement_position_mm)
        rows.append(("Deformation", f"maximum {deformation.displacement_mm.max:.1f} mm, at LPS ({position}) mm"))
    software = f"regfuse {record.software_version}, method {record.method}, model {record.model_name or 'none'}"
    return [*rows, ("Software", software)]


def _format_check(check: CheckResult, spec: CheckSpec[Any]) -> CheckRow:
    label = spec.format_label(check.target_name)
    value = _format_number(check.value)
    return CheckRow(
        label=f"{label} ({spec.unit})" if spec.unit else label,
        rigid_value=value if check.stage is Stage.RIGID else "",
        deformable_value=value if check.stage is Stage.DEFORMABLE else "",
        tolerance=f"{'≥' if spec.bound is Bound.MIN else '≤'} {check.tolerance:g}",
        passed=check.passed,
    )


def get_check_rows(record: QualityRecord, specs: Sequence[CheckSpec[Any]]) -> list[CheckRow]:
    """Return a row for each check of `record`, the failed ones first."""
    specs_by_key = {spec.key: spec for spec in specs}
    rows = (_format_check(check, specs_by_key[check.key]) for check in record.checks)
    return sorted(rows, key=lambda row: row.passed)


def format_metric_rows(rows: Iterable[MetricRow]) -> Iterator[tuple[str, ...]]:
    """Yield the label of each row, followed by its value at each stage."""
    for label, values in rows:
        yield label, *(_format_number(values[stage]) if stage in values else "" for stage in Stage)
