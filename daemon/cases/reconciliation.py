"""Reconciliation of a patient's cases with their own inputs, and with the candidates of the matcher."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from daemon.cases.follow_ups import reconcile_follow_ups
from daemon.cases.lifecycle import supersede_case
from daemon.config.routes import Route
from daemon.database.match_queue import MATCH_INTERVAL_SECONDS
from daemon.database.node_database import NodeDatabase
from daemon.domain.candidate import CaseCandidate, MatchResult
from daemon.domain.case import Case, CaseInputs
from daemon.domain.case_key import CaseKey
from daemon.domain.enums import CaseState
from daemon.domain.series import SeriesRecord
from daemon.domain.transitions import CaseEvent
from daemon.matching.matcher import match_series

# A waiting case is matched this long after its expiry time, so that the time has certainly passed.
_EXPIRY_MARGIN_SECONDS = 0.01
_RESENT_REASON = "the input series were sent again"
_EVENTS_BY_CANDIDATE_STATE = {
    CaseState.WAITING: CaseEvent.WAIT,
    CaseState.HELD: CaseEvent.HOLD,
    CaseState.QUEUED: CaseEvent.QUEUE,
}


def _is_compared_with_own_inputs(case: Case) -> bool:
    return case.is_active and case.parent_id is None and not (case.is_not_started or case.files_deleted)


class _Reconciler:
    """Applies one result of the matcher to the cases of one patient."""

    def __init__(
        self, database: NodeDatabase, patient_key: str, patient_series: Sequence[SeriesRecord], now: float
    ) -> None:
        self._database = database
        self._cases = database.cases
        self._patient_key = patient_key
        self._series_by_uid = {series.uid: series for series in patient_series}
        self._now = now
        self._alerted_keys: set[CaseKey] = set()  # whose replacement needs no alert of its own
        self._withdrawn_ids: dict[str, int] = {}  # by fingerprint

    def supersede_invalid_cases(self, cases: Sequence[Case], result: MatchResult) -> None:
        """Supersede the started cases whose images have changed, or have proved incomplete or of another patient."""
        for case in filter(_is_compared_with_own_inputs, cases):
            changed_series = [
                self._series_by_uid[uid]
                for uid, fingerprint in case.inputs.series_fingerprints.items()
                if uid in self._series_by_uid and self._series_by_uid[uid].fingerprint != fingerprint
            ]
            own_candidate = result.candidates_by_pair.get(case.pair)
            if changed_series:
                supersede_case(self._database, case, f"more images of {changed_series[0].label} arrived")
            elif own_candidate and own_candidate.input_problem:
                is_alerted = any(series.has_other_patient_id for series in own_candidate.image_series)
                supersede_case(self._database, case, own_candidate.input_problem, alert=not is_alerted)
                if is_alerted:
                    self._alerted_keys.add(case.key)

    def _update_unstarted_case(self, candidate: CaseCandidate, case: Case | None) -> None:
        """Give `case` the state and the inputs of `candidate`, or create the case."""
        inputs = CaseInputs.from_candidate(candidate)
        if candidate.state == CaseState.WAITING:
            start_time = max(candidate.last_received, case.created_time if case else 0.0)
            expiry_time = start_time + candidate.route.expiry_time.total_seconds()
            if self._now > expiry_time:
                if case:
                    reason = f"the time limit has passed: {candidate.reason}"
                    self._cases.apply_event(case, CaseEvent.EXPIRE, reason, alert=candidate.moving is not None)
                return
            due_time = candidate.ready_time or expiry_time + _EXPIRY_MARGIN_SECONDS
            self._database.match_queue.schedule_matching(self._patient_key, due_time)
        if case is None:
            alert = False if candidate.key in self._alerted_keys else None
            key = candidate.key
            self._cases.add_case(self._patient_key, key, inputs, candidate.state, candidate.reason, alert=alert)
            return
        is_ready = candidate.state == CaseState.QUEUED or (candidate.is_settling and not candidate.input_problem)
        if is_ready and case.state == CaseState.QUEUED and case.inputs.fingerprint == candidate.fingerprint:
            if case.release_scope is None and case.inputs != inputs:  # after a review, attachments get a follow-up
                self._cases.update_case(case, inputs=inputs)
        elif case.state != candidate.state or case.reason != candidate.reason or case.inputs != inputs:
            # A change of the reason alone, such as new wording after an upgrade, raises no alert.
            self._cases.apply_event(
                case,
                _EVENTS_BY_CANDIDATE_STATE[candidate.state],
                candidate.reason,
                inputs=inputs,
                key=candidate.key,
                attempt_count=0,
                directory_name=None,
                report_status=None,
                quality_json=None,
                release_scope=None,
                release_note="",
                reviewed_directory_name=None,
            )

    def _reuse_started_case(self, candidate: CaseCandidate, case: Case) -> bool:
        """Let `case`, which has the images of `candidate`, stand for it. Return False if a new case is needed.

        Sending the images again retries a failed delivery, and replaces a case that failed, was discarded, or whose
        files were deleted. Only a user can restart a withdrawn case.
        """
        if case.state == CaseState.WITHDRAWN:
            return True
        if case.files_deleted:
            attachment_times = (self._series_by_uid[uid].last_received for uid in candidate.attachment_series_uids)
            return max([candidate.last_received, *attachment_times]) <= case.files_deleted_time
        if candidate.last_received <= case.updated_time or case.state not in (CaseState.FAILED, CaseState.DISCARDED):
            return True
        if case.state == CaseState.DISCARDED:
            return False
        if case.outcome is None:
            supersede_case(self._database, case, _RESENT_REASON)
            return False
        if candidate.state == CaseState.QUEUED:
            self._database.outbox.requeue_deliveries(case)
            self._cases.apply_event(case, CaseEvent.RESEND, _RESENT_REASON)
        elif candidate.ready_time:
            self._database.match_queue.schedule_matching(self._patient_key, candidate.ready_time)
        return True

    def _apply_candidate(
        self, candidate: CaseCandidate, started_cases: Sequence[Case], unstarted_by_key: dict[CaseKey, Case]
    ) -> None:
        """`started_cases` have the key of `candidate`. The case that is updated is removed from `unstarted_by_key`."""
        key = candidate.key
        identical_cases = [case for case in started_cases if case.inputs.fingerprint == candidate.fingerprint]
        is_continued = key in unstarted_by_key and unstarted_by_key[key].inputs.fingerprint == candidate.fingerprint
        if not is_continued:
            if identical_cases and self._reuse_started_case(candidate, identical_cases[-1]):
                return
            # When retention deletes the series of a case, the older series that the case outranked stay unused.
            is_outranked = any(
                case.files_deleted and case.outcome and candidate.last_received < case.created_time
                for case in started_cases
            )
            if is_outranked and not identical_cases:
                return
        for case in started_cases:
            if case.is_active and case.outcome is None and case not in identical_cases:
                supersede_case(self._database, case, "other series replace the inputs of the case")
        withdrawn_id = self._withdrawn_ids.get(candidate.fingerprint)
        if withdrawn_id and candidate.state == CaseState.QUEUED and not candidate.is_manual:
            reason = f"case {withdrawn_id}, of the same series, was withdrawn"
            candidate = replace(candidate, state=CaseState.HELD, reason=reason)
        # The case that waited for any moving series becomes the case of the first one that arrives.
        unstarted_case = unstarted_by_key.pop(key, None) or unstarted_by_key.pop(key.remove_moving_key(), None)
        self._update_unstarted_case(candidate, unstarted_case)

    def _end_unmatched_case(self, case: Case) -> None:
        if case.state == CaseState.WAITING:
            self._cases.delete_case(case)
        else:
            self._cases.apply_event(case, CaseEvent.SUPERSEDE, "the matcher no longer pairs these series")

    def apply_candidates(self, candidates: Sequence[CaseCandidate], route_names: Collection[str]) -> None:
        """Create or update a case for each candidate, and end the unstarted cases that have none.

        The cases of a route that is not among `route_names` remain as they are until a user redirects them.
        """
        unstarted_by_key: dict[CaseKey, Case] = {}
        started_by_key: dict[CaseKey, list[Case]] = defaultdict(list)
        for case in self._cases.list_by_patient(self._patient_key):
            if case.parent_id is not None or case.state in (CaseState.SUPERSEDED, CaseState.EXPIRED):
                continue
            if case.state == CaseState.WITHDRAWN:
                self._withdrawn_ids[case.inputs.fingerprint] = case.id
            if not case.is_not_started:
                started_by_key[case.key].append(case)
            elif case.route_name in route_names:
                if case.key in unstarted_by_key:  # a redirect has merged two routes
                    self._end_unmatched_case(unstarted_by_key[case.key])
                unstarted_by_key[case.key] = case
        for candidate in candidates:
            self._apply_candidate(candidate, started_by_key[candidate.key], unstarted_by_key)
        for case in unstarted_by_key.values():
            self._end_unmatched_case(case)

    def update_follow_ups(self, result: MatchResult) -> None:
        """Compare the attachments of each case that has results with those that its series have now."""
        families: dict[int, list[Case]] = defaultdict(list)
        newest_ids: dict[CaseKey, int] = {}
        for case in self._cases.list_by_patient(self._patient_key):
            families[case.parent_id or case.id].append(case)
            if case.is_active and case.parent_id is None and case.outcome is not None:
                newest_ids[case.key] = case.id
        arrival_times = {uid: series.last_received for uid, series in self._series_by_uid.items()}
        for family in families.values():
            parent = family[0]
            if parent.outcome is None or not _is_compared_with_own_inputs(parent):
                continue
            candidate = result.candidates_by_pair.get(parent.pair)
            if candidate is None or candidate.route.preprocesses_contours:
                continue
            if candidate.ready_time:
                self._database.match_queue.schedule_matching(self._patient_key, candidate.ready_time)
            if not candidate.is_settling:
                is_newest = newest_ids[parent.key] == parent.id
                reconcile_follow_ups(
                    self._database, family, candidate, is_newest=is_newest, arrival_times=arrival_times
                )


def _record_series_usage(database: NodeDatabase, patient_key: str, result: MatchResult) -> None:
    """Store for each series that is in no case why it is not."""
    used_uids = {
        series_uid
        for case in database.cases.list_by_patient(patient_key)
        for series_uid in (*case.inputs.series_fingerprints, *case.inputs.attachment_series_uids)
    }
    for series_uid in result.used_uids - used_uids:
        result.selection_reasons[series_uid] = ["not used: the case that it would belong to is held or has ended"]
    result.used_uids = used_uids
    database.series.record_usage(result)


def match_patient(
    database: NodeDatabase,
    routes: Sequence[Route],
    patient_key: str,
    is_receiving: Callable[[], bool] = lambda: False,
    get_open_transfer_ids: Callable[[], Collection[str]] = tuple,
) -> MatchResult:
    """Match the series of a patient and reconcile the cases, in one transaction so that no instance arrives between.

    `is_receiving` tells whether a peer is still sending instances of the patient. Both functions are called in the
    transaction.
    """
    now = database.clock.get_time()
    with database.transaction():
        patient_series = database.series.list_by_patient(patient_key, get_open_transfer_ids())
        is_peer_sending = is_receiving() or any(series.is_arriving for series in patient_series)
        pairings = database.pairings.list_by_patient(patient_key)
        cases = database.cases.list_by_patient(patient_key)
        own_pairs = {case.pair for case in cases if _is_compared_with_own_inputs(case)}
        result = match_series(patient_series, routes, now, pairings, is_peer_sending, own_pairs)
        database.match_queue.remove_patient(patient_key)
        reconciler = _Reconciler(database, patient_key, patient_series, now)
        reconciler.supersede_invalid_cases(cases, result)
        reconciler.apply_candidates(result.candidates, {route.name for route in routes})
        reconciler.update_follow_ups(result)
        _record_series_usage(database, patient_key, result)
        if is_peer_sending:
            database.match_queue.schedule_matching(patient_key, now + MATCH_INTERVAL_SECONDS)
            result.retrieve_requests.clear()
    return result
