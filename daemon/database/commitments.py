"""The table `commitment_transactions`, and the Storage Commitment state of deliveries."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from sqlite3 import Row

from daemon.database.audit import AuditLog
from daemon.database.connection import Connection
from daemon.domain.delivery import Delivery, format_instance_count
from daemon.domain.enums import DeliveryState
from dicom_io.net.storage_commitment import (
    PERMANENT_FAILURE_REASONS,
    TRANSIENT_FAILURE_REASONS,
    format_commitment_failure,
)

# An instance is refused when its commitment has failed this many times.
_MAX_COMMITMENT_FAILURES = 3


class CommitmentRepository:
    """Records each Storage Commitment request, so that its report counts whenever it arrives.

    `deliveries.transaction_uid` is the first request since the instance was last sent. The report of that or of a
    later request applies to the delivery; that of an earlier request describes a previous transfer.
    """

    def __init__(self, connection: Connection, audit: AuditLog) -> None:
        self._connection = connection
        self._audit = audit

    def get_request_times(self, case_id: int, destination: str) -> dict[int, float | None]:
        """Return, by ID, when commitment was last requested for each uncommitted delivery. None means it is due."""
        rows = self._connection.execute(
            """SELECT id, iif(transaction_uid NOTNULL, commitment_requested, NULL) AS request_time FROM deliveries
               WHERE case_id = ? AND destination = ? AND state = 'uncommitted'""",
            case_id,
            destination,
        )
        return {row["id"]: row["request_time"] for row in rows}

    def record_request(self, case_id: int, transaction_uid: str, deliveries: Sequence[Delivery]) -> None:
        """Record a request. Call this before sending it, since the report can arrive before the response."""
        now = self._connection.clock.get_time()
        with self._connection.transaction():
            self._connection.insert_row("commitment_transactions", {"uid": transaction_uid, "case_id": case_id})
            for delivery in deliveries:
                self._connection.execute(
                    """UPDATE deliveries SET transaction_uid = coalesce(transaction_uid, ?), commitment_requested = ?
                       WHERE id = ? AND state = 'uncommitted'""",
                    transaction_uid,
                    now,
                    delivery.id,
                )

    def reset_request_times(self, deliveries: Sequence[Delivery]) -> None:
        """Make a request due now. The earlier transactions are kept, since their reports can still arrive."""
        with self._connection.transaction():
            for delivery in deliveries:
                self._connection.execute("UPDATE deliveries SET commitment_requested = NULL WHERE id = ?", delivery.id)

    def delete_transactions(self, case_id: int) -> None:
        """Delete the transactions of a case, unless a delivery still waits for a report."""
        self._connection.execute(
            """DELETE FROM commitment_transactions WHERE case_id = ?1
               AND NOT EXISTS (SELECT 1 FROM deliveries WHERE case_id = ?1 AND state = 'uncommitted')""",
            case_id,
        )

    def apply_report(
        self,
        destination: str,
        transaction_uid: str,
        committed_uids: Collection[str],
        failure_reasons: Mapping[str, int | None],
    ) -> int | None:
        """Update the deliveries that a report lists, and return their case ID, or None if none waits for the report.

        The keys of `failure_reasons` are SOP Instance UIDs. Call this within a transaction.
        """
        rows = self._connection.execute(
            """SELECT deliveries.id, deliveries.case_id, sop_uid, commitment_failures
               FROM commitment_transactions AS reported
               JOIN deliveries ON deliveries.case_id = reported.case_id
               JOIN commitment_transactions AS earliest ON earliest.uid = deliveries.transaction_uid
               WHERE reported.uid = ? AND destination = ? AND state = 'uncommitted' AND earliest.id <= reported.id""",
            transaction_uid,
            destination,
        )
        if not rows:
            return None
        case_id = rows[0]["case_id"]
        transient_failure_counts: Counter[int | None] = Counter()
        for row in rows:
            if row["sop_uid"] in failure_reasons:
                failure_reason = failure_reasons[row["sop_uid"]]
                if failure_reason in TRANSIENT_FAILURE_REASONS:
                    transient_failure_counts[failure_reason] += 1
                else:
                    self._record_failure(row, failure_reason)
            elif row["sop_uid"] in committed_uids:
                self._connection.execute("UPDATE deliveries SET state = 'committed' WHERE id = ?", row["id"])
        for failure_reason, count in transient_failure_counts.items():
            detail = (
                f"{destination}: {format_commitment_failure(failure_reason)} for {format_instance_count(count)}; "
                "the request is repeated after delivery.commitment_timeout"
            )
            self._audit.record_event("postponed", detail, case_id)
        return case_id

    def _record_failure(self, row: Row, failure_reason: int | None) -> None:
        """Queue the instance again, or refuse it if another transfer cannot succeed."""
        failure_count = row["commitment_failures"] + 1
        can_retry = failure_count < _MAX_COMMITMENT_FAILURES and failure_reason not in PERMANENT_FAILURE_REASONS
        self._connection.execute(
            "UPDATE deliveries SET state = ?, detail = ?, commitment_failures = ?, transaction_uid = NULL WHERE id = ?",
            DeliveryState.PENDING if can_retry else DeliveryState.REFUSED,
            format_commitment_failure(failure_reason),
            failure_count,
            row["id"],
        )
