"""Cases, deliveries and audit entries as JSON data, for the command line, the console and the API."""

import json
from collections import Counter
from collections.abc import Iterable
from datetime import datetime
from typing import Any

from daemon.cases.action_rules import get_available_actions
from daemon.database.node_database import NodeDatabase
from daemon.domain.case import Case
from daemon.domain.enums import DELIVERED_STATES, CaseState
from daemon.domain.identity import find_series_identity_conflict
from daemon.domain.job import read_progress
from daemon.domain.series import SeriesRecord

type JsonObject = dict[str, Any]


def format_local_time(timestamp: float) -> str:
    """Format a Unix time as ISO 8601 in the local time zone."""
    return datetime.fromtimestamp(timestamp).astimezone().isoformat(timespec="seconds")


def get_case_summary(database: NodeDatabase, case: Case) -> JsonObject:
    """Describe a case for a list. The reason of a running case is the current step of its worker."""
    patient_id, patient_name = database.series.get_patient_id_and_name(case.patient_key)
    reason = case.reason
    if case.state == CaseState.RUNNING and case.directory_name:
        reason = read_progress(database.results_directory / case.directory_name)
    return {
        "id": case.id,
        "patient": patient_id,
        "name": patient_name,
        "route": case.route_name,
        "series": " to ".join(reversed(case.inputs.labels.values())),
        "state": case.state,
        "reason": reason,
        "outcome": case.outcome,
        "version": case.version,
        "updated": format_local_time(case.updated_time),
        "destinations": database.outbox.count_deliveries(case.id),
        "report": case.report_status,
        "revision": case.revision,
    }


def list_delivery_groups(database: NodeDatabase, case_id: int) -> list[JsonObject]:
    """Count the deliveries of a case that agree in destination, output, series, state and detail."""
    counts = Counter(
        (delivery.destination, delivery.output, delivery.series_instance_uid, delivery.state, delivery.detail)
        for delivery in database.outbox.list_deliveries(case_id)
    )
    return [
        {
            "destination": destination,
            "output": output,
            "series_uid": series_uid,
            "state": state,
            "detail": detail,
            "objects": count,
        }
        for (destination, output, series_uid, state, detail), count in counts.items()
    ]


def list_delivered_groups(database: NodeDatabase, cases: Iterable[Case]) -> list[JsonObject]:
    """Return the delivery groups of `cases` that reached their destination, each with the ID of its case."""
    return [
        {"case": case.id} | group
        for case in cases
        for group in list_delivery_groups(database, case.id)
        if group["state"] in DELIVERED_STATES
    ]


def list_audit_entries(database: NodeDatabase, case_id: int | None, limit: int = 1000) -> list[JsonObject]:
    """Return the newest audit entries, of one case or of all, in chronological order."""
    return [
        {
            "at": format_local_time(entry.timestamp),
            "actor": entry.actor,
            "event": entry.event,
            "case_id": entry.case_id,
            "detail": entry.detail,
        }
        for entry in database.audit.list_entries(case_id, limit)
    ]


def _describe_input_series(series: SeriesRecord) -> JsonObject:
    header = series.header
    return {
        "uid": series.uid,
        "label": series.label,
        "description": header.series_description,
        "images": len(series.instances),
        "date": str(header.study_date or ""),
        "patient": header.patient.model_dump(),
    }


def get_case_details(database: NodeDatabase, case_id: int) -> JsonObject:
    """Describe a case in full. Raises `CaseNotFoundError`.

    `has_identity_conflict` is true if the matcher holds the case and its series differ in the patient's identity,
    so that a release or a manual pairing needs a confirmation.
    """
    case = database.cases.get_case(case_id)
    patient_series = database.series.list_by_patient(case.patient_key)
    input_series = [series for series in patient_series if series.uid in case.inputs.series_fingerprints]
    conflict = find_series_identity_conflict(input_series)
    result_directory = None
    if case.directory_name and not case.files_deleted:
        result_directory = str(database.results_directory / case.directory_name)
    return get_case_summary(database, case) | {
        "inputs": [_describe_input_series(series) for series in input_series],
        "has_identity_conflict": case.is_held_by_matcher and conflict is not None,
        "actions": list(get_available_actions(database, case)),
        "folder": result_directory,
        "deliveries": list_delivery_groups(database, case_id),
        "quality": json.loads(database.cases.get_quality_json(case_id)),
        "history": list_audit_entries(database, case_id),
    }


def list_unused_series(database: NodeDatabase, limit: int = 200) -> list[JsonObject]:
    """Describe the newest series that belong to no case, each with the reason."""
    return [
        {
            "uid": series.uid,
            "from": ", ".join(series.senders),
            "received": format_local_time(series.last_received),
            "reason": series.reason,
            "patient": series.tags.get("PatientID", ""),
            "name": series.tags.get("PatientName", ""),
            "modality": series.tags.get("Modality", ""),
            "description": series.tags.get("SeriesDescription", ""),
        }
        for series in database.series.list_unused(limit)
    ]
