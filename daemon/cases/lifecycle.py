"""The ending of a case together with its deliveries, its follow-ups and the decisions made for it."""

from daemon.config.routes import Role
from daemon.database.audit import NODE_ACTOR
from daemon.database.node_database import NodeDatabase
from daemon.domain.case import Case
from daemon.domain.delivery import format_instance_count
from daemon.domain.enums import DELIVERED_STATES, CaseState
from daemon.domain.transitions import CaseEvent, is_legal_event


def supersede_case(
    database: NodeDatabase, case: Case, reason: str, *, actor: str = NODE_ACTOR, alert: bool = True
) -> None:
    """Send nothing more of `case` and its follow-ups. With `alert`, one that was held or delivered raises an alert."""
    for related_case in database.cases.list_related(case):
        if not is_legal_event(related_case.state, CaseEvent.SUPERSEDE):
            continue
        database.outbox.cancel_deliveries(related_case)
        deliveries = database.outbox.list_deliveries(related_case.id)
        delivered_count = sum(delivery.state in DELIVERED_STATES for delivery in deliveries)
        detail = reason
        if delivered_count:
            instances = format_instance_count(delivered_count)
            detail += f"; {instances} of version {related_case.version} had already been delivered"
        is_alert = alert and (delivered_count > 0 or related_case.state == CaseState.HELD)
        database.cases.apply_event(related_case, CaseEvent.SUPERSEDE, detail, actor=actor, alert=is_alert)


def _revoke_decisions(database: NodeDatabase, case: Case) -> None:
    """Revoke what users chose or confirmed for `case`, unless another active case relies on it."""
    active_inputs = [
        other.inputs.series_uids for other in database.cases.list_by_patient(case.patient_key) if other.is_active
    ]
    series_uids = case.inputs.series_uids
    if Role.MOVING in series_uids and series_uids not in active_inputs:
        database.pairings.revoke_pairing(
            case.patient_key, case.route_name, series_uids[Role.FIXED], series_uids[Role.MOVING]
        )
    for series_uid in series_uids.values():
        if not any(series_uid in other_uids.values() for other_uids in active_inputs):
            database.series.set_released(series_uid, is_released=False)


def reject_case(database: NodeDatabase, case: Case, event: CaseEvent, reason: str, user: str) -> list[Case]:
    """Apply DISCARD or WITHDRAW to `case`, and to each follow-up in which it is legal. Return these cases."""
    rejected_cases = [other for other in database.cases.list_related(case) if is_legal_event(other.state, event)]
    for rejected_case in rejected_cases:
        database.outbox.cancel_deliveries(rejected_case)
        is_alert = event is CaseEvent.WITHDRAW and rejected_case.outcome is not None
        database.cases.apply_event(rejected_case, event, reason, actor=user, alert=is_alert)
    if case.parent_id is None:
        _revoke_decisions(database, case)
    database.match_queue.schedule_matching(case.patient_key)
    return rejected_cases
