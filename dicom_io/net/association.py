"""Application entities, and associations that the local side requests."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from pynetdicom import AE, Association, evt
from pynetdicom.pdu_primitives import SCP_SCU_RoleSelectionNegotiation
from pynetdicom.presentation import PresentationContext

from dicom_io.net.errors import PeerConnectionError, format_connection_error
from dicom_io.net.pynetdicom_patches import patch_association
from dicom_io.net.receive_budget import AssociationMemory, ReceiveBudget
from dicom_io.net.settings import MAX_PDU_BYTES, Endpoint, LocalSettings
from dicom_io.net.tls import create_client_context, record_socket_errors

# As pynetdicom defines it: the event, the handler and, optionally, a list of further arguments.
type EventBinding = tuple[Any, ...]


def create_application_entity(settings: LocalSettings) -> AE:
    """Create an application entity that has no presentation contexts yet."""
    application_entity = AE(settings.ae_title)
    application_entity.maximum_pdu_size = MAX_PDU_BYTES
    application_entity.acse_timeout = settings.timeout_seconds
    application_entity.dimse_timeout = settings.timeout_seconds
    application_entity.network_timeout = settings.timeout_seconds
    application_entity.connection_timeout = settings.connect_timeout_seconds
    return application_entity


def _check_negotiation(association: Association, endpoint: Endpoint, tls_errors: Sequence[OSError]) -> None:
    if association.is_rejected:
        raise PeerConnectionError(f"{endpoint} rejected the association: {association.acceptor.primitive.reason_str}")
    if association.is_established or association.rejected_contexts:
        return
    if tls_errors:
        raise PeerConnectionError(f"no association with {endpoint}: {format_connection_error(tls_errors[0])}")
    raise PeerConnectionError(f"no response from {endpoint}")


@contextmanager
def open_association(
    settings: LocalSettings,
    endpoint: Endpoint,
    contexts: Sequence[PresentationContext],
    *,
    roles: Sequence[SCP_SCU_RoleSelectionNegotiation] = (),
    handlers: Sequence[EventBinding] = (),
    memory: AssociationMemory | None = None,
) -> Iterator[Association]:
    """Request an association, and release it on exit. Raises `PeerConnectionError`.

    If the peer rejects every presentation context, the association is yielded but is not established.
    Without `memory`, the association has a receive budget of its own.
    """
    memory = memory or AssociationMemory(ReceiveBudget(), settings)
    tls_arguments = None
    tls_errors: list[OSError] = []
    try:
        if endpoint.tls:
            tls_context = create_client_context(endpoint.tls)
            record_socket_errors(tls_context, tls_errors)
            tls_arguments = (tls_context, endpoint.host)
        association = create_application_entity(settings).associate(
            endpoint.host,
            endpoint.port,
            contexts=list(contexts),
            ae_title=endpoint.ae_title,
            max_pdu=MAX_PDU_BYTES,
            ext_neg=list(roles),
            tls_args=tls_arguments,
            evt_handlers=[(evt.EVT_CONN_OPEN, patch_association, [memory]), *handlers],
        )
    except OSError as error:
        raise PeerConnectionError(f"no connection to {endpoint}: {format_connection_error(error)}") from error
    _check_negotiation(association, endpoint, tls_errors)
    try:
        yield association
    finally:
        with suppress(OSError, RuntimeError):
            association.release()
