"""The entries of the outbox."""

from dataclasses import dataclass

from daemon.domain.enums import DeliveryState


@dataclass(frozen=True)
class Delivery:
    """One result instance for one destination."""

    id: int
    case_id: int
    destination: str  # the name of a peer
    output: str
    relative_path: str  # in the results directory
    sop_class_uid: str
    sop_instance_uid: str
    series_instance_uid: str
    state: DeliveryState
    detail: str  # the warning or error of the last attempt
    attempt_count: int
    transaction_uid: str | None  # of the Storage Commitment request
    checksum: str | None  # None for a file that is still unwritten, or was queued before database format 3


@dataclass(frozen=True)
class SendJob:
    """The pending and uncommitted deliveries of one case to one destination, in sending order."""

    case_id: int
    deliveries: list[Delivery]


def format_instance_count(count: int) -> str:
    """Format a number of instances for a message."""
    return "1 instance" if count == 1 else f"{count} instances"
