"""Follow-up cases, which map later contours or a later dose through the transform of a delivered case."""

from collections.abc import Mapping, Sequence

from daemon.cases.lifecycle import supersede_case
from daemon.config.routes import Role
from daemon.database.node_database import NodeDatabase
from daemon.domain.candidate import CaseCandidate
from daemon.domain.case import Case, CaseInputs
from daemon.domain.enums import CaseState


def _find_changed_roles(inputs: CaseInputs, previous: CaseInputs, roles: Sequence[str]) -> set[str]:
    """Return the `roles` in which `inputs` have an attachment that `previous` lacks."""
    return {role for role in roles if set(inputs.attachment_digests[role]) - set(previous.attachment_digests[role])}


def _get_arrival_time(candidate: CaseCandidate, role: str, arrival_times: Mapping[str, float]) -> float:
    return max((arrival_times[instance.header.scan_uid] for instance in candidate.attachments[role]), default=0.0)


def reconcile_follow_ups(
    database: NodeDatabase,
    family: Sequence[Case],
    candidate: CaseCandidate,
    *,
    is_newest: bool,
    arrival_times: Mapping[str, float],
) -> None:
    """Give a delivered case a follow-up if its series have attachments that its latest version lacks.

    `family` is the case and its follow-ups, oldest first, and `candidate` has its series. Attachments of the fixed
    series count only if the case `is_newest` among those of its key. `arrival_times` are by series UID.
    """
    parent, *follow_ups = family
    inputs = CaseInputs.from_candidate(candidate)
    roles = list(inputs.attachment_digests) if is_newest else [Role.MOVING.value]
    versions = [parent, *(case for case in follow_ups if case.state != CaseState.SUPERSEDED)]
    latest = versions[-1]
    # A discarded version was not delivered whole, so sending its attachments again asks for it anew.
    resent_roles = {
        role
        for role in roles
        if latest.state == CaseState.DISCARDED
        and role in latest.inputs.changed_roles
        and _get_arrival_time(candidate, role, arrival_times) > latest.updated_time
    }
    if not (resent_roles or _find_changed_roles(inputs, latest.inputs, roles)):
        return
    previous = next(case for case in reversed(versions) if case.outcome is not None)
    changed_roles = resent_roles | _find_changed_roles(inputs, previous.inputs, roles)
    for case in versions:
        if case.is_active and case.outcome is None:
            supersede_case(database, case, "newer contours or a newer dose arrived")
            if case.inputs.is_repetition:
                changed_roles |= set(case.inputs.changed_roles)
    if not changed_roles:
        return
    digests = inputs.attachment_digests
    # What is not mapped now must remain as it was, so that a later comparison still finds it.
    unmapped_digests = {role: previous.inputs.attachment_digests[role] for role in digests if role not in roles}
    update = {"changed_roles": tuple(sorted(changed_roles)), "attachment_digests": digests | unmapped_digests}
    reason = f"contours or a dose arrived after case {parent.id} was computed"
    database.cases.add_case(
        parent.patient_key, parent.key, inputs.model_copy(update=update), CaseState.QUEUED, reason, parent_id=parent.id
    )
