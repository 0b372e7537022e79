"""The attachments and the state of one pair of series."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from daemon.config.routes import Role
from daemon.domain.candidate import DOSE_ROLE, CaseCandidate
from daemon.domain.enums import CaseState
from daemon.domain.identity import find_identity_conflict, find_series_identity_conflict
from daemon.domain.series import Instance, SeriesRecord
from daemon.matching.completeness import find_incomplete_series, get_missing_input_reason
from daemon.matching.series_index import SeriesIndex


def add_attachments(candidate: CaseCandidate, index: SeriesIndex, is_identity_confirmed: bool) -> CaseCandidate:
    """Attach the structure sets and the dose, except those whose patient identity conflicts.

    A confirmation covers only the identities that the image series have.
    """
    confirmed_patients = [
        patient for series in candidate.image_series for patient in series.patients if is_identity_confirmed
    ]
    notes = []

    def filter_by_identity(series: SeriesRecord, instances: Sequence[Instance]) -> Iterator[Instance]:
        for instance in instances:
            patient = instance.header.patient
            conflict = find_identity_conflict([patient, *series.patients])
            is_confirmed = any(
                patient == other or not find_identity_conflict([patient, other]) for other in confirmed_patients
            )
            if conflict and not is_confirmed:
                notes.append(f"an {instance.header.modality[:16]} on {series.label} was excluded: {conflict}")
            else:
                yield instance

    attachments: dict[str, tuple[Instance, ...]] = {}
    for role in Role:
        series = candidate.get_series(role)
        structure_sets = filter_by_identity(series, index.get_structure_sets(series)) if series else ()
        attachments[role.value] = tuple(structure_sets)
    doses = index.get_newest_dose(candidate.fixed) if candidate.route.uses_dose else []
    attachments[DOSE_ROLE] = tuple(filter_by_identity(candidate.fixed, doses))
    return replace(candidate, attachments=attachments, notes=tuple(notes))


def _wait_for_arrivals(candidate: CaseCandidate, now: float, is_receiving: bool) -> CaseCandidate | None:
    """Return `candidate` as waiting if more of its instances may still arrive, or else None."""
    # An ultrasound volume is a single instance, so it is complete on arrival.
    sliced_series = [series for series in candidate.image_series if not series.header.is_enhanced_us_volume]
    waiting = replace(candidate, state=CaseState.WAITING, is_settling=True)
    is_arriving = any(series.is_arriving for series in sliced_series)
    if is_arriving or (is_receiving and not candidate.route.is_high_priority):
        return replace(waiting, reason="a peer is still sending instances of the patient")
    quiet_seconds = candidate.route.quiet_time.total_seconds()
    ready_time = max(series.last_received for series in sliced_series) + quiet_seconds
    if now < ready_time:
        return replace(waiting, reason=f"waiting for {quiet_seconds:g} s without a new slice", ready_time=ready_time)
    return None


def assign_state(
    candidate: CaseCandidate, now: float, *, is_receiving: bool, is_identity_confirmed: bool
) -> CaseCandidate:
    """Make `candidate` wait for its inputs, or hold it for what only a user can resolve. Otherwise it stays queued."""
    incomplete_reasons = {}
    notes = list(candidate.notes)
    for series, reason in find_incomplete_series(candidate).items():
        if series.is_released and series.stack:
            notes.append(f"{reason}; a user released the series as it is")
        else:
            incomplete_reasons[series] = reason
    problems = list(incomplete_reasons.values())
    conflict = None if is_identity_confirmed else find_series_identity_conflict(candidate.image_series)
    if conflict:
        problems.append(f"identity conflict: {conflict}")
    candidate = replace(candidate, notes=tuple(notes), input_problem="; ".join(problems))

    missing_reason = get_missing_input_reason(candidate)
    if missing_reason or not all(series.stack for series in incomplete_reasons):
        reason = next(iter(incomplete_reasons.values()), str(missing_reason))
        return replace(candidate, state=CaseState.WAITING, reason=reason)
    candidate = replace(candidate, incomplete_uids=tuple(series.uid for series in incomplete_reasons))
    if any(series.transfer_problem is None for series in incomplete_reasons):  # only a structure set says so
        return replace(candidate, state=CaseState.WAITING, reason="; ".join(incomplete_reasons.values()))
    is_disputed = conflict is not None and any(series.has_other_patient_id for series in candidate.image_series)
    if not is_disputed and (waiting := _wait_for_arrivals(candidate, now, is_receiving)):
        return replace(waiting, incomplete_uids=())
    if incomplete_reasons:
        problems.append("send the series again, or release the case")
    return replace(candidate, state=CaseState.HELD, reason="; ".join(problems)) if problems else candidate
