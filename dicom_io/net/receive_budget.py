"""The limit on the memory that all associations together use for objects in transit."""

import threading
from collections import Counter, deque
from collections.abc import Hashable

from pynetdicom.dimse_messages import C_STORE_RQ
from pynetdicom.events import Event

from dicom_io.net.settings import LocalSettings

SHARED_BYTES = 128 << 20
# Ordinary slices and C-ECHO never wait.
EXEMPT_BYTES = 4 << 20
# Some senders ignore the negotiated maximum PDU length, but no legitimate sender exceeds this one.
_MAX_TOLERATED_PDU_BYTES = 64 << 20
# The allowance for the command set and the PDU headers of a message.
_MESSAGE_OVERHEAD_MB = 1
_MESSAGE_OVERHEAD_FACTOR = 1.01


class ReceiveBudget:
    """Associations share `shared_bytes`. One at a time may exceed them, so that any permitted object can arrive."""

    def __init__(self, shared_bytes: int = SHARED_BYTES) -> None:
        self._shared_bytes = shared_bytes
        self._condition = threading.Condition()
        self._reserved_bytes: Counter[Hashable] = Counter()
        self._exceeding_owner: Hashable | None = None

    def reserve_bytes(self, owner: Hashable, byte_count: int, timeout_seconds: float) -> bool:
        """Wait until `owner` may use `byte_count` more bytes. Return False after the timeout."""

        def try_reservation() -> bool:
            is_exempt = self._reserved_bytes[owner] + byte_count <= EXEMPT_BYTES
            if not is_exempt and self._reserved_bytes.total() + byte_count > self._shared_bytes:
                if self._exceeding_owner not in (None, owner):
                    return False
                self._exceeding_owner = owner
            self._reserved_bytes[owner] += byte_count
            return True

        with self._condition:
            return self._condition.wait_for(try_reservation, timeout_seconds)

    def release_bytes(self, owner: Hashable, byte_count: int | None = None) -> None:
        """Release `byte_count` bytes of `owner`, or all of them."""
        with self._condition:
            self._reserved_bytes[owner] -= self._reserved_bytes[owner] if byte_count is None else byte_count
            if self._exceeding_owner == owner and self._reserved_bytes[owner] <= EXEMPT_BYTES:
                self._exceeding_owner = None
            if self._reserved_bytes[owner] <= 0:
                del self._reserved_bytes[owner]
            self._condition.notify_all()


class AssociationMemory:
    """Charges the messages that one association is receiving, or has yet to store, to a `ReceiveBudget`.

    `rejection_reason` completes a sentence about the sender once a limit has closed the connection.
    """

    def __init__(self, budget: ReceiveBudget, settings: LocalSettings) -> None:
        self.settings = settings
        self.rejection_reason: str | None = None
        self._budget = budget
        self._partial_message_bytes = 0
        self._queued_message_sizes: deque[int] = deque()
        self._condition = threading.Condition()

    def _can_read(self) -> bool:
        """Return False while the sender is too far ahead of the C-STORE responses."""
        return sum(self._queued_message_sizes) <= EXEMPT_BYTES

    def reserve_pdu(self, byte_count: int) -> None:
        """Wait for the memory to read a PDU. Raises OSError, which makes pynetdicom close the connection."""
        timeout_seconds = self.settings.timeout_seconds
        max_object_mb = self.settings.max_object_mb
        max_message_bytes = _MESSAGE_OVERHEAD_FACTOR * ((max_object_mb + _MESSAGE_OVERHEAD_MB) << 20)
        with self._condition:
            can_read = self._condition.wait_for(self._can_read, timeout_seconds)
        if self._partial_message_bytes + byte_count > max_message_bytes:
            self.rejection_reason = f"sent a message that exceeds the limit of {max_object_mb} MB"
        elif byte_count > _MAX_TOLERATED_PDU_BYTES:
            self.rejection_reason = f"sent a PDU that exceeds the limit of {_MAX_TOLERATED_PDU_BYTES >> 20} MB"
        elif not (can_read and self._budget.reserve_bytes(self, byte_count, timeout_seconds)):
            self.rejection_reason = f"waited more than {timeout_seconds:g} s for other large objects to be stored"
        else:
            self._partial_message_bytes += byte_count
            return
        raise OSError(self.rejection_reason)

    def reserve_inflated_copy(self, byte_count: int) -> bool:
        """Wait for the memory to inflate the instance that is being stored. Return False after the timeout."""
        is_reserved = self._budget.reserve_bytes(self, byte_count, self.settings.timeout_seconds / 2)
        if is_reserved:
            with self._condition:
                self._queued_message_sizes[0] += byte_count
        return is_reserved

    def release_instance(self) -> None:
        """Release the oldest C-STORE request. Every C-STORE handler must call this exactly once."""
        with self._condition:
            self._budget.release_bytes(self, self._queued_message_sizes.popleft())
            self._condition.notify_all()

    def handle_message_received(self, event: Event) -> None:
        """Keep the memory of a complete C-STORE request reserved, and release that of any other message."""
        with self._condition:
            if isinstance(event.message, C_STORE_RQ):
                self._queued_message_sizes.append(self._partial_message_bytes)
            else:
                self._budget.release_bytes(self, self._partial_message_bytes)
            self._partial_message_bytes = 0

    def release_all(self) -> None:
        """Release all memory of the association."""
        self._budget.release_bytes(self)
