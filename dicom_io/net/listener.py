"""The DICOM listener: accepts C-ECHO, C-STORE and Storage Commitment reports from the allowed callers only."""

import ssl
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from pydicom import Dataset
from pynetdicom import Association, evt
from pynetdicom.events import Event
from pynetdicom.pdu_primitives import A_RELEASE
from pynetdicom.sop_class import StorageCommitmentPushModel, Verification
from pynetdicom.transport import ThreadedAssociationServer

from dicom_io.net.association import create_application_entity
from dicom_io.net.errors import format_connection_error
from dicom_io.net.host_resolver import HostResolver
from dicom_io.net.pynetdicom_patches import get_socket, patch_association
from dicom_io.net.receive_budget import AssociationMemory, ReceiveBudget
from dicom_io.net.settings import AllowedCaller, LocalSettings, TlsFiles
from dicom_io.net.storage_commitment import CommitmentReport, handle_n_event_report
from dicom_io.net.storage_contexts import assign_storage_service, create_storage_contexts
from dicom_io.net.tls import create_server_context

_ACCEPT_TIMEOUT_SECONDS = 0.1


class ListenerDelegate(Protocol):
    """The application behind a listener. Settings and callers are read for each connection, so they may change."""

    def get_settings(self) -> LocalSettings:
        """Return the current settings of the local application entity."""

    def get_allowed_callers(self) -> Sequence[AllowedCaller]:
        """Return the peers that may currently request associations."""

    def handle_c_store(self, event: Event, peer_name: str, memory: AssociationMemory) -> int | Dataset:
        """Store an instance, call `memory.release_instance`, and return the status."""

    def handle_commitment_report(self, peer_name: str, report: CommitmentReport) -> None:
        """Record a Storage Commitment report."""

    def handle_release_requested(self, association: Association) -> None:
        """React to the orderly end of an association, before the peer gets its response."""

    def handle_connection_closed(self) -> None:
        """React to the end of a connection."""

    def handle_limit_exceeded(self, address: str) -> None:
        """Record a request that was rejected because the maximum number of associations is open."""

    def handle_rejection(self, reason: str) -> None:
        """Record a connection that was rejected for any other reason."""

    def handle_error(self, error: BaseException) -> None:
        """Record an unexpected exception in the thread of a connection."""


class _Rejection(Enum):
    """The result, source and reason of an A-ASSOCIATE-RJ PDU (PS3.8 Table 9-21)."""

    TRANSIENT = (2, 1, 1)
    NO_REASON_GIVEN = (1, 1, 1)
    CALLING_AE_TITLE_NOT_RECOGNIZED = (1, 1, 3)
    CALLED_AE_TITLE_NOT_RECOGNIZED = (1, 1, 7)


def _reject_association(association: Association, rejection: _Rejection) -> None:
    result, source, diagnostic = rejection.value
    association.acse.send_reject(result, source, diagnostic)
    association.kill()


class _Server(ThreadedAssociationServer):
    """Checks the address and does the TLS handshake in the connection's thread, so that neither delays `accept`."""

    daemon_threads = True
    request_queue_size = 64

    def __init__(
        self,
        *arguments: Any,
        delegate: ListenerDelegate,
        resolver: HostResolver,
        tls_context: ssl.SSLContext | None,
        **options: Any,
    ) -> None:
        super().__init__(*arguments, **options)
        self.timeout = _ACCEPT_TIMEOUT_SECONDS
        self._delegate = delegate
        self._resolver = resolver
        self._tls_context = tls_context

    def handle_error(self, request: Any, client_address: Any) -> None:
        if error := sys.exception():
            self._delegate.handle_error(error)

    def finish_request(self, request: Any, client_address: Any) -> None:
        address = client_address[0]
        hosts = [caller.host for caller in self._delegate.get_allowed_callers()]
        if not self._resolver.matches_address(hosts, address):
            self._delegate.handle_rejection(f"{address} is not the address of any peer")
            self.shutdown_request(request)
            return
        if self._tls_context:
            request.settimeout(self._delegate.get_settings().connect_timeout_seconds)
            try:
                request = self._tls_context.wrap_socket(request, server_side=True)
            except OSError as error:
                cause = format_connection_error(error)
                self._delegate.handle_rejection(f"the TLS handshake with {address} failed: {cause}")
                return
        super().finish_request(request, client_address)


@dataclass(frozen=True)
class ListeningPort:
    """An open port. Each call of `accept_connection` waits briefly for a connection and starts its thread."""

    number: int
    accept_connection: Callable[[], None]


class DicomListener:
    """One application entity on any number of ports, which share `max_associations` and the receive budget."""

    def __init__(self, delegate: ListenerDelegate, budget: ReceiveBudget, max_associations: int) -> None:
        self._delegate = delegate
        self._budget = budget
        self._resolver = HostResolver()
        self._servers: list[_Server] = []
        self._memories: WeakKeyDictionary[Association, AssociationMemory] = WeakKeyDictionary()
        self._application_entity = create_application_entity(delegate.get_settings())
        self._application_entity.maximum_associations = max_associations
        self._application_entity.add_supported_context(Verification)
        self._application_entity.add_supported_context(StorageCommitmentPushModel, scu_role=False, scp_role=True)

    @property
    def active_associations(self) -> list[Association]:
        """The associations that are open or being negotiated."""
        return self._application_entity.active_associations

    def open_port(self, host: str, port: int, tls: TlsFiles | None = None) -> ListeningPort:
        """Bind a port. Raises OSError if it is in use or a certificate cannot be loaded."""
        server = self._application_entity.make_server(
            (host, port),
            evt_handlers=[
                (evt.EVT_CONN_OPEN, self._handle_connection_opened),
                # Bound here, so that an error while a connection is opened cannot bypass the authorization.
                (evt.EVT_REQUESTED, self._handle_association_requested),
                (evt.EVT_REJECTED, self._handle_limit_exceeded),
            ],
            server_class=_Server,
            delegate=self._delegate,
            resolver=self._resolver,
            tls_context=create_server_context(tls) if tls else None,
        )
        self._servers.append(server)
        return ListeningPort(port, server.handle_request)

    def close_ports(self) -> None:
        """Close all ports. Open associations continue."""
        while self._servers:
            self._servers.pop().server_close()

    def _handle_connection_opened(self, event: Event) -> None:
        memory = AssociationMemory(self._budget, self._delegate.get_settings())
        patch_association(event, memory)
        event.assoc.bind(evt.EVT_CONN_CLOSE, self._handle_connection_closed, [memory])
        event.assoc.bind(evt.EVT_ACSE_RECV, self._handle_acse_primitive)
        self._memories[event.assoc] = memory

    def _handle_acse_primitive(self, event: Event) -> None:
        if isinstance(event.primitive, A_RELEASE) and event.primitive.result is None:
            self._delegate.handle_release_requested(event.assoc)

    def _handle_connection_closed(self, event: Event, memory: AssociationMemory) -> None:
        if memory.rejection_reason:
            self._delegate.handle_rejection(f"{event.address[0]} {memory.rejection_reason}")
        self._delegate.handle_connection_closed()

    def _handle_limit_exceeded(self, event: Event) -> None:
        """Handle EVT_REJECTED, which reports pynetdicom's own rejections, of which only the limit is enabled."""
        self._delegate.handle_limit_exceeded(event.assoc.requestor.address)

    def _handle_association_requested(self, event: Event) -> None:
        """Authorize the request. pynetdicom accepts an association if this raises, so an error must reject it."""
        try:
            self._authorize_association(event.assoc)
        except Exception:
            _reject_association(event.assoc, _Rejection.TRANSIENT)
            raise

    def _find_caller(self, ae_title: str, address: str) -> AllowedCaller | None:
        for caller in self._delegate.get_allowed_callers():
            if caller.ae_title == ae_title and self._resolver.matches_address([caller.host], address):
                return caller
        return None

    def _authorize_association(self, association: Association) -> None:
        request = association.requestor.primitive
        calling_ae_title = request.calling_ae_title.strip()
        called_ae_title = request.called_ae_title.strip()
        local_ae_title = self._delegate.get_settings().ae_title
        address = association.requestor.address
        caller = self._find_caller(calling_ae_title, address)
        if caller is None:
            reason = "is not among the peers"
            rejection = _Rejection.CALLING_AE_TITLE_NOT_RECOGNIZED
        elif called_ae_title != local_ae_title:
            reason = f'called "{called_ae_title}", not "{local_ae_title}"'
            rejection = _Rejection.CALLED_AE_TITLE_NOT_RECOGNIZED
        elif caller.requires_tls and not isinstance(get_socket(association), ssl.SSLSocket):
            reason = "must use TLS"
            rejection = _Rejection.NO_REASON_GIVEN
        else:
            self._enable_services(association, caller.name)
            return
        self._delegate.handle_rejection(f'"{calling_ae_title}" at {address} {reason}')
        _reject_association(association, rejection)

    def _enable_services(self, association: Association, peer_name: str) -> None:
        proposed_contexts = association.requestor.primitive.presentation_context_definition_list
        sop_class_uids = {context.abstract_syntax for context in proposed_contexts}
        storage_contexts = create_storage_contexts(sop_class_uids)
        association.acceptor.supported_contexts = [*association.acceptor.supported_contexts, *storage_contexts]
        association.bind(evt.EVT_SOP_COMMON, assign_storage_service, [sop_class_uids])
        association.bind(evt.EVT_C_STORE, self._delegate.handle_c_store, [peer_name, self._memories[association]])
        on_report = partial(self._delegate.handle_commitment_report, peer_name)
        association.bind(evt.EVT_N_EVENT_REPORT, handle_n_event_report, [on_report])
