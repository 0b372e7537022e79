"""All uses of pynetdicom's internals. The patches apply to single associations, never to the whole process.

Each patch corrects a fault or saves at least 15% of the transfer time. The times are per instance of 512 KiB, on
loopback against dcmtk's storescp and storescu, with and without that one patch.
"""

import queue
import select
import socket
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import pynetdicom
from pynetdicom import AE, Association, evt
from pynetdicom.dimse_primitives import DIMSEPrimitive
from pynetdicom.events import Event
from pynetdicom.pdu import P_DATA_TF
from pynetdicom.pdu_primitives import P_DATA
from pynetdicom.transport import AssociationSocket

from dicom_io.net.receive_budget import AssociationMemory

TESTED_MINOR_VERSION = "3.0"
_IDLE_WAIT_SECONDS = 0.02
_POLL_INTERVAL_SECONDS = 0.001
_DATA_TRANSFER_STATE = "Sta6"  # PS3.8 Table 9-3


class UnsupportedPynetdicomError(Exception):
    """The patches do not fit the installed version of pynetdicom."""


def check_pynetdicom() -> None:
    """Raise `UnsupportedPynetdicomError` unless the version is the tested one and has the patched attributes.

    pynetdicom ignores an exception in `patch_association`, so a mismatch would silently remove the receive limits.
    """
    version = pynetdicom.__version__
    advice = f"install pynetdicom {TESTED_MINOR_VERSION}.x"
    if not version.startswith(f"{TESTED_MINOR_VERSION}."):
        raise UnsupportedPynetdicomError(f"pynetdicom {version} is not supported; {advice}")
    association = Association(AE(), "requestor")
    required_attributes = [
        (association, ["_handle_no_response"]),
        (association.dul, ["_is_transport_event", "_run_loop_delay", "_send", "send_pdu"]),
        (association.dul, ["event_queue", "to_user_queue", "state_machine", "socket"]),
        (association.dimse, ["get_msg", "peek_msg", "msg_queue", "message"]),
        (AssociationSocket, ["recv", "send", "ready"]),
    ]
    missing_names = [name for owner, names in required_attributes for name in names if not hasattr(owner, name)]
    if missing_names:
        raise UnsupportedPynetdicomError(f"pynetdicom {version} lacks {', '.join(missing_names)}; {advice}")


def get_socket(association: Association) -> socket.socket:
    """Return the TCP or TLS socket of `association`."""
    return association.dul.socket.socket


def _limit_reads(association: Association, memory: AssociationMemory | None) -> None:
    """Correct two faults: pynetdicom has no timeout inside a PDU, and it accepts a PDU or a message of any length.

    Also acknowledge each segment at once. A peer that uses Nagle's algorithm otherwise waits for the delayed
    acknowledgement (sending: 3.4 ms instead of 46 ms).
    """
    connection = get_socket(association)
    connection.settimeout(memory.settings.timeout_seconds if memory else association.network_timeout)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    quick_ack_option = getattr(socket, "TCP_QUICKACK", None)

    def receive_bytes(byte_count: int) -> bytearray:
        if memory:
            memory.reserve_pdu(byte_count)
        buffer = bytearray(byte_count)
        offset = 0
        while offset < byte_count:
            if quick_ack_option:
                connection.setsockopt(socket.IPPROTO_TCP, quick_ack_option, 1)
            received_count = connection.recv_into(memoryview(buffer)[offset:])
            if not received_count:
                return buffer[:offset]
            offset += received_count
        return buffer

    association.dul.socket.recv = receive_bytes


def _release_memory(event: Event, memory: AssociationMemory) -> None:
    """Drop the partial message, because an association is cyclic garbage and may be collected much later."""
    event.assoc.dimse.message = None
    memory.release_all()


def _block_on_socket(association: Association) -> None:
    """Make the socket thread wait in `select` instead of polling every millisecond.

    Sending: 1.3 ms instead of 2.8 ms. Receiving: 2.5 ms instead of 3.3 ms.
    """
    upper_layer = association.dul
    queue_primitive = upper_layer.send_pdu
    poll_transport = upper_layer._is_transport_event
    wakeup_reader, wakeup_writer = socket.socketpair()
    wakeup_writer.setblocking(False)

    def queue_primitive_and_notify(primitive: Any) -> None:
        queue_primitive(primitive)
        with suppress(OSError):
            wakeup_writer.send(b".")

    def wait_for_transport_event() -> bool:
        if not upper_layer.event_queue.empty():
            return False
        if upper_layer.state_machine.current_state != _DATA_TRANSFER_STATE:
            time.sleep(_POLL_INTERVAL_SECONDS)
        elif not upper_layer.socket.ready:
            with suppress(OSError, ValueError, TypeError):  # the socket was closed, which poll_transport reports
                readable_sockets, _, _ = select.select(
                    [get_socket(association), wakeup_reader], [], [], _IDLE_WAIT_SECONDS
                )
                if wakeup_reader in readable_sockets:
                    wakeup_reader.recv(1 << 16)
        return poll_transport()

    def close_wakeup_sockets(_: Event) -> None:
        wakeup_reader.close()
        wakeup_writer.close()

    upper_layer.send_pdu = queue_primitive_and_notify
    upper_layer._is_transport_event = wait_for_transport_event
    upper_layer._run_loop_delay = 0
    association.bind(evt.EVT_CONN_CLOSE, close_wakeup_sockets)


def _block_on_request_queue(association: Association) -> None:
    """Make the thread that serves requests wait on its queue instead of polling every millisecond.

    Receiving: 2.5 ms instead of 3.1 ms.
    """
    dimse = association.dimse

    def get_message(block: bool = False) -> Any:
        try:
            return dimse.msg_queue.get(timeout=dimse.dimse_timeout if block else _IDLE_WAIT_SECONDS)
        except queue.Empty:
            return None, None

    dimse.get_msg = get_message


def _protect_responses(association: Association) -> None:
    """Correct a race: under load, the thread that serves requests can take and drop the response to a request."""
    dimse = association.dimse
    take_message = dimse.get_msg

    def get_message(block: bool = False) -> Any:
        _, next_message = dimse.peek_msg()
        if block or (next_message and next_message.is_valid_request):
            return take_message(block)
        return None, None

    dimse.get_msg = get_message


def _release_unused_slot(event: Event) -> None:
    """Correct a fault: a connection that closes without a request keeps its association slot until the timeout."""
    if event.assoc.requestor.primitive is None:
        event.assoc.dul.to_user_queue.put(None)


def patch_association(event: Event, memory: AssociationMemory | None = None) -> None:
    """Patch the association of an EVT_CONN_OPEN event. Without `memory`, messages may have any size."""
    association = event.assoc
    if memory:
        association.bind(evt.EVT_DIMSE_RECV, memory.handle_message_received)
        association.bind(evt.EVT_CONN_CLOSE, _release_memory, [memory])
    _limit_reads(association, memory)
    _block_on_socket(association)
    if association.is_requestor:
        _protect_responses(association)
    else:
        _block_on_request_queue(association)
        association.bind(evt.EVT_CONN_CLOSE, _release_unused_slot)


@contextmanager
def extend_response_timeout(association: Association, get_progress_time: Callable[[], float | None]) -> Iterator[None]:
    """Within the block, count the DIMSE timeout from the `time.monotonic` value that `get_progress_time` returns.

    Correct a fault: pynetdicom aborts a C-MOVE that has no response within the timeout, although pending responses
    are optional (PS3.4 C.4.2.3.1). `get_progress_time` is called whenever the timeout would expire.
    """
    dimse = association.dimse
    take_message = dimse.get_msg

    def get_message(block: bool = False) -> Any:
        if not block or dimse.dimse_timeout is None:
            return take_message(block)
        remaining_seconds = dimse.dimse_timeout
        while remaining_seconds > 0:
            with suppress(queue.Empty):
                return dimse.msg_queue.get(timeout=remaining_seconds)
            progress_time = get_progress_time()
            if progress_time is None:
                break
            remaining_seconds = progress_time + dimse.dimse_timeout - time.monotonic()
        return None, None

    dimse.get_msg = get_message
    try:
        yield
    finally:
        dimse.get_msg = take_message


class EncodedRequestChannel:
    """Sends requests that are already encoded as PDUs, over an association that `patch_association` has patched.

    pynetdicom passes each PDU through a queue and its state machine. Here a whole message passes once, represented
    by an empty P-DATA primitive. Sending: 1.3 ms instead of the 3.7 ms of `send_c_store(path)` with
    STORE_SEND_CHUNKED_DATASET, which would also read the file again after its checksum has been verified.
    """

    def __init__(self, association: Association) -> None:
        self._association = association
        self._requests: deque[bytes] = deque()
        self._write_pdu = association.dul._send
        association.dul._send = self._write_pdu_or_request

    def _write_pdu_or_request(self, pdu: Any) -> None:
        if isinstance(pdu, P_DATA_TF) and not pdu.presentation_data_value_items:
            self._association.dul.socket.send(memoryview(self._requests.popleft()))
        else:
            self._write_pdu(pdu)

    def send_request(self, request: bytes) -> DIMSEPrimitive | None:
        """Send the PDUs of one request, and return the response.

        Without a valid response, abort the association and return None.
        """
        self._requests.append(request)
        self._association.dul.send_pdu(P_DATA())
        _, response = self._association.dimse.get_msg(block=True)
        if response is None or not response.is_valid_response:
            self._association._handle_no_response()
            return None
        return response
