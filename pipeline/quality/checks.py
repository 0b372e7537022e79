"""The quality gate: checks compare metrics with tolerances, and their results decide what may be sent."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, create_model

from pipeline.core.stage import Stage


class Bound(StrEnum):
    """The side on which a tolerance limits its metric."""

    MIN = "min"
    MAX = "max"

    def is_satisfied(self, value: float, tolerance: float) -> bool:
        """Return whether `value` is on the permitted side of `tolerance`. NaN is not."""
        return bool(value >= tolerance if self is Bound.MIN else value <= tolerance)


class Verdict(StrEnum):
    """What may be sent of a registration."""

    PASSED = "passed"
    RIGID_ONLY = "rigid only"
    HELD = "held"


class StoredModel(BaseModel):
    """A part of `quality.json`. An alias is the stored key of its field."""

    model_config = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True, ser_json_inf_nan="constants")


@dataclass(frozen=True, kw_only=True)
class CheckSpec[MetricsT]:
    """The definition of one check, from which its config key, report row and failure message are derived.

    `get_value` returns None if the check does not apply, or a value for each target by name.
    A failure at the rigid stage holds the case; one at the deformable stage leaves the rigid result.
    """

    key: str  # under `gate` in the config, and `limit_name` in quality.json
    label: str  # the metric, starting with a capital letter
    unit: str = ""
    bound: Bound
    default: float
    stage: Stage
    get_value: Callable[[MetricsT], float | Mapping[str, float] | None]
    message: str | Callable[[float], str]  # what a failure suggests, which may depend on the value

    def format_label(self, target_name: str | None) -> str:
        """Return the label with the name of the target, if the check has one."""
        return self.label if target_name is None else f'{self.label} of "{target_name}"'


class CheckResult(StoredModel):
    """The outcome of one check, for one target if the check is made for each."""

    key: str = Field(alias="limit_name")
    value: float
    tolerance: float = Field(alias="limit")
    stage: Stage = Field(alias="step")
    failure_message: str = Field(alias="complaint")
    passed: bool
    target_name: str | None = Field(None, alias="target")


class Tolerances(BaseModel):
    """The `gate` section of a route. `create_tolerances_model` adds a field for each check."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False)

    enabled: bool = True
    """If false, every result is sent, whatever its metrics."""


@dataclass(frozen=True)
class GateResult:
    """A verdict, with its reason and the checks that led to it."""

    verdict: Verdict
    reason: str
    checks: tuple[CheckResult, ...] = ()


def create_tolerances_model(name: str, specs: Sequence[CheckSpec[Any]]) -> type[Tolerances]:
    """Create the config model that has one tolerance for each of `specs`.

    Assign it to `name` in the calling module, where pickle looks for it when a route is sent to a worker.
    """
    fields: dict[str, Any] = {}
    for spec in specs:
        consequence = "The case is held" if spec.stage is Stage.RIGID else "Only the rigid result is sent"
        side = "below" if spec.bound is Bound.MIN else "above"
        unit = f" ({spec.unit})" if spec.unit else ""
        description = f"{spec.label}{unit}. {consequence} {side} this value."
        fields[spec.key] = (NonNegativeFloat, Field(spec.default, description=description))
    return create_model(name, __base__=Tolerances, __module__=sys._getframe(1).f_globals["__name__"], **fields)


def _evaluate_check[MetricsT](spec: CheckSpec[MetricsT], metrics: MetricsT, tolerance: float) -> Iterator[CheckResult]:
    measured = spec.get_value(metrics)
    if measured is None:
        return
    for target_name, value in measured.items() if isinstance(measured, Mapping) else [(None, measured)]:
        quantity = f"{value:.3g} {spec.unit}".strip()
        message = spec.message if isinstance(spec.message, str) else spec.message(value)
        label = spec.format_label(target_name)
        yield CheckResult(
            key=spec.key,
            value=value,
            tolerance=tolerance,
            stage=spec.stage,
            failure_message=f"{label} is {quantity} ({spec.key}: {tolerance:g}): {message}",
            passed=spec.bound.is_satisfied(value, tolerance),
            target_name=target_name,
        )


def format_failures(checks: Sequence[CheckResult]) -> str:
    """Join the messages of the failed `checks`. Return an empty string if all passed."""
    return "; ".join(check.failure_message for check in checks if not check.passed)


def has_failed_check(checks: Sequence[CheckResult], stage: Stage) -> bool:
    """Return whether any of `checks` failed at `stage`."""
    return any(check.stage is stage and not check.passed for check in checks)


def evaluate_checks[MetricsT](
    specs: Sequence[CheckSpec[MetricsT]], metrics: MetricsT, tolerances: Tolerances
) -> GateResult:
    """Compare `metrics` with `tolerances`, and return the verdict. Its reason lists every failed check."""
    checks = tuple(check for spec in specs for check in _evaluate_check(spec, metrics, getattr(tolerances, spec.key)))
    stage_reasons = [
        f"the {stage} registration is out of tolerance: "
        + format_failures([check for check in checks if check.stage is stage])
        for stage in Stage
        if has_failed_check(checks, stage)
    ]
    reason = "; ".join(stage_reasons) or "all checks passed"
    if not tolerances.enabled:
        return GateResult(Verdict.PASSED, f"the quality gate is disabled; its result: {reason}", checks)
    if has_failed_check(checks, Stage.RIGID):
        return GateResult(Verdict.HELD, reason, checks)
    return GateResult(Verdict.RIGID_ONLY if stage_reasons else Verdict.PASSED, reason, checks)
