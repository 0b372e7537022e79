"""The tables `deliveries` and `shipments`: the instances to send, and the send jobs that group them."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from io import BytesIO
from pathlib import Path
from sqlite3 import Row
from typing import Any

from daemon.config.schema import DeliveryConfig
from daemon.database.audit import AuditLog, mask_comments
from daemon.database.cases import CaseRepository
from daemon.database.commitments import CommitmentRepository
from daemon.database.connection import Connection
from daemon.domain.case import REPORT_DUE, REPORT_WRITTEN, Case
from daemon.domain.delivery import Delivery, SendJob, format_instance_count
from daemon.domain.enums import CaseState, DeliveryState
from daemon.domain.job import REPORT_OUTPUT, JobResult
from daemon.domain.transitions import CaseEvent
from daemon.system.filesystem import compute_checksum
from dicom_io.readers.files import read_header
from pipeline.core.errors import InvalidInputError

# After each this many failed attempts, an instance moves behind the others of its send job.
_ATTEMPTS_PER_PRIORITY_STEP = 3
_MAX_BACKOFF_EXPONENT = 20
_IS_OPEN = "state IN ('pending', 'uncommitted')"
_DELIVERY_COLUMNS = """id, case_id, destination, output, path, sop_class, sop_uid, series_uid, state, detail, attempts,
    transaction_uid, checksum"""


class DamagedFileError(Exception):
    """A result file differs from what the worker wrote."""


def _parse_delivery(row: Row) -> Delivery:
    return Delivery(
        id=row["id"],
        case_id=row["case_id"],
        destination=row["destination"],
        output=row["output"],
        relative_path=row["path"],
        sop_class_uid=row["sop_class"],
        sop_instance_uid=row["sop_uid"],
        series_instance_uid=row["series_uid"],
        state=DeliveryState(row["state"]),
        detail=row["detail"],
        attempt_count=row["attempts"],
        transaction_uid=row["transaction_uid"],
        checksum=row["checksum"],
    )


def _format_refusals(refused_deliveries: Iterable[Delivery]) -> str:
    """Show one Error Comment for each status, since a peer may write a different one for each instance."""
    details_by_group = defaultdict(list)
    for delivery in refused_deliveries:
        details_by_group[delivery.destination, delivery.output, mask_comments(delivery.detail)].append(delivery.detail)
    return "; ".join(
        f"{format_instance_count(len(details))} of {output} did not reach {destination}: {details[0]}"
        for (destination, output, _), details in details_by_group.items()
    )


class Outbox:
    """Tracks each result instance to each destination, and ends a case when its last delivery has ended.

    A delivery is open while it is pending or uncommitted. A send job exists while a case has open deliveries to a
    destination, and holds their retry schedule.
    """

    def __init__(self, connection: Connection, audit: AuditLog, cases: CaseRepository, results_directory: Path) -> None:
        self._connection = connection
        self._audit = audit
        self._cases = cases
        self._results_directory = results_directory
        self.commitments = CommitmentRepository(connection, audit)

    def _select_deliveries(self, clauses: str, *parameters: Any) -> list[Delivery]:
        rows = self._connection.execute(f"SELECT {_DELIVERY_COLUMNS} FROM {clauses}", *parameters)
        return [_parse_delivery(row) for row in rows]

    def list_deliveries(self, case_id: int) -> list[Delivery]:
        """Return the deliveries of a case in the order in which they were queued."""
        return self._select_deliveries("deliveries WHERE case_id = ? ORDER BY id", case_id)

    def count_deliveries(self, case_id: int) -> dict[str, dict[str, int]]:
        """Count the deliveries of a case by destination, then by state."""
        rows = self._connection.execute(
            """SELECT destination, state, count(*) AS delivery_count FROM deliveries WHERE case_id = ?
               GROUP BY destination, state""",
            case_id,
        )
        counts: dict[str, dict[str, int]] = {}
        for row in rows:
            counts.setdefault(row["destination"], {})[row["state"]] = row["delivery_count"]
        return counts

    def list_destinations(self) -> set[str]:
        """Return the destinations that have a send job."""
        return {row["destination"] for row in self._connection.execute("SELECT DISTINCT destination FROM shipments")}

    def count_backlog(self) -> dict[str, int]:
        """Count the open deliveries of each destination that has any."""
        rows = self._connection.execute(
            f"""SELECT destination, count(*) AS delivery_count FROM shipments
                JOIN deliveries USING (case_id, destination) WHERE {_IS_OPEN} GROUP BY destination"""
        )
        return {row["destination"]: row["delivery_count"] for row in rows}

    def enqueue_outputs(
        self,
        case: Case,
        result: JobResult,
        outputs_by_destination: Mapping[str, Collection[str]],
        checksums: Mapping[Path, str],
    ) -> None:
        """Queue for each destination the files of its outputs, each under the name of the output that it really is."""
        files = result.files
        for destination, outputs in outputs_by_destination.items():
            # By UID, since two outputs can share instances: a rigid series that replaces the deformed one goes once.
            instances = {
                file.sop_instance_uid: (output, file) for output in files if output in outputs for file in files[output]
            }
            for output, file in instances.values():
                values = {
                    "case_id": case.id,
                    "destination": destination,
                    "output": result.substitutes.get(output, output),
                    "path": str(file.path.relative_to(self._results_directory)),
                    "sop_class": file.sop_class_uid,
                    "sop_uid": file.sop_instance_uid,
                    "series_uid": file.series_instance_uid,
                    "state": DeliveryState.UNWRITTEN if output == REPORT_OUTPUT else DeliveryState.PENDING,
                    "checksum": checksums.get(file.path),
                }
                self._connection.insert_row("deliveries", values)
        self._enqueue_send_jobs(case)

    def _enqueue_send_jobs(self, case: Case) -> None:
        self._connection.execute(
            f"""INSERT OR REPLACE INTO shipments (case_id, destination, since)
                SELECT DISTINCT case_id, destination, ? FROM deliveries WHERE case_id = ? AND {_IS_OPEN}""",
            self._connection.clock.get_time(),
            case.id,
        )

    def record_report_result(self, case: Case, failure_reason: str | None, checksum: str | None = None) -> None:
        """Queue or refuse the report, which is written after the other results under UIDs reserved with them."""
        self._cases.update_case(case, report_status=failure_reason or REPORT_WRITTEN)
        updated_rows = self._connection.execute(
            """UPDATE deliveries SET state = ?, detail = ?, checksum = ?
               WHERE case_id = ? AND state = 'unwritten' RETURNING id""",
            DeliveryState.REFUSED if failure_reason else DeliveryState.PENDING,
            failure_reason or "",
            checksum,
            case.id,
        )
        if updated_rows:
            self._enqueue_send_jobs(case)
            self.finalize_case_delivery(case.id)

    def get_next_send_job(self, destination: str) -> SendJob | None:
        """Return the job that has been due the longest. An instance that keeps breaking the association goes last."""
        case_id = self._connection.fetch_value(
            "SELECT case_id FROM shipments WHERE destination = ? AND next_try <= ? ORDER BY next_try, case_id LIMIT 1",
            destination,
            self._connection.clock.get_time(),
        )
        if case_id is None:
            return None
        deliveries = self._select_deliveries(
            f"deliveries WHERE case_id = ? AND destination = ? AND {_IS_OPEN} ORDER BY attempts / ?, id",
            case_id,
            destination,
            _ATTEMPTS_PER_PRIORITY_STEP,
        )
        return SendJob(case_id, deliveries)

    def read_file(self, delivery: Delivery) -> bytes:
        """Read the file of `delivery`. Raises OSError, or `DamagedFileError` if it is not what was written."""
        content = (self._results_directory / delivery.relative_path).read_bytes()
        if delivery.checksum is None:
            try:
                read_header(BytesIO(content))
            except InvalidInputError as error:
                raise DamagedFileError(f"the result file is damaged: {error}") from None
        elif compute_checksum(content) != delivery.checksum:
            raise DamagedFileError("the result file is damaged: its checksum has changed since it was written")
        return content

    def has_lost_files(self, case_id: int) -> bool:
        """Return whether a file that could not be delivered is missing or damaged."""
        for delivery in self.list_deliveries(case_id):
            is_unwritten_report = delivery.output == REPORT_OUTPUT and not delivery.checksum
            if delivery.state != DeliveryState.REFUSED or is_unwritten_report:
                continue
            try:
                self.read_file(delivery)
            except FileNotFoundError, DamagedFileError:
                return True
            except OSError:  # an I/O error may be transient
                continue
        return False

    def is_pending(self, delivery: Delivery) -> bool:
        """Return whether `delivery` is still pending; a user or a newer case may have cancelled it."""
        return bool(
            self._connection.execute("SELECT 1 FROM deliveries WHERE id = ? AND state = 'pending'", delivery.id)
        )

    def set_delivery_state(self, delivery: Delivery, state: DeliveryState, detail: str = "") -> None:
        """Record the result of an attempt. An instance that was cancelled in transit and arrived counts as sent.

        The change is not synced, so after a power failure the last few instances are sent again, under the same UIDs.
        """
        self._connection.execute_without_fsync(
            f"""UPDATE deliveries SET attempts = attempts + 1, detail = iif({_IS_OPEN}, ?2, ?4), state = CASE
               WHEN state != 'cancelled' THEN ?1 WHEN ?1 IN ('sent', 'uncommitted') THEN 'sent' ELSE state END
               WHERE id = ?3""",
            state,
            detail,
            delivery.id,
            mask_comments(detail),  # the patient may have been purged during the transfer
        )

    def record_commitment_result(
        self,
        destination: str,
        transaction_uid: str,
        committed_uids: Iterable[str],
        failed_uids: Mapping[str, int | None],
    ) -> None:
        """Apply a Storage Commitment report. `failed_uids` maps each SOP Instance UID to its Failure Reason."""
        with self._connection.transaction():
            case_id = self.commitments.apply_report(destination, transaction_uid, set(committed_uids), failed_uids)
            if case_id is not None:
                self.finalize_case_delivery(case_id)

    def schedule_retry(
        self,
        case_id: int,
        destination: str,
        reason: str,
        settings: DeliveryConfig,
        commitment_delay_seconds: float | None = None,
    ) -> None:
        """Postpone a send job with exponential backoff, and alert once when it is older than `alert_after`.

        `commitment_delay_seconds` is the time until the next commitment request. The job keeps its backoff within that
        time, since a report can queue instances again.
        """
        now = self._connection.clock.get_time()
        with self._connection.transaction():
            rows = self._connection.execute(
                "SELECT failures, since, alerted FROM shipments WHERE case_id = ? AND destination = ?",
                case_id,
                destination,
            )
            if not rows:  # the deliveries were cancelled during the attempt
                return
            (job,) = rows
            backoff = settings.first_retry * 2 ** min(job["failures"], _MAX_BACKOFF_EXPONENT)
            delay_seconds = min(backoff, settings.longest_retry).total_seconds()
            if commitment_delay_seconds is None:
                next_action = f"retrying in {delay_seconds:g} s"
            else:
                delay_seconds = min(delay_seconds, commitment_delay_seconds)
                next_action = f"requesting again in {commitment_delay_seconds:.0f} s"
            is_overdue = now - job["since"] >= settings.alert_after.total_seconds()
            self._connection.execute(
                """UPDATE shipments SET failures = failures + 1, next_try = ?, alerted = ?
                   WHERE case_id = ? AND destination = ?""",
                now + delay_seconds,
                is_overdue,
                case_id,
                destination,
            )
            case_reason = f"{destination}: {reason}; {next_action}"
            self._cases.set_reason(case_id, case_reason)
            if is_overdue and not job["alerted"]:
                self._audit.record_event("undeliverable", case_reason, case_id, alert=True)
            elif job["failures"] == 0:
                self._audit.record_event("postponed", case_reason, case_id)

    def reset_retry_times(self) -> None:
        """Make every postponed send job due now."""
        self._connection.execute("UPDATE shipments SET next_try = 0")

    def _format_success(self, case_id: int, deliveries: Sequence[Delivery]) -> str:
        summary = f"{format_instance_count(len(deliveries))} delivered"
        if warning_count := sum(bool(delivery.detail) for delivery in deliveries):
            summary += f", {warning_count} with a warning"
        return f"{summary}; {self._cases.get_quality_record(case_id).reason or ''}"

    def finalize_case_delivery(self, case_id: int) -> None:
        """Delete the send jobs that have no open delivery. With the last one, the case becomes done or failed."""
        with self._connection.transaction():
            self._connection.execute(
                f"""DELETE FROM shipments WHERE case_id = ?1 AND destination NOT IN
                    (SELECT destination FROM deliveries WHERE case_id = ?1 AND {_IS_OPEN})""",
                case_id,
            )
            self.commitments.delete_transactions(case_id)
            case = self._cases.get_case(case_id)
            if case.state != CaseState.SENDING:
                return
            if self._connection.execute("SELECT 1 FROM shipments WHERE case_id = ?", case_id):
                return
            deliveries = self.list_deliveries(case_id)
            if any(delivery.state == DeliveryState.UNWRITTEN for delivery in deliveries):
                return
            refused_deliveries = [delivery for delivery in deliveries if delivery.state == DeliveryState.REFUSED]
            if refused_deliveries:
                self._cases.apply_event(case, CaseEvent.FAIL, _format_refusals(refused_deliveries))
            else:
                self._cases.apply_event(case, CaseEvent.FINISH, self._format_success(case_id, deliveries))

    def cancel_deliveries(self, case: Case) -> None:
        """Send nothing more of `case`. An uncommitted instance has arrived, so it counts as sent.

        Also remove the peers' Error Comments, which can name the patient; a purge relies on this.
        """
        self._connection.execute(
            f"""UPDATE deliveries SET state = iif(state = 'uncommitted', 'sent', 'cancelled')
                WHERE case_id = ? AND ({_IS_OPEN} OR state = 'unwritten')""",
            case.id,
        )
        self._connection.execute("DELETE FROM shipments WHERE case_id = ?", case.id)
        self.commitments.delete_transactions(case.id)
        for delivery in self.list_deliveries(case.id):
            masked_detail = mask_comments(delivery.detail)
            if masked_detail != delivery.detail:
                self._connection.execute("UPDATE deliveries SET detail = ? WHERE id = ?", masked_detail, delivery.id)

    def requeue_deliveries(self, case: Case, *, include_delivered: bool = False) -> None:
        """Send the refused and postponed instances now, under the same UIDs. A failed report is written again."""
        if case.report_status is not None and not case.is_report_written:
            self._cases.update_case(case, report_status=REPORT_DUE)
        self._connection.execute(
            """UPDATE deliveries SET state = iif(output = ?, ?, 'pending'), attempts = 0, transaction_uid = NULL,
               commitment_failures = 0 WHERE case_id = ? AND (state = 'refused' OR ?)""",
            REPORT_OUTPUT,
            DeliveryState.PENDING if case.is_report_written else DeliveryState.UNWRITTEN,
            case.id,
            include_delivered,
        )
        self.commitments.reset_request_times(self.list_deliveries(case.id))
        self._enqueue_send_jobs(case)
