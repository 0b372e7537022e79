"""The states of cases, deliveries and received instances. The values are stored, and shown to users."""

from enum import StrEnum


class CaseState(StrEnum):
    """The position of a case in its lifecycle."""

    WAITING = "waiting"  # an input is missing, or still arriving
    QUEUED = "queued"
    RUNNING = "running"
    SENDING = "sending"
    DONE = "done"
    HELD = "held"  # needs the decision of a user
    FAILED = "failed"
    SUPERSEDED = "superseded"  # another case replaces it
    EXPIRED = "expired"  # waited for longer than its route allows
    DISCARDED = "discarded"
    WITHDRAWN = "withdrawn"


TERMINAL_STATES = (CaseState.DONE, CaseState.SUPERSEDED, CaseState.EXPIRED, CaseState.DISCARDED, CaseState.WITHDRAWN)


class DeliveryState(StrEnum):
    """The progress of one instance towards one destination."""

    UNWRITTEN = "unwritten"  # a report that has its UIDs, but no file yet
    PENDING = "pending"
    UNCOMMITTED = "uncommitted"  # sent, and Storage Commitment is outstanding
    SENT = "sent"
    COMMITTED = "committed"
    REFUSED = "refused"
    CANCELLED = "cancelled"


DELIVERED_STATES = (DeliveryState.SENT, DeliveryState.COMMITTED)


class StoreOutcome(StrEnum):
    """The effect of a received instance on the spool."""

    NEW = "new"
    DUPLICATE = "duplicate"
    REPAIRED = "repaired"  # the stored file was missing or damaged
    REPLACED = "replaced"  # an edited RT Structure Set or RT Dose
    CONFLICT = "conflict"  # rejected: its SOPInstanceUID is stored with different content
