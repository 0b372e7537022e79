"""The transfers that are in progress, and the recording of how each one ends."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from pynetdicom import Association

from daemon.database.node_database import NodeDatabase
from daemon.domain.transfer import Transfer

# An association that a gateway keeps open for hours must not delay the cases of its patients indefinitely.
MIN_IDLE_SECONDS = 300.0
_MAX_REFUSED_INSTANCES = 20_000


@dataclass
class _OpenTransfer:
    """Times are those of `time.monotonic`."""

    transfer: Transfer = field(default_factory=Transfer)
    arrival_times: dict[str, float] = field(default_factory=dict)  # of the newest instance, by series UID
    last_series_uids: dict[str, str] = field(default_factory=dict)  # by patient key
    is_retrieve: bool = False
    has_ended: bool = False  # and is kept only until the database can be written


class TransferTracker:
    """Tracks the transfer of each association. The database lock is always acquired before the tracker's lock."""

    def __init__(self, database: NodeDatabase) -> None:
        self._database = database
        self._lock = threading.Lock()
        self._open_transfers: dict[Association, _OpenTransfer] = {}

    def _get_open_transfer(self, association: Association) -> _OpenTransfer:
        return self._open_transfers.setdefault(association, _OpenTransfer())

    def get_transfer_id(self, association: Association) -> str:
        """Return the ID under which the instances of `association` are stored."""
        with self._lock:
            return self._get_open_transfer(association).transfer.id

    def record_instance(self, association: Association, patient_key: str, series_uid: str) -> bool:
        """Record an instance, and return whether its series differs from that of the patient's previous instance."""
        with self._lock:
            entry = self._get_open_transfer(association)
            entry.transfer.start_times.setdefault(series_uid, self._database.clock.get_time())
            entry.arrival_times[series_uid] = time.monotonic()
            previous_uid = entry.last_series_uids.get(patient_key, series_uid)
            entry.last_series_uids[patient_key] = series_uid
        return previous_uid != series_uid

    def record_refusal(self, association: Association, sop_instance_uid: str, series_uid: str | None) -> None:
        """Record an image that the node refused. If its series is unknown, the whole transfer is not clean."""
        with self._lock:
            transfer = self._get_open_transfer(association).transfer
            if series_uid and len(transfer.refused_instances) < _MAX_REFUSED_INSTANCES:
                transfer.refused_instances[sop_instance_uid] = series_uid
            else:
                transfer.problem = "the node refused an image of its transfer"

    def get_open_ids(self) -> list[str]:
        """Return the IDs of the transfers whose end has not been recorded."""
        with self._lock:
            return [entry.transfer.id for entry in self._open_transfers.values()]

    def get_active_series(self, patient_key: str) -> set[str]:
        """Return the UID of the patient's most recent series in each open transfer."""
        with self._lock:
            entries = self._open_transfers.values()
            return {entry.last_series_uids[patient_key] for entry in entries if patient_key in entry.last_series_uids}

    def get_last_arrival_time(self, series_uid: str) -> float | None:
        """Return the `time.monotonic` of the newest instance of a series in any open transfer, or of its request."""
        with self._lock:
            times = [entry.arrival_times.get(series_uid) for entry in self._open_transfers.values()]
        return max((arrival_time for arrival_time in times if arrival_time is not None), default=None)

    def _record_series_ends(self, entry: _OpenTransfer, series_uids: list[str]) -> None:
        """Record how the transfer of `series_uids` ended, and schedule their patients. Call in a transaction."""
        database = self._database
        with self._lock:
            transfer = entry.transfer
            retrieve_ids = [other.transfer.id for other in self._open_transfers.values() if other.is_retrieve]
            affected_uids = {*series_uids, *transfer.refused_instances.values()}
            database.transfers.record_refused_instances(transfer)
            if transfer.problem:
                database.transfers.record_problem(transfer)
            else:
                for series_uid in series_uids:
                    database.transfers.record_series_end(transfer, series_uid, retrieve_ids)
            # A C-MOVE can use an association for each instance, and continues after each one has closed.
            for other in self._open_transfers.values():
                if other.is_retrieve and not other.arrival_times.keys().isdisjoint(series_uids):
                    other.arrival_times.update(dict.fromkeys(other.arrival_times, time.monotonic()))
        for patient_key in {database.series.find_patient_key(series_uid) for series_uid in affected_uids}:
            if patient_key:
                database.match_queue.schedule_matching(patient_key)

    def end_transfer(self, association: Association, problem: str | None = None) -> None:
        """Record the end of the transfer of `association`, which is clean unless there is a `problem`.

        Only the first call for an association counts. If this raises, `record_ended_transfers` repeats it.
        """
        with self._lock:
            entry = self._open_transfers.get(association)
            if entry is None:
                return
            if not entry.has_ended:
                entry.transfer.problem = entry.transfer.problem or problem
                entry.has_ended = True
            series_uids = list(entry.transfer.start_times)
            patient_keys = list(entry.last_series_uids)
        with self._database.transaction():
            self._record_series_ends(entry, series_uids)
        with self._database.transaction():  # so that no match sees the transfer as open after it was scheduled
            with self._lock:
                self._open_transfers.pop(association, None)
            for patient_key in patient_keys:
                self._database.match_queue.schedule_matching(patient_key)

    def _end_idle_series(self, entry: _OpenTransfer, cutoff_time: float) -> None:
        with self._lock:
            idle_uids = [uid for uid, arrival_time in entry.arrival_times.items() if arrival_time < cutoff_time]
        if not idle_uids:
            return
        with self._database.transaction():
            with self._lock:
                idle_uids = [uid for uid in idle_uids if entry.arrival_times.get(uid, cutoff_time) < cutoff_time]
            self._record_series_ends(entry, idle_uids)
            with self._lock:
                for series_uid in idle_uids:
                    del entry.arrival_times[series_uid]
                    del entry.transfer.start_times[series_uid]
                entry.last_series_uids = {
                    key: uid for key, uid in entry.last_series_uids.items() if uid in entry.arrival_times
                }
                if entry.transfer.problem:  # so that its rows no longer count as those of an open transfer
                    entry.transfer.id = Transfer().id

    def record_ended_transfers(self, network_timeout_seconds: float) -> None:
        """End the transfers of closed associations, and of the series that an open association has long left.

        An association that outlasts `network_timeout_seconds` has had other traffic, so its peer has not stalled.
        """
        cutoff_time = time.monotonic() - max(MIN_IDLE_SECONDS, 2 * network_timeout_seconds)
        with self._lock:
            entries = list(self._open_transfers.items())
        for association, entry in entries:
            if entry.has_ended or not (association.is_established or entry.is_retrieve):
                self.end_transfer(association, "its transfer was aborted")
            elif not entry.is_retrieve:
                self._end_idle_series(entry, cutoff_time)

    @contextmanager
    def track_retrieve(self, association: Association, patient_key: str, series_uid: str) -> Iterator[None]:
        """Keep a series incomplete unless the block ends without an exception.

        The patient counts as being received until `end_transfer` is called for `association`.
        """
        self.record_instance(association, patient_key, series_uid)
        with self._lock:
            entry = self._get_open_transfer(association)
            entry.is_retrieve = True
        transfer = entry.transfer
        try:
            self._database.transfers.record_progress(transfer.id, series_uid)
            yield
            # The success also covers the instances that a C-MOVE has sent on other associations.
            transfer.start_times[series_uid] = self._database.clock.get_time()
        except BaseException:
            transfer.problem = "its retrieve did not succeed"
            raise
        finally:
            try:
                with self._database.transaction():
                    self._record_series_ends(entry, list(transfer.start_times))
            finally:
                with self._lock:
                    entry.transfer = Transfer()
                    entry.arrival_times = {}
