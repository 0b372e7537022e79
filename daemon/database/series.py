"""The tables `series`, `instances` and `patients`: the index of the spool."""

import json
import secrets
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache
from sqlite3 import Row

from daemon.database.connection import Connection
from daemon.database.directories import DirectoryRegistry
from daemon.domain.candidate import MatchResult
from daemon.domain.identity import get_patient_key, normalize_text
from daemon.domain.series import Instance, SeriesRecord
from dicom_io.readers.headers import Header

_CACHED_SERIES_COUNT = 64
_IS_EXPIRED = "last_received < iif(usable, ?, ?)"
# The output `original_mr` keeps the UIDs of its source series, so that series is not a result.
_IS_RESULT = "EXISTS (SELECT 1 FROM deliveries WHERE series_uid = series.uid AND output != 'original_mr')"
_TRANSFER_COLUMNS = """
    (SELECT problem FROM transfers WHERE series_uid = series.uid
     AND transfer_id NOT IN (SELECT value FROM json_each(?2))) AS problem,
    EXISTS (SELECT 1 FROM transfers WHERE series_uid = series.uid
            AND transfer_id IN (SELECT value FROM json_each(?2))) AS is_arriving,
    (SELECT count(*) FROM refused_instances AS refused WHERE series_uid = series.uid AND NOT EXISTS
        (SELECT 1 FROM instances WHERE sop_uid = refused.sop_uid AND series_uid = series.uid)) AS refused_count"""


def _create_revision() -> str:
    return secrets.token_hex(8)


@dataclass(frozen=True)
class UnusedSeries:
    """A series that belongs to no case."""

    uid: str
    tags: Mapping[str, str]
    senders: list[str]
    last_received: float
    reason: str


class SeriesRepository:
    """Stores the headers of received instances, by series and patient. `Spool` stores their files."""

    def __init__(self, connection: Connection, directories: DirectoryRegistry) -> None:
        self._connection = connection
        self._directories = directories
        # Keyed by the whole row, whose `revision` changes with the instances of the series.
        self._load_cached_series = lru_cache(maxsize=_CACHED_SERIES_COUNT)(self._load_series)

    def _parse_instance(self, row: Row) -> Instance:
        path = self._directories.get_instance_path(row["series_uid"], row["digest"])
        return Instance(header=Header.model_validate_json(row["header"]), path=path, digest=row["digest"])

    def _load_series(self, row: Row) -> SeriesRecord:
        instance_rows = self._connection.execute(
            "SELECT series_uid, digest, header FROM instances WHERE series_uid = ? ORDER BY sop_uid", row["uid"]
        )
        refusal = f"the node refused {row['refused_count']} of its images" if row["refused_count"] else None
        return SeriesRecord(
            instances=tuple(self._parse_instance(instance_row) for instance_row in instance_rows),
            tags=json.loads(row["tags"]),
            senders=frozenset(json.loads(row["senders"])),
            last_received=row["last_received"],
            transfer_problem=refusal or row["problem"],
            has_refused_images=refusal is not None,
            is_arriving=bool(row["is_arriving"]),
            is_released=row["released_revision"] == row["revision"],
            has_other_patient_id=bool(row["has_other_patient_id"]),
        )

    def list_by_patient(self, patient_key: str, open_transfer_ids: Collection[str] = ()) -> list[SeriesRecord]:
        """Return the series of a patient, except the node's own results, which a peer may send back unmarked.

        A transfer that has not ended cleanly counts as interrupted unless it is among `open_transfer_ids`.
        """
        rows = self._connection.execute(
            f"""SELECT uid, revision, tags, senders, last_received, released_revision, has_other_patient_id,
                {_TRANSFER_COLUMNS} FROM series WHERE patient_key = ?1 AND NOT {_IS_RESULT}""",
            patient_key,
            json.dumps(list(open_transfer_ids)),
        )
        return [self._load_cached_series(row) for row in rows]

    def list_series_uids(self, patient_key: str) -> list[str]:
        """Return the UIDs of all series of a patient, including results that were sent back."""
        rows = self._connection.execute("SELECT uid FROM series WHERE patient_key = ?", patient_key)
        return [row["uid"] for row in rows]

    def list_instance_uids(self, series_uid: str) -> list[str]:
        """Return the SOPInstanceUIDs of a series."""
        rows = self._connection.execute("SELECT sop_uid FROM instances WHERE series_uid = ?", series_uid)
        return [row["sop_uid"] for row in rows]

    def find_instance(self, sop_instance_uid: str) -> Instance | None:
        """Return the stored instance with this UID, or None."""
        rows = self._connection.execute(
            "SELECT series_uid, digest, header FROM instances WHERE sop_uid = ?", sop_instance_uid
        )
        return self._parse_instance(rows[0]) if rows else None

    def find_patient_key(self, series_uid: str) -> str | None:
        """Return the key of the patient under which a series is stored, or None for an unknown series."""
        return self._connection.fetch_value("SELECT patient_key FROM series WHERE uid = ?", series_uid)

    def get_patient_id_and_name(self, patient_key: str) -> tuple[str, str]:
        """Return PatientID and PatientName, or the key and an empty name once the patient's series are deleted."""
        rows = self._connection.execute("SELECT id, name FROM patients WHERE key = ?", patient_key)
        return (rows[0]["id"], rows[0]["name"]) if rows else (patient_key, "")

    def add_series(self, header: Header, tags: Mapping[str, str], sender: str) -> str:
        """Create the series of its first instance, and the patient if necessary. Return the patient key."""
        patient = header.patient
        patient_key = get_patient_key(patient)
        series_values = {
            "uid": header.scan_uid,
            "patient_key": patient_key,
            "tags": json.dumps(tags),
            "senders": json.dumps([sender]),
            "revision": _create_revision(),
            "last_received": self._connection.clock.get_time(),
        }
        self._connection.insert_row("series", series_values)
        searchable_name = normalize_text(patient.name.replace("^", " "))
        patient_values = {"key": patient_key, "id": patient.id, "name": patient.name, "searchable": searchable_name}
        self._connection.insert_row("patients", patient_values, on_conflict="IGNORE")
        return patient_key

    def record_receipt(self, series_uid: str, sender: str, *, is_changed: bool) -> None:
        """Update the senders and the time of receipt of an existing series, and its revision if `is_changed`."""
        (row,) = self._connection.execute("SELECT senders, revision FROM series WHERE uid = ?", series_uid)
        senders = sorted({sender, *json.loads(row["senders"])})
        self._connection.execute(
            "UPDATE series SET senders = ?, revision = ?, last_received = ? WHERE uid = ?",
            json.dumps(senders),
            _create_revision() if is_changed else row["revision"],
            self._connection.clock.get_time(),
            series_uid,
        )

    def save_instance(self, header: Header, digest: str) -> None:
        """Add an instance to its series, or replace the instance with the same SOPInstanceUID."""
        values = {
            "sop_uid": header.sop_instance_uid,
            "series_uid": header.scan_uid,
            "digest": digest,
            "header": header.model_dump_json(exclude_defaults=True),
        }
        self._connection.insert_row("instances", values, on_conflict="REPLACE")

    def set_released(self, series_uid: str, *, is_released: bool) -> None:
        """Record whether a user accepts an incomplete series. The acceptance ends when the series changes."""
        self._connection.execute(
            "UPDATE series SET released_revision = iif(?, revision, NULL) WHERE uid = ?", is_released, series_uid
        )

    def _set_flag(self, column: str, series_uid: str) -> bool:
        query = f"UPDATE series SET {column} = 1 WHERE uid = ? AND NOT {column} RETURNING 1"
        return bool(self._connection.execute(query, series_uid))

    def mark_conflict(self, series_uid: str) -> bool:
        """Record that an instance came again with other content. Return whether this is the first time."""
        return self._set_flag("has_conflict", series_uid)

    def mark_other_patient_id(self, series_uid: str) -> bool:
        """Record that an instance came with another PatientID. Return whether this is the first time."""
        return self._set_flag("has_other_patient_id", series_uid)

    def has_series_with_other_patient_id(self, patient_key: str) -> bool:
        """Return whether `mark_other_patient_id` was called for a series of the patient."""
        query = "SELECT 1 FROM series WHERE patient_key = ? AND has_other_patient_id"
        return bool(self._connection.execute(query, patient_key))

    def list_unused_uids(self, patient_key: str) -> list[str]:
        """Return the UIDs of the patient's series that were matched, and belong to no case."""
        query = "SELECT uid FROM series WHERE patient_key = ? AND unused_because NOTNULL"
        return [row["uid"] for row in self._connection.execute(query, patient_key)]

    def record_usage(self, result: MatchResult) -> None:
        """Store for each matched series whether a route may use it, and why no case does."""
        for series_uid, reasons in result.selection_reasons.items():
            is_usable = series_uid in result.usable_uids
            unused_reason = None if series_uid in result.used_uids else "; ".join(reasons)
            self._connection.execute(
                "UPDATE series SET usable = ?, unused_because = ? WHERE uid = ?", is_usable, unused_reason, series_uid
            )

    def list_unused(self, limit: int) -> list[UnusedSeries]:
        """Return the series that belong to no case, newest first."""
        rows = self._connection.execute(
            """SELECT uid, tags, senders, last_received, unused_because FROM series WHERE unused_because NOTNULL
               ORDER BY last_received DESC LIMIT ?""",
            limit,
        )
        return [
            UnusedSeries(
                uid=row["uid"],
                tags=json.loads(row["tags"]),
                senders=json.loads(row["senders"]),
                last_received=row["last_received"],
                reason=row["unused_because"],
            )
            for row in rows
        ]

    def list_expired(self, usable_cutoff_time: float, unusable_cutoff_time: float) -> list[tuple[str, str]]:
        """Return the UID and the patient key of each series last received before the cutoff that applies to it."""
        rows = self._connection.execute(
            f"SELECT uid, patient_key FROM series WHERE {_IS_EXPIRED}", usable_cutoff_time, unusable_cutoff_time
        )
        return [(row["uid"], row["patient_key"]) for row in rows]

    def is_expired(self, series_uid: str, usable_cutoff_time: float, unusable_cutoff_time: float) -> bool:
        """Apply the condition of `list_expired` to one series."""
        query = f"SELECT 1 FROM series WHERE uid = ? AND {_IS_EXPIRED}"
        return bool(self._connection.execute(query, series_uid, usable_cutoff_time, unusable_cutoff_time))

    def delete_series(self, series_uid: str) -> None:
        """Delete the rows of a series, and the patient's name with their last series.

        `DirectoryRegistry.delete_unreferenced` deletes the files.
        """
        with self._connection.transaction():
            for table in ("instances", "transfers", "refused_instances"):
                self._connection.execute(f"DELETE FROM {table} WHERE series_uid = ?", series_uid)
            for row in self._connection.execute("DELETE FROM series WHERE uid = ? RETURNING patient_key", series_uid):
                self._connection.execute(
                    "DELETE FROM patients WHERE key = ?1 AND NOT EXISTS (SELECT 1 FROM series WHERE patient_key = ?1)",
                    row["patient_key"],
                )
