"""DIMSE status codes (PS3.7 Annex C and PS3.4 B.2.3), and what they mean for an instance that was sent."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum, StrEnum, auto

from pydicom import Dataset
from pynetdicom.status import STATUS_WARNING, STORAGE_SERVICE_CLASS_STATUS, code_to_category

SUCCESS = 0x0000
PENDING_STATUSES = (0xFF00, 0xFF01)
DUPLICATE_SOP_INSTANCE = 0x0111
RESOURCE_LIMITATION = 0x0213
_OUT_OF_RESOURCES_STATUSES = range(0xA700, 0xA800)
_MAX_ERROR_COMMENT_LENGTH = 64  # value representation LO

# The form of the tables in `pynetdicom.status`: the category and the meaning of each code.
type StatusTable = Mapping[int, tuple[str, str]]

STORAGE_STATUSES: StatusTable = STORAGE_SERVICE_CLASS_STATUS | {
    DUPLICATE_SOP_INSTANCE: ("Failure", "Duplicate SOP Instance")
}


class StoreStatus(IntEnum):
    """The statuses with which the local Storage SCP responds."""

    SUCCESS = SUCCESS
    OUT_OF_RESOURCES = 0xA700
    CANNOT_UNDERSTAND = 0xC000
    CONFLICTING_INSTANCE = 0xC001


class SendOutcome(StrEnum):
    """What a C-STORE or STOW-RS response means for the instance."""

    STORED = auto()
    REFUSED = auto()
    RETRYABLE_FAILURE = auto()


@dataclass(frozen=True)
class SendResult:
    """The outcome of sending one instance. `description` is empty after a success without a warning."""

    outcome: SendOutcome
    description: str = ""
    error_comment: str = field(default="", repr=False)  # received text, which can name the patient


def format_status(code: int, table: StatusTable = STORAGE_STATUSES) -> str:
    """Format a status or a Failure Reason with its meaning."""
    _, meaning = table.get(code, ("", "unknown meaning"))
    return f"0x{code:04X} ({meaning})"


def sanitize_error_comment(value: object) -> str:
    """Limit a received ErrorComment to printable characters and to the length of its value representation."""
    text = str(value or "")[:_MAX_ERROR_COMMENT_LENGTH]
    return "".join(character if character.isprintable() else " " for character in text).strip()


def classify_failure(code: int) -> SendOutcome:
    """Classify the failure status of a C-STORE response, or the Failure Reason of a STOW-RS response."""
    if code == DUPLICATE_SOP_INSTANCE:  # the usual response to an instance whose first response was lost
        return SendOutcome.STORED
    if code == RESOURCE_LIMITATION or code in _OUT_OF_RESOURCES_STATUSES:
        return SendOutcome.RETRYABLE_FAILURE
    return SendOutcome.REFUSED


def classify_c_store_response(code: int, error_comment: object = None) -> SendResult:
    """Classify a C-STORE response by its Status."""
    if code == SUCCESS:
        return SendResult(SendOutcome.STORED)
    comment = sanitize_error_comment(error_comment)
    if code_to_category(code) == STATUS_WARNING:
        return SendResult(SendOutcome.STORED, f"warning {format_status(code)}", comment)
    return SendResult(classify_failure(code), f"status {format_status(code)}", comment)


def create_failure_status(failure: StoreStatus, reason: str) -> Dataset:
    """Create the status of a C-STORE response, with as much of `reason` as ErrorComment can contain."""
    status = Dataset()
    status.Status = failure.value
    status.ErrorComment = reason.encode("ascii", "replace").decode()[:_MAX_ERROR_COMMENT_LENGTH]
    return status
