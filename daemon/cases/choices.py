"""The record of a user's choice of two series."""

from collections.abc import Collection, Mapping

from daemon.config.routes import ImageInput, Route
from daemon.database.node_database import NodeDatabase
from daemon.domain.candidate import CaseCandidate, Pairing
from daemon.domain.errors import InvalidActionError
from daemon.domain.series import SeriesRecord


def _require_usable_series(series: SeriesRecord, image_input: ImageInput) -> None:
    if series.rejection_reason:
        raise InvalidActionError(f"{series.label} cannot be used: {series.rejection_reason}")
    if series.header.modality != image_input.modality:
        raise InvalidActionError(f"{series.label} cannot be used: the modality is not {image_input.modality}")


def create_candidate(
    route: Route, series_by_uid: Mapping[str, SeriesRecord], fixed_uid: str, moving_uid: str
) -> CaseCandidate:
    """Pair two series, without attachments. Raises `InvalidActionError` if `route` cannot register them."""
    if fixed_uid == moving_uid or fixed_uid not in series_by_uid or moving_uid not in series_by_uid:
        raise InvalidActionError("the UIDs must be those of two different series stored under one patient ID")
    _require_usable_series(series_by_uid[fixed_uid], route.inputs.fixed)
    _require_usable_series(series_by_uid[moving_uid], route.inputs.moving)
    return CaseCandidate(route, series_by_uid[fixed_uid], series_by_uid[moving_uid])


def list_matched_uids(database: NodeDatabase, patient_key: str) -> set[str]:
    """Return the series that a user can have seen in a case or among the unused series."""
    cases = database.cases.list_by_patient(patient_key)
    case_uids = {series_uid for case in cases for series_uid in case.inputs.series_fingerprints}
    return case_uids | set(database.series.list_unused_uids(patient_key))


def record_choice(
    database: NodeDatabase,
    patient_key: str,
    candidate: CaseCandidate,
    known_uids: Collection[str],
    *,
    is_identity_confirmed: bool = False,
) -> None:
    """Make the matcher prefer the series of `candidate` to the others in `known_uids`, and schedule a match.

    An earlier confirmation of the identity is kept while it still covers the series.
    """
    assert candidate.moving is not None
    pairings = database.pairings.list_by_patient(patient_key)
    chosen_uids = {series.uid for series in candidate.image_series}
    pairing = Pairing(
        route_name=candidate.route.name,
        fixed_uid=candidate.fixed.uid,
        frame_of_reference_uid=candidate.fixed.header.frame_of_reference_uid,
        moving_uid=candidate.moving.uid,
        is_manual=True,
        is_identity_confirmed=is_identity_confirmed or any(other.confirms_identity(candidate) for other in pairings),
        known_instance_counts={
            series.uid: len(series.instances)
            for series in database.series.list_by_patient(patient_key)
            if series.uid in known_uids or series.uid in chosen_uids
        },
    )
    database.pairings.add_pairing(patient_key, pairing)
    database.match_queue.schedule_matching(patient_key)
