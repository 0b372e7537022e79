"""Delivery of the outbox. Each destination has its own sender, so that no destination delays another."""

from collections.abc import Iterator, Sequence
from functools import partial

from pydicom.uid import UID

from daemon.config.schema import PeerConfig
from daemon.database.audit import quote_comment
from daemon.database.outbox import DamagedFileError
from daemon.domain.delivery import Delivery, SendJob
from daemon.domain.enums import DeliveryState
from daemon.services.context import NodeContext
from daemon.services.peers import check_peer_unchanged, create_endpoint, create_local_settings, create_web_endpoint
from daemon.services.storage_scp import record_commitment_report
from daemon.services.supervisor import send_heartbeat
from daemon.system.errors import DependencyError
from daemon.system.logs import format_exception_location
from dicom_io.net.dicomweb import open_web_client, store_instance
from dicom_io.net.errors import PeerConnectionError, RequestRefusedError
from dicom_io.net.status import SendOutcome, SendResult
from dicom_io.net.storage_commitment import open_commitment_scu
from dicom_io.net.storage_scu import open_storage_scu
from dicom_io.writers.datasets import generate_uid
from dicom_io.writers.files import TRANSFER_SYNTAX_UID

_MAX_READ_ATTEMPTS = 3
# The time for which a peer can send its Storage Commitment report on the association of the request.
_COMMITMENT_REPORT_WAIT_SECONDS = 0.5


class _RetryLaterError(Exception):
    """A send job is unfinished for a reason other than a failure of the connection."""


def _append_error_comment(description: str, error_comment: str) -> str:
    """Quote a peer's ErrorComment as a user's comment is, which keeps it out of the log and the webhook."""
    return f"{description}: {quote_comment(error_comment)}" if error_comment else description


class DestinationSender:
    """Sends the due cases of one destination, by C-STORE or STOW-RS."""

    def __init__(self, context: NodeContext, destination: str) -> None:
        self._context = context
        self._outbox = context.database.outbox
        self._destination = destination
        self._read_failure_reason: str | None = None

    def poll_once(self) -> bool:
        """Attempt the next due send job, and return whether there was one."""
        send_job = self._outbox.get_next_send_job(self._destination)
        if send_job is None:
            return False
        try:
            self._send_job(send_job)
        except RequestRefusedError as error:
            self._schedule_retry(send_job, _append_error_comment(str(error), error.error_comment))
        except (PeerConnectionError, _RetryLaterError) as error:
            self._schedule_retry(send_job, str(error))
        except RuntimeError:  # pynetdicom raises this for a request on an association that has just closed
            self._schedule_retry(send_job, "the association closed before the request was sent")
        except DependencyError:
            raise
        except Exception as error:  # one case must not block the queue of its destination
            self._schedule_retry(send_job, format_exception_location(error))
        self._outbox.finalize_case_delivery(send_job.case_id)
        return True

    def _schedule_retry(self, send_job: SendJob, reason: str) -> None:
        self._outbox.schedule_retry(send_job.case_id, self._destination, reason, self._context.config.delivery)

    def _send_job(self, send_job: SendJob) -> None:
        peer = self._context.config.peers.get(self._destination)
        if peer is None or not peer.is_destination:
            raise _RetryLaterError("the peer is no longer a destination in the config")
        self._read_failure_reason = None
        pending_deliveries = [delivery for delivery in send_job.deliveries if delivery.state == DeliveryState.PENDING]
        if pending_deliveries and peer.dicomweb:
            self._send_by_stow(pending_deliveries, peer)
        elif pending_deliveries:
            self._send_by_c_store(pending_deliveries, peer)
        if self._read_failure_reason:
            raise _RetryLaterError(self._read_failure_reason)
        if peer.commitment:
            self._request_commitment(send_job.case_id, peer)
            self._schedule_commitment_check(send_job.case_id)
        else:  # a reload may have disabled commitment
            for delivery in send_job.deliveries:
                if delivery.state == DeliveryState.UNCOMMITTED:
                    self._outbox.set_delivery_state(delivery, DeliveryState.SENT, delivery.detail)

    def _iter_pending(self, deliveries: Sequence[Delivery], peer: PeerConfig) -> Iterator[Delivery]:
        """Yield each delivery that has not been cancelled by the time of its transfer."""
        for delivery in deliveries:
            send_heartbeat()
            if self._context.stopping.is_set():
                raise _RetryLaterError("the node is stopping")
            check_peer_unchanged(self._context.config, self._destination, peer)
            if self._outbox.is_pending(delivery):
                yield delivery

    def _read_verified_file(self, delivery: Delivery) -> bytes | None:
        """Return the content, or record the failure and return None. An I/O error may be transient and is retried."""
        try:
            return self._outbox.read_file(delivery)
        except DamagedFileError as error:
            self._outbox.set_delivery_state(delivery, DeliveryState.REFUSED, str(error))
        except OSError as error:
            reason = f"the result file cannot be read: {error.strerror}"
            if delivery.attempt_count + 1 >= _MAX_READ_ATTEMPTS:
                self._outbox.set_delivery_state(delivery, DeliveryState.REFUSED, reason)
            else:
                self._outbox.set_delivery_state(delivery, DeliveryState.PENDING, reason)
                self._read_failure_reason = reason
        return None

    def _send_by_c_store(self, deliveries: Sequence[Delivery], peer: PeerConfig) -> None:
        node = self._context.config.node
        endpoint = create_endpoint(node, peer)
        sop_class_uids = {delivery.sop_class_uid for delivery in deliveries}
        with open_storage_scu(create_local_settings(node), endpoint, sop_class_uids, TRANSFER_SYNTAX_UID) as scu:
            for delivery in self._iter_pending(deliveries, peer):
                if not scu.is_accepted(delivery.sop_class_uid):
                    reason = f"{endpoint} does not accept {UID(delivery.sop_class_uid).name}"
                    self._outbox.set_delivery_state(delivery, DeliveryState.REFUSED, reason)
                elif not scu.is_established:
                    raise PeerConnectionError(f"{endpoint} closed the association")
                elif content := self._read_verified_file(delivery):
                    result = scu.send_c_store(content, delivery.sop_class_uid, delivery.sop_instance_uid)
                    if result is None:
                        reason = f"the association with {endpoint} closed or timed out before the C-STORE response"
                        result = SendResult(SendOutcome.RETRYABLE_FAILURE, reason)
                    self._record_result(delivery, result, peer)

    def _send_by_stow(self, deliveries: Sequence[Delivery], peer: PeerConfig) -> None:
        node = self._context.config.node
        with open_web_client(create_web_endpoint(node, peer), node.network_timeout.total_seconds()) as client:
            for delivery in self._iter_pending(deliveries, peer):
                if content := self._read_verified_file(delivery):
                    self._record_result(delivery, store_instance(client, content), peer)

    def _record_result(self, delivery: Delivery, result: SendResult, peer: PeerConfig) -> None:
        detail = _append_error_comment(result.description, result.error_comment)
        match result.outcome:
            case SendOutcome.STORED:
                state = DeliveryState.UNCOMMITTED if peer.commitment else DeliveryState.SENT
                self._outbox.set_delivery_state(delivery, state, detail)
            case SendOutcome.REFUSED:
                self._outbox.set_delivery_state(delivery, DeliveryState.REFUSED, detail)
            case SendOutcome.RETRYABLE_FAILURE:
                self._outbox.set_delivery_state(delivery, DeliveryState.PENDING, detail)
                raise _RetryLaterError(detail)

    def _get_commitment_delays(self, case_id: int) -> dict[int, float]:
        """Return, by ID, the seconds until a commitment request is due for each uncommitted delivery."""
        timeout_seconds = self._context.config.delivery.commitment_timeout.total_seconds()
        now = self._context.database.clock.get_time()
        request_times = self._outbox.commitments.get_request_times(case_id, self._destination)
        return {
            delivery_id: 0 if request_time is None else max(request_time + timeout_seconds - now, 0)
            for delivery_id, request_time in request_times.items()
        }

    def _request_commitment(self, case_id: int, peer: PeerConfig) -> None:
        """Request Storage Commitment for the deliveries that are due, under a new Transaction UID (PS3.4 J.3.2.1.2)."""
        delays = self._get_commitment_delays(case_id)
        deliveries = [delivery for delivery in self._outbox.list_deliveries(case_id) if delays.get(delivery.id) == 0]
        if not deliveries:
            return
        node = self._context.config.node
        commitments = self._outbox.commitments
        transaction_uid = generate_uid(node.uid_root)
        on_report = partial(record_commitment_report, self._context, self._destination)
        with open_commitment_scu(create_local_settings(node), create_endpoint(node, peer), on_report) as scu:
            commitments.record_request(case_id, transaction_uid, deliveries)
            try:
                scu.request_commitment(transaction_uid, deliveries)
            except PeerConnectionError, RuntimeError:
                commitments.reset_request_times(deliveries)
                raise
            self._context.stopping.wait(_COMMITMENT_REPORT_WAIT_SECONDS)
        if any(self._outbox.is_pending(delivery) for delivery in deliveries):
            raise _RetryLaterError("Storage Commitment failed")

    def _schedule_commitment_check(self, case_id: int) -> None:
        if delays := self._get_commitment_delays(case_id):
            reason = "Storage Commitment is outstanding"
            settings = self._context.config.delivery
            self._outbox.schedule_retry(case_id, self._destination, reason, settings, min(delays.values()))
