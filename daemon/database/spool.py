"""Durable storage of received instances."""

import hashlib
import os
import secrets
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from io import BytesIO
from pathlib import Path

from pydicom.uid import RTDoseStorage, RTStructureSetStorage

from daemon.database.audit import AuditLog
from daemon.database.conflicts import ConflictRecorder
from daemon.database.connection import Connection
from daemon.database.directories import INCOMING_SUFFIX, DirectoryRegistry
from daemon.database.match_queue import MATCH_INTERVAL_SECONDS, MatchQueue
from daemon.database.series import SeriesRepository
from daemon.database.transfers import TransferRepository
from daemon.domain.enums import StoreOutcome
from daemon.domain.identity import get_patient_key
from daemon.domain.series import Instance
from daemon.system.filesystem import is_present, sync_path
from dicom_io.readers.files import MAX_INFLATED_BYTES, has_same_content, read_header, read_tags
from dicom_io.readers.headers import Header

_WRITER_THREAD_COUNT = 4
# Planning systems export edited contours and doses under the previous SOPInstanceUID.
_REPLACEABLE_SOP_CLASSES = (RTStructureSetStorage, RTDoseStorage)
_AUDIT_TEXTS = {
    StoreOutcome.REPAIRED: "the stored file was missing or damaged, and is repaired",
    StoreOutcome.REPLACED: "the content differs, and replaces the stored instance",
}


def _compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _is_intact(instance: Instance) -> bool:
    """Verify the digest of a stored file. An unreadable file counts as damaged, since replacing it loses nothing."""
    try:
        return _compute_digest(instance.path.read_bytes()) == instance.digest
    except OSError:
        return False


def _write_synced(content: bytes, path: Path, file_opened: threading.Event) -> None:
    """Write with O_DSYNC: one system call writes and syncs, so the thread need not wait for the GIL in between."""
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_DSYNC, 0o600)
    finally:
        file_opened.set()
    try:
        written_bytes = 0
        while written_bytes < len(content):
            written_bytes += os.write(descriptor, memoryview(content)[written_bytes:])
    finally:
        os.close(descriptor)


def _compare_with_stored(stored: Instance | None, incoming: Instance, max_decoded_bytes: int) -> StoreOutcome:
    if stored is None:
        return StoreOutcome.NEW
    header = incoming.header
    has_same_digest = stored.digest == incoming.digest
    if not _is_intact(stored):
        if has_same_digest or stored.header == header:
            return StoreOutcome.REPAIRED
    elif has_same_digest or has_same_content(stored.path, incoming.path, max_decoded_bytes):
        return StoreOutcome.DUPLICATE
    if header.sop_class_uid in _REPLACEABLE_SOP_CLASSES and stored.header.scan_uid == header.scan_uid:
        return StoreOutcome.REPLACED
    return StoreOutcome.CONFLICT


class Spool:
    """Writes the file of an instance, records it in the database, and schedules its patient for matching."""

    def __init__(
        self,
        connection: Connection,
        audit: AuditLog,
        directories: DirectoryRegistry,
        series: SeriesRepository,
        match_queue: MatchQueue,
        transfers: TransferRepository,
        conflicts: ConflictRecorder,
        spool_directory: Path,
    ) -> None:
        self._connection = connection
        self._audit = audit
        self._directories = directories
        self._series = series
        self._match_queue = match_queue
        self._transfers = transfers
        self._conflicts = conflicts
        self._spool_directory = spool_directory
        self._writer_threads = ThreadPoolExecutor(_WRITER_THREAD_COUNT, "spool")

    def store_instance(
        self,
        content: bytes,
        sender: str,
        on_header: Callable[[Header], None] = lambda _: None,
        max_decoded_bytes: int = MAX_INFLATED_BYTES,
        transfer_id: str | None = None,
    ) -> StoreOutcome:
        """Store a DICOM file. Unless the outcome is a conflict, the file and its row are on disk on return.

        `on_header` is called before the database changes. With `transfer_id`, a new instance makes its series
        incomplete until the end of that transfer is recorded. Raises `InvalidInputError` for an invalid instance.
        """
        incoming_path = self._spool_directory / f"{secrets.token_hex(16)}{INCOMING_SUFFIX}"
        file_opened = threading.Event()
        # The file is written while the header is parsed.
        write_future = self._writer_threads.submit(_write_synced, content, incoming_path, file_opened)
        try:
            file_opened.wait()
            header = read_header(BytesIO(content))
            on_header(header)
            incoming = Instance(header, incoming_path, _compute_digest(content))
            write_future.result()
            if not is_present(self._directories.get_series_directory(header.scan_uid)):
                self._directories.register_series(header.scan_uid)  # committed before the directory is created
            with self._connection.transaction():
                stored = self._series.find_instance(header.sop_instance_uid)
                outcome = _compare_with_stored(stored, incoming, max_decoded_bytes)
                if stored and outcome == StoreOutcome.CONFLICT:
                    self._conflicts.record_rejected_instance(stored.header, header, sender)
                    return outcome
                self._update_series(incoming, sender, is_changed=outcome != StoreOutcome.DUPLICATE)
                if outcome in _AUDIT_TEXTS:
                    self._audit_repeated_instance(header, sender, outcome)
                if outcome != StoreOutcome.DUPLICATE:
                    self._move_into_series(incoming)
                if outcome == StoreOutcome.NEW and transfer_id:
                    self._transfers.record_progress(transfer_id, header.scan_uid)
            return outcome
        finally:
            wait([write_future])
            incoming_path.unlink(missing_ok=True)

    def _update_series(self, incoming: Instance, sender: str, *, is_changed: bool) -> None:
        series_uid = incoming.header.scan_uid
        patient_key = self._series.find_patient_key(series_uid)
        if patient_key is None:
            patient_key = self._series.add_series(incoming.header, read_tags(incoming.path), sender)
            # The start of a series suggests that the previous one is complete.
            self._match_queue.schedule_matching(patient_key)
            return
        self._series.record_receipt(series_uid, sender, is_changed=is_changed)
        if get_patient_key(incoming.header.patient) != patient_key:
            self._conflicts.record_other_patient_id(series_uid, sender)
        # Further slices can wait for a match that is due soon.
        if not self._match_queue.is_due_by(patient_key, self._connection.clock.get_time() + MATCH_INTERVAL_SECONDS):
            self._match_queue.schedule_matching(patient_key)

    def _audit_repeated_instance(self, header: Header, sender: str, outcome: StoreOutcome) -> None:
        instance_name = f"{header.modality[:16]} instance {header.sop_instance_uid[:64]}"
        detail = f"{sender} sent {instance_name} again; {_AUDIT_TEXTS[outcome]}"
        self._audit.record_event(outcome, detail)

    def _move_into_series(self, incoming: Instance) -> None:
        series_uid = incoming.header.scan_uid
        path = self._directories.get_instance_path(series_uid, incoming.digest)
        if not is_present(path.parent):
            self._directories.register_series(series_uid)
            path.parent.mkdir()
            sync_path(self._spool_directory)
        incoming.path.rename(path)
        sync_path(path.parent)
        self._series.save_instance(incoming.header, incoming.digest)
