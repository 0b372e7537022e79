"""The Storage SCU, which sends the bytes of a file without parsing them.

The requests are encoded here because `send_c_store` takes longer than the transfer; see `EncodedRequestChannel`.
"""

import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from pynetdicom import Association, build_context

from dicom_io.net.association import open_association
from dicom_io.net.pynetdicom_patches import EncodedRequestChannel
from dicom_io.net.settings import MAX_PDU_BYTES, Endpoint, LocalSettings
from dicom_io.net.status import SendResult, classify_c_store_response

# PS3.10 7.1: FileMetaInformationGroupLength counts the bytes between its value and the data set.
_GROUP_LENGTH_OFFSET = 140
_FILE_META_OFFSET = 144
# PS3.7 9.3.1.1
_C_STORE_REQUEST = 0x0001
_MESSAGE_ID = 1
_MEDIUM_PRIORITY = 0x0000
_DATA_SET_PRESENT = 0x0001
# PS3.8 9.3.5 and E.2
_P_DATA_TF_TYPE = 0x04
_ITEM_HEADER_BYTES = 6  # the item length, the presentation context ID and the message control header
_ITEM_LENGTH_BYTES = 4
_DATA_SET_FLAG = 0b00
_COMMAND_FLAG = 0b01
_LAST_FRAGMENT_FLAG = 0b10


def _encode_uid(value: str) -> bytes:
    encoded = value.encode()
    return encoded + b"\0" if len(encoded) % 2 else encoded


def _encode_command_element(element_number: int, value: bytes) -> bytes:
    return struct.pack("<HHI", 0x0000, element_number, len(value)) + value


def _encode_command_set(sop_class_uid: str, sop_instance_uid: str) -> bytes:
    values = {
        0x0002: _encode_uid(sop_class_uid),  # AffectedSOPClassUID
        0x0100: struct.pack("<H", _C_STORE_REQUEST),  # CommandField
        0x0110: struct.pack("<H", _MESSAGE_ID),  # MessageID
        0x0700: struct.pack("<H", _MEDIUM_PRIORITY),  # Priority
        0x0800: struct.pack("<H", _DATA_SET_PRESENT),  # CommandDataSetType
        0x1000: _encode_uid(sop_instance_uid),  # AffectedSOPInstanceUID
    }
    elements = b"".join(_encode_command_element(number, value) for number, value in values.items())
    group_length = _encode_command_element(0x0000, struct.pack("<I", len(elements)))
    return group_length + elements


def _iter_pdu_parts(
    payload: memoryview, payload_flag: int, context_id: int, fragment_bytes: int
) -> Iterator[bytes | memoryview]:
    """Yield the header and then the fragment of each P-DATA-TF PDU."""
    for offset in range(0, len(payload), fragment_bytes):
        fragment = payload[offset : offset + fragment_bytes]
        is_last = offset + fragment_bytes >= len(payload)
        control_header = payload_flag | _LAST_FRAGMENT_FLAG if is_last else payload_flag
        pdu_length = len(fragment) + _ITEM_HEADER_BYTES
        item_length = pdu_length - _ITEM_LENGTH_BYTES
        yield struct.pack(">BxIIBB", _P_DATA_TF_TYPE, pdu_length, item_length, context_id, control_header)
        yield fragment


def _get_data_set(content: bytes) -> memoryview:
    file_meta_bytes = int.from_bytes(content[_GROUP_LENGTH_OFFSET:_FILE_META_OFFSET], "little")
    return memoryview(content)[_FILE_META_OFFSET + file_meta_bytes :]


class StorageSCU:
    """Sends C-STORE requests over an open association."""

    def __init__(self, association: Association) -> None:
        self._association = association
        self._channel = EncodedRequestChannel(association)
        self._context_ids = {context.abstract_syntax: context.context_id for context in association.accepted_contexts}

    @property
    def is_established(self) -> bool:
        """Whether the association is still open."""
        return self._association.is_established

    def is_accepted(self, sop_class_uid: str) -> bool:
        """Return whether the peer has accepted a presentation context for the SOP class."""
        return sop_class_uid in self._context_ids

    def _get_fragment_bytes(self) -> int:
        """Return the largest even fragment length that the peer accepts. A maximum PDU length of 0 means no limit."""
        pdu_bytes = min(self._association.dimse.maximum_pdu_size or MAX_PDU_BYTES, MAX_PDU_BYTES)
        return max((pdu_bytes - _ITEM_HEADER_BYTES) // 2 * 2, 2)

    def send_c_store(self, content: bytes, sop_class_uid: str, sop_instance_uid: str) -> SendResult | None:
        """Send a DICOM file that has the negotiated transfer syntax, and classify the response.

        Without a valid response, abort the association and return None.
        """
        context_id = self._context_ids[sop_class_uid]
        fragment_bytes = self._get_fragment_bytes()
        command_set = memoryview(_encode_command_set(sop_class_uid, sop_instance_uid))
        parts = [
            *_iter_pdu_parts(command_set, _COMMAND_FLAG, context_id, fragment_bytes),
            *_iter_pdu_parts(_get_data_set(content), _DATA_SET_FLAG, context_id, fragment_bytes),
        ]
        response = self._channel.send_request(b"".join(parts))
        if response is None or response.Status is None:
            return None
        return classify_c_store_response(response.Status, getattr(response, "ErrorComment", None))


@contextmanager
def open_storage_scu(
    settings: LocalSettings, endpoint: Endpoint, sop_class_uids: Iterable[str], transfer_syntax_uid: str
) -> Iterator[StorageSCU]:
    """Open an association that proposes each SOP class in one transfer syntax. Raises `PeerConnectionError`."""
    contexts = [build_context(sop_class_uid, transfer_syntax_uid) for sop_class_uid in sop_class_uids]
    with open_association(settings, endpoint, contexts) as association:
        yield StorageSCU(association)
