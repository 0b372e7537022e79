"""The verdict of a job and the stage that it sends, from the gate, the parent's result and a person's release."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from daemon.config.routes import Role
from daemon.domain.job import FollowUpJob, Job, Release, ReleaseJob, ReleaseScope
from daemon.domain.quality_record import QualityRecord
from pipeline.core.errors import InvalidInputError
from pipeline.core.stage import Stage
from pipeline.quality.checks import CheckResult, GateResult, Verdict, format_failures, has_failed_check

# A target whose check gives the parent's value, within this rounding error, is the one that the parent judged.
_UNCHANGED_VALUE_TOLERANCE = 1e-4


@dataclass(frozen=True, kw_only=True)
class Decision:
    """What a job sends, and why."""

    verdict: Verdict
    reason: str
    checks: tuple[CheckResult, ...] = ()
    gate_verdict: Verdict  # before any review
    is_overridden: bool = False
    stage: Stage = Stage.RIGID  # for a held case, the one that `ReleaseScope.ALL` sends
    available_stage: Stage = Stage.RIGID  # the one that `ReleaseScope.DEFORMABLE` sends


def _decide_registration(gate: GateResult, job: Job, last_stage: Stage, reviewed: QualityRecord | None) -> Decision:
    is_field_rejected = job.route.gate.enabled and has_failed_check(gate.checks, Stage.DEFORMABLE)
    # The reviewer saw a rejected field, even if the tolerances have been widened since.
    was_field_rejected = reviewed is not None and reviewed.has_failed_deformable_check
    return Decision(
        verdict=gate.verdict,
        reason=gate.reason,
        checks=gate.checks,
        gate_verdict=gate.verdict,
        stage=Stage.RIGID if is_field_rejected or was_field_rejected else last_stage,
        available_stage=last_stage,
    )


def _contains_check(checks: Sequence[CheckResult], check: CheckResult) -> bool:
    return any(
        other.key == check.key
        and other.target_name == check.target_name
        and math.isclose(other.value, check.value, abs_tol=_UNCHANGED_VALUE_TOLERANCE)
        for other in checks
    )


def _decide_follow_up(gate: GateResult, job: FollowUpJob, parent: QualityRecord) -> Decision:
    """Inherit the parent's decision, and judge only the effect of the field that was sent on new targets."""
    if parent.outcome is None or parent.verdict is None:
        raise InvalidInputError(f"the parent result {job.parent.directory.name} has no transform that was sent")
    inherited = Decision(
        verdict=parent.verdict,
        reason=parent.reason or "",
        checks=tuple(parent.checks),
        gate_verdict=parent.gate_verdict,
        is_overridden=parent.is_overridden,
        stage=parent.outcome,
        available_stage=parent.outcome,
    )
    if parent.outcome is Stage.RIGID or job.parent.changed_roles.isdisjoint(Role):
        return inherited

    target_checks = [check for check in gate.checks if check.target_name is not None]
    new_checks = [check for check in target_checks if not _contains_check(parent.checks, check)]
    # A failed check explains the inherited verdict, so it stays even if its target was redrawn or deleted.
    kept_checks = [
        check
        for check in parent.checks
        if check.target_name is None or not check.passed or _contains_check(target_checks, check)
    ]
    decision = replace(inherited, checks=(*kept_checks, *new_checks))
    failures = format_failures(new_checks)
    if not failures:
        return decision
    reason = f"the transform that was sent is out of tolerance at a target: {failures}"
    reason += f"; result of its registration: {inherited.reason}"
    if not job.route.gate.enabled:
        return replace(decision, reason=f"the quality gate is disabled; its result: {reason}")
    # A release keeps the stage, since the contours must fit the images that were sent.
    return replace(decision, verdict=Verdict.HELD, reason=reason, gate_verdict=Verdict.HELD, is_overridden=False)


def _apply_release(decision: Decision, release: Release) -> Decision:
    stages = {
        ReleaseScope.ALL: decision.stage,
        ReleaseScope.RIGID: Stage.RIGID,
        ReleaseScope.DEFORMABLE: decision.available_stage,
    }
    stage = stages[release.scope]
    is_field_withheld = stage is not decision.available_stage or decision.verdict is Verdict.RIGID_ONLY
    is_rigid_only = stage is Stage.RIGID and (is_field_withheld or release.scope is ReleaseScope.RIGID)
    verdict = Verdict.RIGID_ONLY if is_rigid_only else Verdict.PASSED
    return replace(
        decision,
        verdict=verdict,
        reason=f"{release.note or 'released'}; result of the quality gate: {decision.reason}",
        is_overridden=decision.is_overridden or verdict is not decision.verdict,
        stage=stage,
    )


def decide_result(gate: GateResult, job: Job, last_stage: Stage, previous: QualityRecord | None) -> Decision:
    """Decide what `job` sends of a registration that ends at `last_stage`.

    `previous` is the record of the parent (follow-up) or of the reviewed result (release).
    """
    if isinstance(job, FollowUpJob):
        assert previous is not None
        decision = _decide_follow_up(gate, job, previous)
    else:
        decision = _decide_registration(gate, job, last_stage, previous)
    if isinstance(job, ReleaseJob | FollowUpJob) and job.release:
        return _apply_release(decision, job.release)
    if job.requires_review and decision.verdict is not Verdict.HELD:
        return replace(decision, verdict=Verdict.HELD, reason=f"this route requires a review; {decision.reason}")
    return decision
