"""Deletion of data whose retention time has passed. Held, failed and undelivered cases are never deleted."""

from daemon.config.schema import Config
from daemon.database.directories import delete_temporary_files
from daemon.database.node_database import NodeDatabase
from daemon.domain.enums import TERMINAL_STATES
from daemon.services.supervisor import send_heartbeat

_INCOMING_FILE_SECONDS = 3600
_CACHE_FILE_SECONDS = 86400


def _expire_case_files(database: NodeDatabase, cutoff_time: float) -> None:
    """Mark the files of old cases as deleted. The rows remain as the record."""
    for case in database.cases.list_by_state(*TERMINAL_STATES):
        send_heartbeat()
        if case.updated_time >= cutoff_time:
            continue
        with database.transaction():
            related_cases = database.cases.list_related(case)
            is_unchanged = case in related_cases
            if is_unchanged and all(related_case.state in TERMINAL_STATES for related_case in related_cases):
                database.cases.mark_files_deleted(case)


def _is_series_referenced(database: NodeDatabase, patient_key: str, series_uid: str) -> bool:
    return any(
        series_uid in case.inputs.series_fingerprints or series_uid in case.inputs.attachment_series_uids
        for case in database.cases.list_by_patient(patient_key)
        if not case.files_deleted
    )


def _delete_expired_series(database: NodeDatabase, config: Config, now: float) -> None:
    matching_window = max(max(route.inputs.moving.max_interval, route.expiry_time) for route in config.routes)
    usable_cutoff_time = now - matching_window.total_seconds()
    unusable_cutoff_time = now - config.retention.unusable.total_seconds()
    for series_uid, patient_key in database.series.list_expired(usable_cutoff_time, unusable_cutoff_time):
        send_heartbeat()
        with database.transaction():
            is_still_expired = database.series.is_expired(series_uid, usable_cutoff_time, unusable_cutoff_time)
            if is_still_expired and not _is_series_referenced(database, patient_key, series_uid):
                database.series.delete_series(series_uid)


def apply_retention_policy(database: NodeDatabase, config: Config, now: float | None = None) -> None:
    """Delete the expired results, series and temporary files. `now` defaults to the database's clock."""
    if now is None:
        now = database.clock.get_time()
    _expire_case_files(database, now - config.retention.finished.total_seconds())
    _delete_expired_series(database, config, now)
    database.transfers.delete_orphans(now - config.retention.unusable.total_seconds())
    delete_temporary_files(database.spool_directory, now - _INCOMING_FILE_SECONDS)
    delete_temporary_files(database.cache_directory, now - _CACHE_FILE_SECONDS)
    database.directories.delete_unreferenced(on_progress=send_heartbeat)
