"""The audit trail. Its entries name cases and series, never patients."""

import logging
import re
import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from daemon.database.connection import Connection
from daemon.system.logs import logger

# The actor of the events that no user caused.
NODE_ACTOR = "node"
_REDACTED_DETAIL = "(text removed by a purge)"
# The events whose text can contain the UID of a series or an instance.
_EVENTS_WITH_UIDS = "('paired', 'fetched', 'repaired', 'replaced', 'conflict')"
_ALERT_BATCH_SIZE = 100


def quote_comment(comment: str) -> str:
    """Put a user's comment on one line, between the delimiters that `mask_comments` recognizes."""
    words = comment.replace("»", ">").split()
    return f"«{' '.join(words)}»"


def mask_comments(detail: str) -> str:
    """Remove users' comments for the log and the webhook, since a comment can name the patient."""
    return re.sub("«[^»]*»", "«…»", detail)


@dataclass(frozen=True)
class AuditEntry:
    """One event, with the user or `NODE_ACTOR` that caused it."""

    id: int
    timestamp: float
    actor: str
    event: str
    case_id: int | None
    detail: str


class AuditLog:
    """The table `audit`, which is also the queue of the webhook."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def _select_entries(self, clauses: str, *parameters: Any) -> list[AuditEntry]:
        rows = self._connection.execute(
            f"SELECT id, at, actor, event, case_id, detail FROM audit {clauses}", *parameters
        )
        return [
            AuditEntry(
                id=row["id"],
                timestamp=row["at"],
                actor=row["actor"],
                event=row["event"],
                case_id=row["case_id"],
                detail=row["detail"],
            )
            for row in rows
        ]

    def record_event(
        self, event: str, detail: str, case_id: int | None = None, *, actor: str = NODE_ACTOR, alert: bool = False
    ) -> None:
        """Store and log an entry. With `alert`, also queue it for the webhook."""
        self._connection.insert_row(
            "audit",
            {"at": time.time(), "actor": actor, "event": event, "case_id": case_id, "detail": detail, "to_post": alert},
        )
        level = logging.WARNING if alert else logging.INFO
        logger.log(level, mask_comments(detail), extra={"event": event, "case": case_id})

    def list_entries(self, case_id: int | None = None, limit: int = 1000) -> list[AuditEntry]:
        """Return the newest entries, of one case or of all, in chronological order."""
        if case_id is None:
            entries = self._select_entries("ORDER BY id DESC LIMIT ?", limit)
        else:
            entries = self._select_entries("WHERE case_id = ? ORDER BY id DESC LIMIT ?", case_id, limit)
        return entries[::-1]

    def list_pending_alerts(self) -> list[AuditEntry]:
        """Return the oldest alerts that the webhook has not accepted yet."""
        return self._select_entries("WHERE to_post ORDER BY id LIMIT ?", _ALERT_BATCH_SIZE)

    def mark_alert_posted(self, entry_id: int) -> None:
        """Remove an entry from the queue of the webhook."""
        self._connection.execute("UPDATE audit SET to_post = 0 WHERE id = ?", entry_id)

    def redact_entries(self, case_ids: Collection[int], uids: set[str]) -> None:
        """Replace the text of the entries about `case_ids`, and of those that contain one of `uids` as a word."""
        for entry in self._select_entries(f"WHERE event IN {_EVENTS_WITH_UIDS}"):
            if uids.intersection(re.split("[ ,]", entry.detail)):
                self._connection.execute("UPDATE audit SET detail = ? WHERE id = ?", _REDACTED_DETAIL, entry.id)
        for case_id in case_ids:
            self._connection.execute("UPDATE audit SET detail = ? WHERE case_id = ?", _REDACTED_DETAIL, case_id)
