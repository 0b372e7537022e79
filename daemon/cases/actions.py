"""The execution of a user's actions on cases."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Unpack

from daemon.cases.action_rules import RELEASE_SCOPES, CaseAction, find_obstacle, get_action_event
from daemon.cases.choices import create_candidate, list_matched_uids, record_choice
from daemon.cases.lifecycle import reject_case, supersede_case
from daemon.cases.queries import JsonObject, list_delivered_groups
from daemon.cases.renames import report_stranded_cases
from daemon.config.routes import Role, Route
from daemon.config.schema import Config
from daemon.database.audit import quote_comment
from daemon.database.cases import CaseFields
from daemon.database.config_names import NameKind
from daemon.database.node_database import NodeDatabase
from daemon.domain.candidate import CaseCandidate
from daemon.domain.case import Case, CaseInputs
from daemon.domain.enums import CaseState
from daemon.domain.errors import InvalidActionError
from daemon.domain.identity import find_series_identity_conflict
from daemon.domain.job import ReleaseScope
from daemon.domain.transitions import CaseEvent

_ACTIONS_BY_SCOPE = {scope: action for action, scope in RELEASE_SCOPES.items()}


class CaseActions:
    """Executes actions for one user, and audits each under the user's name with their comment.

    A method that raises `CaseNotFoundError` or `InvalidActionError` has changed nothing.
    """

    def __init__(self, database: NodeDatabase, config: Config, user: str, comment: str = "") -> None:
        self._database = database
        self._cases = database.cases
        self._outbox = database.outbox
        self._config = config
        self._user = user
        self._attribution = f"by {user}: {quote_comment(comment)}" if comment else f"by {user}"

    @contextmanager
    def _begin_action(self, case_id: int, action: CaseAction) -> Iterator[tuple[Case, CaseEvent]]:
        with self._database.transaction():
            case = self._cases.get_case(case_id)
            if obstacle := find_obstacle(self._database, case, action):
                raise InvalidActionError(obstacle)
            yield case, get_action_event(self._database, case, action)

    def _apply_event(self, case: Case, event: CaseEvent, participle: str, **fields: Unpack[CaseFields]) -> None:
        self._cases.apply_event(case, event, f"{participle} {self._attribution}", actor=self._user, **fields)
        self._database.match_queue.schedule_matching(case.patient_key)

    def _select_route(self, route_name: str | None) -> Route:
        routes = self._config.routes
        route = self._config.get_route(route_name) if route_name else routes[0]
        if route is None or (route_name is None and len(routes) > 1):
            raise InvalidActionError(f"name one of the routes: {', '.join(other.name for other in routes)}")
        return route

    def _create_own_candidate(self, case: Case) -> CaseCandidate:
        route = self._config.get_route(case.route_name)
        if route is None:
            raise InvalidActionError(f'the config lacks the route "{case.route_name}"; see `regfuse redirect`')
        series_by_uid = {series.uid: series for series in self._database.series.list_by_patient(case.patient_key)}
        series_uids = case.inputs.series_uids
        return create_candidate(route, series_by_uid, series_uids[Role.FIXED], series_uids[Role.MOVING])

    def _choose_own_series(self, case: Case) -> CaseInputs:
        """Make the matcher keep the series of a computed case. Return its inputs with the images of today."""
        if case.parent_id is not None or case.directory_name is None:
            return case.inputs
        candidate = self._create_own_candidate(case)
        record_choice(self._database, case.patient_key, candidate, list_matched_uids(self._database, case.patient_key))
        is_unchanged = candidate.fingerprint == case.inputs.fingerprint
        return case.inputs if is_unchanged else CaseInputs.from_candidate(candidate)

    def _supersede_same_series(self, case: Case, reason: str) -> None:
        """Supersede the other active cases that register the series of `case`."""
        for other in self._cases.list_by_patient(case.patient_key):
            is_primary = other.is_active and other.parent_id is None
            if is_primary and other.id != case.id and other.pair == case.pair:
                supersede_case(self._database, other, f"{reason} {self._attribution}", actor=self._user)

    def _restart_case(self, case: Case, participle: str) -> Case:
        """Add a case with the same series, whose results get new UIDs."""
        inputs = self._choose_own_series(case)
        is_ready = case.parent_id is not None or (case.directory_name is not None and inputs == case.inputs)
        if case.parent_id is not None:
            inputs = inputs.model_copy(update={"is_repetition": True})
        new_case = self._cases.add_case(
            case.patient_key,
            case.key,
            inputs,
            CaseState.QUEUED if is_ready else CaseState.WAITING,
            f"case {case.id} {participle} {self._attribution}",
            parent_id=case.parent_id,
            actor=self._user,
        )
        if case.parent_id is not None:
            supersede_case(self._database, case, f"{participle} {self._attribution}", actor=self._user)
        elif case.directory_name is not None:
            self._supersede_same_series(new_case, participle)
        self._database.match_queue.schedule_matching(case.patient_key)
        return new_case

    def _requeue_deliveries(self, case: Case, *, include_delivered: bool) -> None:
        self._outbox.requeue_deliveries(case, include_delivered=include_delivered)
        self._apply_event(case, CaseEvent.RESEND, "sent again")
        self._outbox.finalize_case_delivery(case.id)
        report_stranded_cases(self._database, self._config, NameKind.PEER)

    def resend_case(self, case_id: int) -> None:
        """Send every instance of a delivered case once more, under the same UIDs."""
        with self._begin_action(case_id, CaseAction.RESEND) as (case, _):
            self._requeue_deliveries(case, include_delivered=True)

    def retry_case(self, case_id: int) -> int:
        """Send what was not delivered, or else compute the case again. Return the ID of the case that continues."""
        with self._begin_action(case_id, CaseAction.RETRY) as (case, event):
            if event is CaseEvent.RESTART:
                return self._restart_case(case, "computed again" if case.directory_name else "matched again").id
            if event is CaseEvent.RESEND:
                self._requeue_deliveries(case, include_delivered=False)
            else:
                self._choose_own_series(case)
                self._apply_event(case, event, "retried", attempt_count=0)
            return case_id

    def _release_series(self, case: Case, confirm_identity: bool) -> None:
        """Accept what the reason of `case` names: incomplete series and, if it is held, the pairing."""
        for series_uid in case.inputs.incomplete_uids:
            self._database.series.set_released(series_uid, is_released=True)
        if case.state == CaseState.HELD:
            known_uids = list_matched_uids(self._database, case.patient_key)
            self._record_pairing(
                case.patient_key, self._create_own_candidate(case), known_uids, confirm_identity, case.id
            )
        inputs = case.inputs.model_copy(update={"incomplete_uids": ()})
        self._apply_event(case, CaseEvent.PAIR, "released", inputs=inputs)

    def release_case(
        self, case_id: int, scope: ReleaseScope = ReleaseScope.ALL, *, confirm_identity: bool = False
    ) -> int:
        """Send a held result, or register series that the matcher held; the gate then still applies.

        Return the ID of the case that continues: the field of a delivered rigid result is sent by a new case.
        """
        with self._begin_action(case_id, _ACTIONS_BY_SCOPE[scope]) as (case, event):
            if event is CaseEvent.PAIR:
                self._release_series(case, confirm_identity)
                return case_id
            if event is CaseEvent.RESTART:
                released_case = self._restart_case(case, "released with its deformable result")
            else:
                released_case = case
                self._choose_own_series(case)
                self._apply_event(case, event, "released", attempt_count=0)
            self._cases.update_case(
                released_case,
                release_scope=scope,
                release_note=f"released {self._attribution}",
                reviewed_directory_name=case.directory_name,
            )
            return released_case.id

    def _record_pairing(
        self,
        patient_key: str,
        candidate: CaseCandidate,
        known_uids: set[str],
        confirm_identity: bool,
        case_id: int | None,
    ) -> None:
        assert candidate.moving is not None
        conflict = find_series_identity_conflict(candidate.image_series)
        pairings = self._database.pairings.list_by_patient(patient_key)
        if conflict and not confirm_identity and not any(other.confirms_identity(candidate) for other in pairings):
            raise InvalidActionError(
                f"identity conflict: {conflict}; if the series are of one person, confirm that (--confirm-identity)"
            )
        record_choice(self._database, patient_key, candidate, known_uids, is_identity_confirmed=conflict is not None)
        confirmation = ", identity confirmed," if conflict else ""
        detail = f"series {candidate.moving.uid} paired with {candidate.fixed.uid}{confirmation} {self._attribution}"
        self._database.audit.record_event("paired", detail, case_id, actor=self._user)

    def _open_paired_case(self, patient_key: str, candidate: CaseCandidate) -> None:
        """Give the pair a case that has yet to start, unless the newest case of its key has these images."""
        cases = [
            case
            for case in self._cases.list_by_patient(patient_key)
            if case.key == candidate.key and case.is_active and case.parent_id is None
        ]
        inputs = CaseInputs.from_candidate(candidate)
        if cases and cases[-1].inputs.fingerprint == candidate.fingerprint and not cases[-1].files_deleted:
            return
        if cases and cases[-1].is_not_started:
            self._apply_event(cases[-1], CaseEvent.PAIR, "paired", inputs=inputs)
            paired_case = self._cases.get_case(cases[-1].id)
        else:
            reason = f"paired {self._attribution}"
            paired_case = self._cases.add_case(
                patient_key, candidate.key, inputs, CaseState.WAITING, reason, actor=self._user
            )
        self._supersede_same_series(paired_case, "paired again")

    def pair_series(
        self,
        fixed_uid: str,
        moving_uid: str,
        route_name: str | None,
        *,
        confirm_identity: bool = False,
        case_id: int | None = None,
    ) -> None:
        """Choose two series over all others that the patient has now.

        `route_name` may be None if there is only one route. `case_id` only links the audit entry to a case.
        """
        route = self._select_route(route_name)
        with self._database.transaction():
            patient_key = self._database.series.find_patient_key(fixed_uid) or ""
            series_by_uid = {series.uid: series for series in self._database.series.list_by_patient(patient_key)}
            candidate = create_candidate(route, series_by_uid, fixed_uid, moving_uid)
            self._record_pairing(patient_key, candidate, set(series_by_uid), confirm_identity, case_id)
            self._open_paired_case(patient_key, candidate)

    def discard_case(self, case_id: int) -> None:
        """End a case that is not done, with its unfinished follow-ups, and send nothing more of them."""
        with self._begin_action(case_id, CaseAction.DISCARD) as (case, event):
            reject_case(self._database, case, event, f"discarded {self._attribution}", self._user)

    def withdraw_case(self, case_id: int) -> list[JsonObject]:
        """Stop a case and its follow-ups. Return the delivered groups, which a user must remove at the destination."""
        with self._begin_action(case_id, CaseAction.WITHDRAW) as (case, event):
            withdrawn_cases = reject_case(self._database, case, event, f"withdrawn {self._attribution}", self._user)
            return list_delivered_groups(self._database, withdrawn_cases)
