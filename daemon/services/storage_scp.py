"""The node's Storage SCP: stores the instances and Storage Commitment reports that the configured peers send."""

import time
from contextlib import suppress
from io import BytesIO

from pydicom import Dataset
from pynetdicom import Association
from pynetdicom.events import Event

from daemon.domain.enums import StoreOutcome
from daemon.domain.identity import get_patient_key
from daemon.services.context import NodeContext, Rejection
from daemon.services.peers import create_local_settings, create_tls_files
from daemon.services.storage_probe import get_disk_reserve_problem
from daemon.services.supervisor import PollingService, send_heartbeat
from daemon.system.errors import DependencyError
from daemon.system.logs import format_exception_location, logger
from dicom_io.net.listener import DicomListener
from dicom_io.net.receive_budget import AssociationMemory
from dicom_io.net.settings import AllowedCaller, LocalSettings
from dicom_io.net.status import StoreStatus, create_failure_status
from dicom_io.net.storage_commitment import CommitmentReport
from dicom_io.readers.files import MAX_INFLATED_BYTES, measure_inflated_size, read_series_uid
from dicom_io.readers.headers import CT_SOP_CLASSES, MR_SOP_CLASSES, Header
from pipeline.core.errors import InvalidInputError

# Of a refused instance, only this much is parsed to find its series.
_MAX_HEADER_BYTES = 4 << 20


class _InstanceRejectedError(Exception):
    def __init__(self, failure: StoreStatus, reason: str) -> None:
        super().__init__(reason)
        self.failure = failure


def _store_instance(event: Event, context: NodeContext, peer_name: str, memory: AssociationMemory) -> None:
    content = event.encoded_dataset()
    max_object_mb = context.config.node.max_object_mb
    if len(content) > max_object_mb << 20:
        reason = f"the instance exceeds node.max_object_mb ({max_object_mb} MB)"
        raise _InstanceRejectedError(StoreStatus.CANNOT_UNDERSTAND, reason)
    if problem := get_disk_reserve_problem(context, len(content)):
        raise _InstanceRejectedError(StoreStatus.OUT_OF_RESOURCES, problem)
    max_decoded_bytes = min(max_object_mb << 20, MAX_INFLATED_BYTES)
    inflated_bytes = measure_inflated_size(BytesIO(content), max_decoded_bytes)
    if inflated_bytes and not memory.reserve_inflated_copy(inflated_bytes):
        raise _InstanceRejectedError(StoreStatus.OUT_OF_RESOURCES, "other large objects are being stored")
    may_complete_series = False

    def track_instance(header: Header) -> None:
        nonlocal may_complete_series
        patient_key = get_patient_key(header.patient)
        has_series_changed = context.transfers.record_instance(event.assoc, patient_key, header.scan_uid)
        may_complete_series = has_series_changed or header.is_enhanced_us_volume

    transfer_id = context.transfers.get_transfer_id(event.assoc)
    outcome = context.database.spool.store_instance(content, peer_name, track_instance, max_decoded_bytes, transfer_id)
    if outcome == StoreOutcome.CONFLICT:
        reason = "this SOPInstanceUID is already stored with different content"
        raise _InstanceRejectedError(StoreStatus.CONFLICTING_INSTANCE, reason)
    context.counters.instances.labels(outcome).inc()
    if may_complete_series:
        context.scheduler_wakeup.set()


def _record_refusal(event: Event, context: NodeContext) -> None:
    """Make the series of a refused CT or MR image incomplete."""
    request = event.request
    if request.AffectedSOPClassUID in (*CT_SOP_CLASSES, *MR_SOP_CLASSES):
        series_uid = read_series_uid(event.encoded_dataset()[:_MAX_HEADER_BYTES])
        context.transfers.record_refusal(event.assoc, str(request.AffectedSOPInstanceUID), series_uid)


def _reject_instance(event: Event, context: NodeContext, peer_name: str, failure: StoreStatus, reason: str) -> Dataset:
    _record_refusal(event, context)
    context.counters.instances.labels("refused").inc()
    logger.warning(f"rejected an instance from {peer_name}: {reason}", extra={"event": "refused object"})
    return create_failure_status(failure, reason)


def handle_c_store(event: Event, context: NodeContext, peer_name: str, memory: AssociationMemory) -> int | Dataset:
    """Write, sync and record an instance, and nothing more: a sender aborts the association if this is slow."""
    try:
        send_heartbeat()  # C-GET sub-operations run in the retriever's thread
        _store_instance(event, context, peer_name, memory)
    except _InstanceRejectedError as error:
        return _reject_instance(event, context, peer_name, error.failure, str(error))
    except InvalidInputError as error:
        return _reject_instance(event, context, peer_name, StoreStatus.CANNOT_UNDERSTAND, str(error))
    except OSError as error:
        reason = f"the instance could not be written: {error.strerror}"
        return _reject_instance(event, context, peer_name, StoreStatus.OUT_OF_RESOURCES, reason)
    except DependencyError:
        reason = "the database is locked or cannot be written"
        return _reject_instance(event, context, peer_name, StoreStatus.OUT_OF_RESOURCES, reason)
    except Exception:  # pynetdicom responds with a failure status
        _record_refusal(event, context)
        raise
    finally:
        memory.release_instance()
    return StoreStatus.SUCCESS


def record_commitment_report(context: NodeContext, peer_name: str, report: CommitmentReport) -> None:
    """Update the deliveries to `peer_name` that `report` lists."""
    context.database.outbox.record_commitment_result(
        peer_name, report.transaction_uid, report.committed_uids, report.failed_uids
    )


class _NodeDelegate:
    """The `ListenerDelegate` of a node."""

    def __init__(self, context: NodeContext) -> None:
        self._context = context

    def get_settings(self) -> LocalSettings:
        return create_local_settings(self._context.config.node)

    def get_allowed_callers(self) -> list[AllowedCaller]:
        return [
            AllowedCaller(name, peer.ae_title, peer.host, requires_tls=peer.tls)
            for name, peer in self._context.config.peers.items()
            if peer.ae_title and peer.host
        ]

    def handle_c_store(self, event: Event, peer_name: str, memory: AssociationMemory) -> int | Dataset:
        return handle_c_store(event, self._context, peer_name, memory)

    def handle_commitment_report(self, peer_name: str, report: CommitmentReport) -> None:
        record_commitment_report(self._context, peer_name, report)

    def handle_release_requested(self, association: Association) -> None:
        with suppress(DependencyError):  # the scheduler repeats it
            self._context.transfers.end_transfer(association)

    def handle_connection_closed(self) -> None:
        self._context.scheduler_wakeup.set()

    def handle_limit_exceeded(self, address: str) -> None:
        limit = self._context.config.node.max_associations
        self.handle_rejection(f"{address} exceeds node.max_associations ({limit})")

    def handle_rejection(self, reason: str) -> None:
        self._context.counters.connections.labels("refused").inc()
        self._context.rejections.append(Rejection(time.time(), reason))
        logger.warning(f"rejected a connection: {reason}", extra={"event": "refused connection"})

    def handle_error(self, error: BaseException) -> None:
        logger.error(format_exception_location(error), extra={"event": "fault", "part": "DICOM listener"})


class StorageSCP:
    """Listens on the node's DICOM port and, if one is configured, on its TLS port."""

    def __init__(self, context: NodeContext) -> None:
        self._node = context.config.node  # its ports and max_associations change only with a restart
        self._listener = DicomListener(_NodeDelegate(context), context.receive_budget, self._node.max_associations)

    @property
    def active_associations(self) -> list[Association]:
        """The incoming associations that are open or being negotiated."""
        return self._listener.active_associations

    def open_listeners(self) -> list[PollingService]:
        """Bind the ports, and return a service for each. Raises OSError for a port or a certificate."""
        node = self._node
        ports = [self._listener.open_port(node.host, node.port)]
        if node.tls and node.tls.port:
            ports.append(self._listener.open_port(node.host, node.tls.port, create_tls_files(node.tls)))
        return [PollingService(f"DICOM listener {port.number}", port.accept_connection, 0) for port in ports]

    def close_listeners(self) -> None:
        """Close the ports. Open associations continue."""
        self._listener.close_ports()

    def get_problem(self) -> str | None:
        """Return a message while no further association can be accepted."""
        limit = self._node.max_associations
        if len(self.active_associations) >= limit:
            return f"all association slots are in use (node.max_associations: {limit})"
        return None
