"""The record of received instances that contradict the stored series."""

from daemon.database.audit import AuditLog
from daemon.database.cases import CaseRepository
from daemon.database.match_queue import MatchQueue
from daemon.database.pairings import PairingRepository
from daemon.database.series import SeriesRepository
from daemon.domain.identity import find_identity_conflict, get_patient_key
from dicom_io.readers.headers import Header


class ConflictRecorder:
    """Raises one alert for a conflict, however many instances show it. Call its methods in a transaction."""

    def __init__(
        self,
        audit: AuditLog,
        series: SeriesRepository,
        cases: CaseRepository,
        pairings: PairingRepository,
        match_queue: MatchQueue,
    ) -> None:
        self._audit = audit
        self._series = series
        self._cases = cases
        self._pairings = pairings
        self._match_queue = match_queue

    def _record_event(self, patient_key: str, series_uid: str, detail: str, *, alert: bool) -> None:
        cases = [
            case
            for case in self._cases.list_by_patient(patient_key)
            if case.is_active and case.parent_id is None and series_uid in case.inputs.series_fingerprints
        ]
        if cases:
            detail += "; the series is an input of " + ", ".join(f"case {case.id} ({case.state})" for case in cases)
        self._audit.record_event("conflict", detail, cases[-1].id if cases else None, alert=alert)

    def record_other_patient_id(self, series_uid: str, sender: str) -> None:
        """Put the patient of a series in doubt, since an instance of the series came with another PatientID."""
        patient_key = str(self._series.find_patient_key(series_uid))
        is_first_of_patient = not self._series.has_series_with_other_patient_id(patient_key)
        if not self._series.mark_other_patient_id(series_uid):
            return
        self._pairings.revoke_confirmations(patient_key, series_uid)
        self._match_queue.schedule_matching(patient_key)
        uid_text = series_uid[:64]
        detail = (
            f"{sender} sent the stored series {uid_text} with another PatientID, so its cases are held. If the new ID "
            f"is correct, run `regfuse purge --series {uid_text} --yes` and send the patient's series again"
        )
        self._record_event(patient_key, series_uid, detail, alert=is_first_of_patient)

    def record_rejected_instance(self, stored: Header, incoming: Header, sender: str) -> None:
        """Record an instance that has the SOPInstanceUID of `stored`, and other content."""
        series_uid = stored.scan_uid
        if get_patient_key(stored.patient) != get_patient_key(incoming.patient):
            self.record_other_patient_id(series_uid, sender)
        elif self._series.mark_conflict(series_uid):
            is_same_patient = stored.patient == incoming.patient
            cause = None if is_same_patient else find_identity_conflict([stored.patient, incoming.patient])
            detail = (
                f"{sender} sent {incoming.modality[:16]} instance {incoming.sop_instance_uid[:64]} again; "
                f"{cause or 'the content differs'}, so the instance was rejected, as any others of its series will be"
            )
            self._record_event(str(self._series.find_patient_key(series_uid)), series_uid, detail, alert=True)
