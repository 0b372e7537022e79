"""Which actions a user can take on a case. The command line, the console and the API all ask here."""

from enum import StrEnum

from daemon.config.routes import Role
from daemon.database.node_database import NodeDatabase
from daemon.domain.case import Case
from daemon.domain.enums import TERMINAL_STATES, CaseState
from daemon.domain.job import ReleaseScope
from daemon.domain.transitions import CaseEvent, is_legal_event
from pipeline.core.stage import Stage
from pipeline.quality.checks import Verdict


class CaseAction(StrEnum):
    """The actions of users, in display order."""

    PAIR = "pair"
    RELEASE = "release"
    RELEASE_RIGID = "release-rigid"
    RELEASE_DEFORMABLE = "release-deformable"
    RETRY = "retry"
    RESEND = "resend"
    DISCARD = "discard"
    WITHDRAW = "withdraw"


RELEASE_SCOPES = {
    CaseAction.RELEASE: ReleaseScope.ALL,
    CaseAction.RELEASE_RIGID: ReleaseScope.RIGID,
    CaseAction.RELEASE_DEFORMABLE: ReleaseScope.DEFORMABLE,
}
_FIXED_EVENTS = {
    CaseAction.PAIR: CaseEvent.PAIR,
    CaseAction.RESEND: CaseEvent.RESEND,
    CaseAction.DISCARD: CaseEvent.DISCARD,
    CaseAction.WITHDRAW: CaseEvent.WITHDRAW,
}


def get_action_event(database: NodeDatabase, case: Case, action: CaseAction) -> CaseEvent:
    """Return the event that `action` stands for in `case`, whether or not it is legal."""
    if action in _FIXED_EVENTS:
        return _FIXED_EVENTS[action]
    if action is CaseAction.RETRY:
        if case.state in TERMINAL_STATES:
            return CaseEvent.RESTART
        if case.outcome is None:
            return CaseEvent.RETRY
        has_lost_files = case.state == CaseState.FAILED and database.outbox.has_lost_files(case.id)
        return CaseEvent.RESTART if has_lost_files else CaseEvent.RESEND
    if case.is_held_by_matcher or (case.state == CaseState.WAITING and case.inputs.incomplete_uids):
        return CaseEvent.PAIR
    if action is CaseAction.RELEASE_DEFORMABLE and case.state == CaseState.DONE and case.outcome is Stage.RIGID:
        return CaseEvent.RESTART
    return CaseEvent.RELEASE


def _find_restart_obstacle(database: NodeDatabase, case: Case) -> str | None:
    series_uids = case.inputs.series_uids.values()
    if not series_uids or any(database.series.find_patient_key(uid) != case.patient_key for uid in series_uids):
        return "its series have been deleted; send them again"
    if case.parent_id is not None:
        parent = database.cases.get_case(case.parent_id)
        if not parent.is_active or parent.files_deleted:
            return f"the transform of case {parent.id}, which it would use, is no longer in force; retry that case"
    elif case.state == CaseState.SUPERSEDED and case.directory_name is None:
        return "it was never computed; pair its series"
    for other in database.cases.list_by_patient(case.patient_key):
        is_sibling = other.id != case.id and other.key == case.key and other.parent_id == case.parent_id
        if is_sibling and other.is_active and other.outcome is None:
            return f"case {other.id} replaces it, and is {other.state}; let that case finish, or discard it"
    return None


def _find_series_release_obstacle(database: NodeDatabase, case: Case, action: CaseAction) -> str | None:
    if action is not CaseAction.RELEASE:
        return "it was never computed, so there is no stage to choose"
    if case.is_held_by_matcher and case.inputs.has_alternatives:
        return "it has several candidate series; choose two with `regfuse pair`"
    fingerprints = {series.uid: series.fingerprint for series in database.series.list_by_patient(case.patient_key)}
    if not case.inputs.series_fingerprints.items() <= fingerprints.items():
        return "more images have just arrived; review the case again"
    return None


def _find_result_release_obstacle(database: NodeDatabase, case: Case, action: CaseAction) -> str | None:
    quality = database.cases.get_quality_record(case.id)
    if not quality.has_registration:
        return "it has no registration that could be sent"
    if case.files_deleted:
        return "its results have been deleted"
    if case.parent_id is not None:
        return None if action is CaseAction.RELEASE else f"it uses the transform that case {case.parent_id} has sent"
    if action is CaseAction.RELEASE_DEFORMABLE and not quality.has_deformation:
        return "it has no deformable registration"
    if action is CaseAction.RELEASE and quality.gate_verdict == Verdict.HELD and quality.has_failed_deformable_check:
        return "checks of both stages failed; choose the stage to send, with --rigid-only or --deformable"
    return None


def _find_event_obstacle(database: NodeDatabase, case: Case, action: CaseAction, event: CaseEvent) -> str | None:
    if not is_legal_event(case.state, event):
        return f"case {case.id} is {case.state}"
    if event is CaseEvent.RESTART and (obstacle := _find_restart_obstacle(database, case)):
        return obstacle
    if action in RELEASE_SCOPES:
        find_release_obstacle = (
            _find_series_release_obstacle if event is CaseEvent.PAIR else _find_result_release_obstacle
        )
        return find_release_obstacle(database, case, action)
    if action is CaseAction.PAIR and not (case.is_held_by_matcher and Role.MOVING in case.inputs.series_uids):
        return "its series are not in question"
    if action is CaseAction.RETRY and case.is_not_started:
        return "it was never computed; release the case, or pair its series"
    if action is CaseAction.RESEND and case.state != CaseState.DONE:
        return f"case {case.id} is {case.state}; use retry"
    if action is CaseAction.RESEND and case.files_deleted:
        return "its results have been deleted"
    if action is CaseAction.WITHDRAW and case.outcome is None and is_legal_event(case.state, CaseEvent.DISCARD):
        return None if case.state == CaseState.FAILED else "nothing of it was sent; discard it"
    return None


def find_obstacle(database: NodeDatabase, case: Case, action: CaseAction) -> str | None:
    """Return why `action` is not possible for `case`, or None if it is."""
    obstacle = _find_event_obstacle(database, case, action, get_action_event(database, case, action))
    return obstacle and f"{action} is not possible for case {case.id}: {obstacle}"


def _get_release_labels(database: NodeDatabase, case: Case) -> dict[CaseAction, str]:
    """Label one action for each stage that can be sent."""
    if case.is_not_started:
        label = "Accept the incomplete series" if case.inputs.incomplete_uids else "Register these series"
        return {CaseAction.RELEASE: label}
    quality = database.cases.get_quality_record(case.id)
    if case.parent_id is not None or not quality.has_deformation:
        return {CaseAction.RELEASE: "Release"}
    labels = {CaseAction.RELEASE_RIGID: "Release rigid only"}
    if quality.has_failed_deformable_check or case.outcome is Stage.RIGID:
        return labels | {CaseAction.RELEASE_DEFORMABLE: "Release the deformable result"}
    return labels | {CaseAction.RELEASE: "Release all"}


def get_available_actions(database: NodeDatabase, case: Case) -> dict[CaseAction, str]:
    """Return the possible actions for `case` in display order, with their labels. Of equivalent ones, only one."""
    retry_event = get_action_event(database, case, CaseAction.RETRY)
    computation_label = "Compute again" if case.directory_name else "Match again"
    labels = _get_release_labels(database, case) | {
        CaseAction.RETRY: "Retry now" if retry_event is CaseEvent.RESEND else computation_label,
        CaseAction.RESEND: "Send again",
        CaseAction.DISCARD: "Discard",
    }
    if case.inputs.has_alternatives:
        labels[CaseAction.PAIR] = "Register the chosen series"
    if case.outcome is not None:
        labels[CaseAction.WITHDRAW] = "Withdraw"
    return {
        action: labels[action]
        for action in CaseAction
        if action in labels and find_obstacle(database, case, action) is None
    }
