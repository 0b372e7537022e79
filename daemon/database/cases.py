"""The table `cases`."""

from sqlite3 import Row
from typing import Any, TypedDict, Unpack

from daemon.database.audit import NODE_ACTOR, AuditLog
from daemon.database.connection import Connection
from daemon.domain.case import REPORT_DUE, Case, CaseInputs
from daemon.domain.case_key import CaseKey
from daemon.domain.enums import CaseState
from daemon.domain.errors import CaseNotFoundError
from daemon.domain.identity import normalize_text
from daemon.domain.job import ReleaseScope
from daemon.domain.quality_record import QualityRecord
from daemon.domain.transitions import CaseEvent, get_next_state
from pipeline.core.stage import Stage

_MAX_SEARCH_WORDS = 8
_ALERTING_STATES = (CaseState.HELD, CaseState.FAILED)
# All but `figures`, which is large and read on demand.
_SELECTED_COLUMNS = """id, patient_key, route, slot, state, reason, inputs, parent, version, outcome, release,
    release_note, attempts, folder, cleaned, cleaned_at, report, reviewed_folder, created, updated"""
_COLUMNS_BY_FIELD = {
    "patient_key": "patient_key",
    "key": "slot",
    "state": "state",
    "reason": "reason",
    "inputs": "inputs",
    "version": "version",
    "outcome": "outcome",
    "release_scope": "release",
    "release_note": "release_note",
    "attempt_count": "attempts",
    "directory_name": "folder",
    "files_deleted": "cleaned",
    "files_deleted_time": "cleaned_at",
    "report_status": "report",
    "reviewed_directory_name": "reviewed_folder",
    "quality_json": "figures",
    "updated_time": "updated",
}


class CaseFields(TypedDict, total=False):
    """The attributes of a `Case` that can be updated, other than its state and reason, and its quality record."""

    patient_key: str
    key: CaseKey
    inputs: CaseInputs
    version: int
    outcome: Stage | None
    release_scope: ReleaseScope | None
    release_note: str
    attempt_count: int
    directory_name: str | None
    files_deleted: bool
    files_deleted_time: float
    report_status: str | None
    reviewed_directory_name: str | None
    quality_json: str | None


def _parse_case(row: Row) -> Case:
    return Case(
        id=row["id"],
        patient_key=row["patient_key"],
        route_name=row["route"],
        key=CaseKey.parse(row["slot"]),
        state=CaseState(row["state"]),
        reason=row["reason"],
        inputs=CaseInputs.model_validate_json(row["inputs"]),
        parent_id=row["parent"],
        version=row["version"],
        outcome=Stage(row["outcome"]) if row["outcome"] else None,
        release_scope=ReleaseScope(row["release"]) if row["release"] else None,
        release_note=row["release_note"],
        attempt_count=row["attempts"],
        directory_name=row["folder"],
        files_deleted=bool(row["cleaned"]),
        files_deleted_time=row["cleaned_at"],
        report_status=row["report"],
        reviewed_directory_name=row["reviewed_folder"],
        created_time=row["created"],
        updated_time=row["updated"],
    )


def _serialize_value(value: object) -> object:
    match value:
        case CaseInputs():
            return value.model_dump_json()
        case CaseKey():
            return value.serialize()
        case _:
            return value


class CaseRepository:
    """Stores cases, and audits their changes of state."""

    def __init__(self, connection: Connection, audit: AuditLog) -> None:
        self._connection = connection
        self._audit = audit

    def _select_cases(self, condition: str, *parameters: Any) -> list[Case]:
        rows = self._connection.execute(f"SELECT {_SELECTED_COLUMNS} FROM cases WHERE {condition}", *parameters)
        return [_parse_case(row) for row in rows]

    def get_case(self, case_id: int) -> Case:
        """Return a case, or raise `CaseNotFoundError`."""
        cases = self._select_cases("id = ?", case_id)
        if not cases:
            raise CaseNotFoundError(f"there is no case {case_id}")
        return cases[0]

    def list_by_patient(self, patient_key: str) -> list[Case]:
        """Return the cases of a patient, oldest first."""
        return self._select_cases("patient_key = ? ORDER BY id", patient_key)

    def list_related(self, case: Case) -> list[Case]:
        """Return the current version of `case` and its follow-up cases, oldest first."""
        return self._select_cases("patient_key = ?1 AND ?2 IN (id, parent) ORDER BY id", case.patient_key, case.id)

    def list_by_state(self, *states: CaseState) -> list[Case]:
        """Return the cases in any of `states` whose files have not been deleted, oldest first."""
        placeholders = ", ".join("?" for _ in states)
        return self._select_cases(f"state IN ({placeholders}) AND cleaned = 0 ORDER BY id", *states)

    def list_with_report_due(self) -> list[Case]:
        """Return the cases whose report has yet to be written, oldest first."""
        # A literal, so that SQLite can use the partial index.
        return self._select_cases(f"report = '{REPORT_DUE}' ORDER BY id")

    def search_cases(
        self,
        limit: int,
        state: str | None = None,
        route_name: str | None = None,
        search_text: str = "",
        before_id: int | None = None,
    ) -> list[Case]:
        """Return the newest cases that pass every filter that is not empty.

        Each word of `search_text` must be the ID of the case, or occur in the ID or the name of its patient.
        """
        conditions = ["true"]
        parameters: list[str | int] = []
        for condition, value in (("state = ?", state), ("route = ?", route_name), ("id < ?", before_id)):
            if value:
                conditions.append(condition)
                parameters.append(value)
        words = normalize_text(search_text.replace("^", " ").replace(",", " ")).split()
        for word in words[:_MAX_SEARCH_WORDS]:
            conditions.append(
                """(CAST(id AS TEXT) = ? OR instr(patient_key, ?)
                    OR patient_key IN (SELECT key FROM patients WHERE instr(searchable, ?)))"""
            )
            parameters += [word, word, word]
        return self._select_cases(f"{' AND '.join(conditions)} ORDER BY id DESC LIMIT ?", *parameters, limit)

    def count_by_state(self) -> dict[str, int]:
        """Count the cases in each state that has any."""
        rows = self._connection.execute("SELECT state, count(*) AS case_count FROM cases GROUP BY state")
        return {row["state"]: row["case_count"] for row in rows}

    def get_quality_json(self, case_id: int) -> str:
        """Return the quality record as it was stored, or an empty JSON object before the first result."""
        return self._connection.fetch_value("SELECT figures FROM cases WHERE id = ?", case_id) or "{}"

    def get_quality_record(self, case_id: int) -> QualityRecord[Any]:
        """Return the quality record. Its metrics stay a dict, since only the workflow knows their type."""
        return QualityRecord.model_validate_json(self.get_quality_json(case_id))

    def get_next_version(self, case: Case) -> int:
        """Return one more than the highest version that a destination may hold, even from before a purge."""
        return self._connection.fetch_value(
            """SELECT coalesce(max(version), 0) + 1 FROM cases WHERE slot = ? AND id != ?
               AND EXISTS (SELECT 1 FROM deliveries WHERE case_id = cases.id)""",
            case.key.serialize(),
            case.id,
        )

    def add_case(
        self,
        patient_key: str,
        key: CaseKey,
        inputs: CaseInputs,
        state: CaseState,
        reason: str,
        *,
        parent_id: int | None = None,
        actor: str = NODE_ACTOR,
        alert: bool | None = None,
    ) -> Case:
        """Create and audit a case. By default, one that is held from the start raises an alert."""
        now = self._connection.clock.get_time()
        values = {
            "patient_key": patient_key,
            "route": key.route_name,
            "slot": key.serialize(),
            "state": state,
            "reason": reason,
            "inputs": inputs.model_dump_json(),
            "parent": parent_id,
            "created": now,
            "updated": now,
        }
        with self._connection.transaction():
            self._connection.insert_row("cases", values)
            case_id = self._connection.fetch_value("SELECT last_insert_rowid()")
            is_alert = state == CaseState.HELD if alert is None else alert
            self._audit.record_event(state, reason, case_id, actor=actor, alert=is_alert)
        return self.get_case(case_id)

    def _write_fields(self, case_id: int, **fields: object) -> None:
        assignments = ", ".join(f"{_COLUMNS_BY_FIELD[name]} = ?" for name in fields)
        values = [_serialize_value(value) for value in fields.values()]
        self._connection.execute(f"UPDATE cases SET {assignments} WHERE id = ?", *values, case_id)

    def update_case(self, case: Case, **fields: Unpack[CaseFields]) -> None:
        """Store `fields` without an audit entry. The snapshot `case` and its `updated_time` do not change."""
        self._write_fields(case.id, **fields)

    def set_reason(self, case_id: int, reason: str) -> None:
        """Replace the explanation of the current state, without an audit entry."""
        self._write_fields(case_id, reason=reason)

    def mark_files_deleted(self, case: Case) -> None:
        """Release the files of `case` for deletion. The row remains as the record of the case."""
        now = self._connection.clock.get_time()
        self.update_case(case, files_deleted=True, files_deleted_time=now, report_status=None)

    def apply_event(
        self,
        case: Case,
        event: CaseEvent,
        reason: str,
        *,
        actor: str = NODE_ACTOR,
        alert: bool = False,
        **fields: Unpack[CaseFields],
    ) -> None:
        """Move the case to the state that follows `event`, with `reason` and `fields`. Raises `IllegalTransitionError`.

        A change of state, and every call by a user, is audited; the entry is an alert if the case is now held or
        failed. A new reason for an unchanged state is neither audited nor an alert.
        """
        with self._connection.transaction():
            previous_state = CaseState(self._connection.fetch_value("SELECT state FROM cases WHERE id = ?", case.id))
            state = get_next_state(previous_state, event)
            now = self._connection.clock.get_time()
            self._write_fields(case.id, state=state, reason=reason, updated_time=now, **fields)
            if state != previous_state or actor != NODE_ACTOR:
                self._audit.record_event(state, reason, case.id, actor=actor, alert=alert or state in _ALERTING_STATES)

    def delete_case(self, case: Case) -> None:
        """Delete a waiting case for which the matcher no longer has a candidate."""
        with self._connection.transaction():
            self._connection.execute("DELETE FROM cases WHERE id = ?", case.id)
            self._audit.record_event("dropped", "the series of the case now belong to another case", case.id)
