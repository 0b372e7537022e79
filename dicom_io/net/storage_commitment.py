"""The Storage Commitment Push Model SCU (PS3.4 Annex J)."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

from pydicom import Dataset
from pynetdicom import Association, build_context, evt
from pynetdicom.events import Event
from pynetdicom.sop_class import StorageCommitmentPushModel, StorageCommitmentPushModelInstance
from pynetdicom.status import GENERAL_STATUS

from dicom_io.net.association import open_association
from dicom_io.net.errors import PeerConnectionError, RequestRefusedError
from dicom_io.net.settings import Endpoint, LocalSettings
from dicom_io.net.status import RESOURCE_LIMITATION, SUCCESS, StatusTable, format_status, sanitize_error_comment
from dicom_io.writers.datasets import create_dataset

_REQUEST_COMMITMENT_ACTION = 1

# The values of Failure Reason (PS3.3 C.14.1.1)
_CLASS_INSTANCE_CONFLICT = 0x0119
_SOP_CLASS_NOT_SUPPORTED = 0x0122
_DUPLICATE_TRANSACTION_UID = 0x0131
_FAILURE_REASONS: StatusTable = GENERAL_STATUS | {_DUPLICATE_TRANSACTION_UID: ("Failure", "Duplicate Transaction UID")}
# These concern the request, and do not mean that the peer lacks the instance.
TRANSIENT_FAILURE_REASONS = (_DUPLICATE_TRANSACTION_UID, RESOURCE_LIMITATION)
# Sending the instance again cannot correct these.
PERMANENT_FAILURE_REASONS = (_CLASS_INSTANCE_CONFLICT, _SOP_CLASS_NOT_SUPPORTED)


class InstanceReference(Protocol):
    """The identity of a SOP instance."""

    @property
    def sop_class_uid(self) -> str: ...

    @property
    def sop_instance_uid(self) -> str: ...


@dataclass(frozen=True)
class CommitmentReport:
    """The SOP Instance UIDs that a peer has, and has not, committed to store."""

    transaction_uid: str
    committed_uids: list[str]
    failed_uids: dict[str, int | None]  # each with its Failure Reason, if the report has one


def format_commitment_failure(failure_reason: int | None) -> str:
    """Describe a failed commitment by its Failure Reason."""
    if failure_reason is None:
        return "Storage Commitment failed without a Failure Reason"
    return f"Storage Commitment failed with Failure Reason {format_status(failure_reason, _FAILURE_REASONS)}"


def _get_failure_reason(item: Dataset) -> int | None:
    failure_reason = item.get("FailureReason")
    return failure_reason if isinstance(failure_reason, int) else None


def handle_n_event_report(event: Event, on_report: Callable[[CommitmentReport], None]) -> tuple[int, None]:
    """Pass the report of an EVT_N_EVENT_REPORT event to `on_report`, and return the status of the response."""
    dataset = event.event_information
    committed_items = dataset.get("ReferencedSOPSequence") or ()
    failed_items = dataset.get("FailedSOPSequence") or ()
    report = CommitmentReport(
        transaction_uid=str(dataset.TransactionUID),
        committed_uids=[str(item.ReferencedSOPInstanceUID) for item in committed_items],
        failed_uids={str(item.ReferencedSOPInstanceUID): _get_failure_reason(item) for item in failed_items},
    )
    on_report(report)
    return SUCCESS, None


@dataclass(frozen=True)
class StorageCommitmentSCU:
    """Requests Storage Commitment over an open association."""

    association: Association
    endpoint: Endpoint

    def request_commitment(self, transaction_uid: str, instances: Iterable[InstanceReference]) -> None:
        """Send the N-ACTION request. Raises `PeerConnectionError` unless the response is a success."""
        references = [
            create_dataset(
                ReferencedSOPClassUID=instance.sop_class_uid, ReferencedSOPInstanceUID=instance.sop_instance_uid
            )
            for instance in instances
        ]
        request = create_dataset(TransactionUID=transaction_uid, ReferencedSOPSequence=references)
        status, _ = self.association.send_n_action(
            request, _REQUEST_COMMITMENT_ACTION, StorageCommitmentPushModel, StorageCommitmentPushModelInstance
        )
        if "Status" not in status:
            raise PeerConnectionError(f"{self.endpoint} did not respond to the Storage Commitment request")
        if status.Status != SUCCESS:
            description = format_status(status.Status, GENERAL_STATUS)
            raise RequestRefusedError(
                f"{self.endpoint} refused the Storage Commitment request with status {description}",
                sanitize_error_comment(status.get("ErrorComment")),
            )


@contextmanager
def open_commitment_scu(
    settings: LocalSettings, endpoint: Endpoint, on_report: Callable[[CommitmentReport], None]
) -> Iterator[StorageCommitmentSCU]:
    """Open an association for Storage Commitment. Raises `PeerConnectionError`.

    `on_report` gets the reports on this association. The peer may instead open an association to report later.
    """
    contexts = [build_context(StorageCommitmentPushModel)]
    handlers = [(evt.EVT_N_EVENT_REPORT, handle_n_event_report, [on_report])]
    with open_association(settings, endpoint, contexts, handlers=handlers) as association:
        if not association.is_established:
            raise PeerConnectionError(f"{endpoint} does not support Storage Commitment")
        yield StorageCommitmentSCU(association, endpoint)
