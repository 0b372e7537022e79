"""Deletion of everything that the node holds about a patient."""

import time
from collections.abc import Sequence

from daemon.cases.queries import JsonObject, list_delivered_groups
from daemon.database.directories import delete_temporary_files
from daemon.database.node_database import NodeDatabase
from daemon.domain.case import Case, CaseInputs
from daemon.domain.errors import InvalidActionError
from daemon.domain.transitions import CaseEvent

# A younger incoming file may be an instance of another patient that is being stored.
_MIN_INCOMING_AGE_SECONDS = 60


def _collect_uids(
    database: NodeDatabase, patient_key: str, series_uids: Sequence[str], cases: Sequence[Case]
) -> set[str]:
    """Return the series and instance UIDs of a patient, including those of series that retention has deleted."""
    uids = set(series_uids)
    for series_uid in series_uids:
        uids.update(database.series.list_instance_uids(series_uid))
    for case in cases:
        uids.update(case.inputs.series_fingerprints)
    for pairing in database.pairings.list_by_patient(patient_key):
        uids.update((pairing.fixed_uid, pairing.moving_uid))
    return uids


def _anonymize_case(database: NodeDatabase, case: Case, user: str) -> None:
    database.outbox.cancel_deliveries(case)
    database.cases.apply_event(
        case,
        CaseEvent.PURGE,
        f"patient purged by {user}",
        actor=user,
        alert=case.outcome is not None,
        patient_key="",
        inputs=CaseInputs.create_empty(),
        quality_json=None,
        release_note="",
    )
    database.cases.mark_files_deleted(case)


def _delete_patient_rows(database: NodeDatabase, patient_key: str, user: str) -> list[Case]:
    """Return the cases that the patient had. No comment is kept, since a comment can name the patient."""
    with database.transaction():
        cases = database.cases.list_by_patient(patient_key)
        series_uids = database.series.list_series_uids(patient_key)
        if not cases and not series_uids:
            raise InvalidActionError("the node holds nothing under this patient ID; if the ID is empty, use --case")
        uids = _collect_uids(database, patient_key, series_uids, cases)
        database.audit.redact_entries([case.id for case in cases], uids)
        for series_uid in series_uids:
            database.series.delete_series(series_uid)
        for case in cases:
            _anonymize_case(database, case, user)
        database.pairings.delete_by_patient(patient_key)
        database.match_queue.remove_patient(patient_key)
        database.audit.record_event("purged", f"{len(series_uids)} series and {len(cases)} cases by {user}", actor=user)
    return cases


def purge_patient(database: NodeDatabase, patient_key: str, user: str) -> list[JsonObject]:
    """Delete the series, results and identifying text of a patient. Return the groups that were already delivered.

    Purged cases have an empty patient key; purging that key finishes a purge that was interrupted. Raises
    `InvalidActionError` for an unknown patient, and `DependencyError` if a file cannot be deleted.
    """
    cases = _delete_patient_rows(database, patient_key, user) if patient_key else []
    try:
        database.directories.delete_unreferenced()
    finally:
        delete_temporary_files(database.cache_directory)
        delete_temporary_files(database.spool_directory, time.time() - _MIN_INCOMING_AGE_SECONDS)
        database.connection.truncate_log()
    return list_delivered_groups(database, cases)
