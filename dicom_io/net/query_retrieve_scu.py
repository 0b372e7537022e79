"""The Study Root Query/Retrieve SCU: C-FIND, then C-GET or C-MOVE."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date
from enum import StrEnum

from pydicom import Dataset
from pynetdicom import Association, build_context, build_role, evt
from pynetdicom.events import Event
from pynetdicom.sop_class import (
    StudyRootQueryRetrieveInformationModelFind,
    StudyRootQueryRetrieveInformationModelGet,
    StudyRootQueryRetrieveInformationModelMove,
)
from pynetdicom.status import QR_FIND_SERVICE_CLASS_STATUS, QR_GET_SERVICE_CLASS_STATUS, QR_MOVE_SERVICE_CLASS_STATUS

from dicom_io.net.association import open_association
from dicom_io.net.errors import PeerConnectionError
from dicom_io.net.pynetdicom_patches import extend_response_timeout
from dicom_io.net.receive_budget import AssociationMemory
from dicom_io.net.settings import Endpoint
from dicom_io.net.status import PENDING_STATUSES, SUCCESS, format_status
from dicom_io.net.storage_contexts import create_c_get_contexts
from dicom_io.readers.elements import get_string
from dicom_io.writers.datasets import create_dataset

MAX_QUERY_MATCHES = 500
MAX_INSTANCE_MATCHES = 20_000
# The final statuses after which some or all sub-operations have failed (PS3.4 Tables C.4-2 and C.4-3).
_SUB_OPERATION_FAILURE_STATUSES = (0xB000, 0xA702)


class RetrieveMethod(StrEnum):
    """The DIMSE service that retrieves a series."""

    GET = "get"
    MOVE = "move"


FIND_SOP_CLASS = StudyRootQueryRetrieveInformationModelFind
RETRIEVE_SOP_CLASSES = {
    RetrieveMethod.GET: StudyRootQueryRetrieveInformationModelGet,
    RetrieveMethod.MOVE: StudyRootQueryRetrieveInformationModelMove,
}
_RETRIEVE_STATUSES = {
    RetrieveMethod.GET: QR_GET_SERVICE_CLASS_STATUS,
    RetrieveMethod.MOVE: QR_MOVE_SERVICE_CLASS_STATUS,
}


@dataclass(frozen=True)
class RemoteSeries:
    """A series that a C-FIND request has matched."""

    study_instance_uid: str
    series_instance_uid: str
    modality: str
    description: str


@dataclass(frozen=True)
class QueryRetrieveSCU:
    """Queries and retrieves over an open association. `on_response` is called for each DIMSE response."""

    association: Association
    endpoint: Endpoint
    method: RetrieveMethod
    on_response: Callable[[], None]

    def check_contexts(self) -> None:
        """Raise `PeerConnectionError` unless the peer has accepted C-FIND and the retrieve method."""
        accepted_sop_classes = {context.abstract_syntax for context in self.association.accepted_contexts}
        if not {FIND_SOP_CLASS, RETRIEVE_SOP_CLASSES[self.method]} <= accepted_sop_classes:
            raise PeerConnectionError(f"{self.endpoint} does not support C-FIND and C-{self.method.name}")

    def _send_c_find(self, query: Dataset, max_matches: int = MAX_QUERY_MATCHES) -> Iterator[Dataset]:
        for index, (status, identifier) in enumerate(self.association.send_c_find(query, FIND_SOP_CLASS)):
            self.on_response()
            if "Status" not in status:
                raise PeerConnectionError(f"{self.endpoint} did not respond to the C-FIND request")
            if status.Status not in (SUCCESS, *PENDING_STATUSES):
                self.association.abort()
                description = format_status(status.Status, QR_FIND_SERVICE_CLASS_STATUS)
                raise PeerConnectionError(f"the C-FIND request to {self.endpoint} failed with status {description}")
            if index > max_matches:
                self.association.abort()
                raise PeerConnectionError(f"{self.endpoint} returned more than {max_matches} C-FIND matches")
            if identifier is not None:
                yield identifier

    def find_studies(self, patient_id: str, first_date: date, last_date: date) -> list[str]:
        """Return the Study Instance UIDs of a patient within a range of dates, newest first."""
        query = create_dataset(
            QueryRetrieveLevel="STUDY",
            PatientID=patient_id,
            StudyDate=f"{first_date:%Y%m%d}-{last_date:%Y%m%d}",
            StudyTime="",
            StudyInstanceUID="",
        )
        if not patient_id.isascii():
            query.SpecificCharacterSet = "ISO_IR 192"
        # A PatientID that contains the wildcard * or ? also matches other patients.
        studies = [study for study in self._send_c_find(query) if get_string(study, "PatientID") == patient_id]
        studies.sort(key=lambda study: (get_string(study, "StudyDate"), get_string(study, "StudyTime")), reverse=True)
        # An empty UID in a query is a wildcard too.
        return [study_uid for study in studies if (study_uid := get_string(study, "StudyInstanceUID"))]

    def find_series(self, study_instance_uid: str) -> list[RemoteSeries]:
        """Return the series of a study."""
        query = create_dataset(
            QueryRetrieveLevel="SERIES",
            StudyInstanceUID=study_instance_uid,
            SeriesInstanceUID="",
            Modality="",
            SeriesDescription="",
        )
        matches = [
            RemoteSeries(
                study_instance_uid=study_instance_uid,
                series_instance_uid=get_string(identifier, "SeriesInstanceUID"),
                modality=get_string(identifier, "Modality"),
                description=get_string(identifier, "SeriesDescription"),
            )
            for identifier in self._send_c_find(query)
        ]
        return [series for series in matches if series.series_instance_uid]

    def find_instances(self, series: RemoteSeries) -> dict[str, str]:
        """Return the SOP Class UID of each instance by its SOP Instance UID, or "" if the peer omits that key."""
        query = create_dataset(
            QueryRetrieveLevel="IMAGE",
            StudyInstanceUID=series.study_instance_uid,
            SeriesInstanceUID=series.series_instance_uid,
            SOPInstanceUID="",
            SOPClassUID="",
        )
        return {
            get_string(identifier, "SOPInstanceUID"): get_string(identifier, "SOPClassUID")
            for identifier in self._send_c_find(query, MAX_INSTANCE_MATCHES)
        }

    def retrieve_series(self, series: RemoteSeries, get_arrival_time: Callable[[], float | None]) -> bool:
        """Retrieve `series` to the local AE title, and return whether every sub-operation succeeded.

        `get_arrival_time` returns the `time.monotonic` value of the newest instance, from which the timeout counts.
        Raises `PeerConnectionError` if the request itself fails or has no final response.
        """
        identifier = create_dataset(
            QueryRetrieveLevel="SERIES",
            StudyInstanceUID=series.study_instance_uid,
            SeriesInstanceUID=series.series_instance_uid,
        )
        sop_class = RETRIEVE_SOP_CLASSES[self.method]
        final_status = Dataset()
        with extend_response_timeout(self.association, get_arrival_time):
            if self.method is RetrieveMethod.GET:
                responses = self.association.send_c_get(identifier, sop_class)
            else:
                responses = self.association.send_c_move(identifier, self.association.ae.ae_title, sop_class)
            for status, _ in responses:
                self.on_response()
                final_status = status
        request_name = f"the C-{self.method.name} request to {self.endpoint}"
        if "Status" not in final_status:
            self.association.abort()  # after the peer's abort, pynetdicom updates `is_established` only later
            raise PeerConnectionError(f"{request_name} timed out or was aborted before its final response")
        if final_status.Status not in (SUCCESS, *_SUB_OPERATION_FAILURE_STATUSES):
            description = format_status(final_status.Status, _RETRIEVE_STATUSES[self.method])
            raise PeerConnectionError(f"{request_name} failed with status {description}")
        return final_status.Status == SUCCESS and not final_status.get("NumberOfFailedSuboperations")


@contextmanager
def open_query_retrieve_scu(
    endpoint: Endpoint,
    method: RetrieveMethod,
    modality: str,
    memory: AssociationMemory,
    *,
    handle_c_store: Callable[[Event], int | Dataset],
    on_response: Callable[[], None],
) -> Iterator[QueryRetrieveSCU]:
    """Open an association with `memory.settings` to find and retrieve series of `modality` and structure sets.

    `handle_c_store` gets the sub-operations of C-GET. Those of C-MOVE arrive at the listener. Raises
    `PeerConnectionError`.
    """
    contexts = [build_context(FIND_SOP_CLASS), build_context(RETRIEVE_SOP_CLASSES[method])]
    roles = []
    if method is RetrieveMethod.GET:
        storage_contexts = create_c_get_contexts(modality)
        contexts += storage_contexts
        storage_sop_classes = {str(context.abstract_syntax) for context in storage_contexts}
        roles = [build_role(sop_class, scp_role=True) for sop_class in sorted(storage_sop_classes)]
    handlers = [(evt.EVT_C_STORE, handle_c_store)]
    with open_association(
        memory.settings, endpoint, contexts, roles=roles, handlers=handlers, memory=memory
    ) as association:
        scu = QueryRetrieveSCU(association, endpoint, method, on_response)
        scu.check_contexts()
        yield scu
