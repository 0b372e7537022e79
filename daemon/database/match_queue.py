"""The table `due`: the patients whose series are to be matched, and when."""

from daemon.database.connection import Connection

# How often a patient is matched while a peer is sending their instances.
MATCH_INTERVAL_SECONDS = 2.0
_BATCH_SIZE = 50


class MatchQueue:
    """A persistent queue with at most one due time for each patient."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def schedule_matching(self, patient_key: str, due_time: float = 0) -> None:
        """Have a patient matched at `due_time` at the latest; by default, immediately."""
        self._connection.execute(
            """INSERT INTO due (patient_key, at) VALUES (?, ?)
               ON CONFLICT DO UPDATE SET at = excluded.at WHERE excluded.at < at""",
            patient_key,
            due_time,
        )

    def schedule_open_patients(self) -> None:
        """Schedule the patients that have no case, or a waiting, queued or held one."""
        self._connection.execute(
            """INSERT OR REPLACE INTO due (patient_key, at) SELECT DISTINCT patient_key, 0 FROM series WHERE
               NOT EXISTS (SELECT 1 FROM cases WHERE patient_key = series.patient_key)
               OR patient_key IN (SELECT patient_key FROM cases WHERE state IN ('waiting', 'queued', 'held'))"""
        )

    def is_due_by(self, patient_key: str, due_time: float) -> bool:
        """Return whether a patient is scheduled for `due_time` or earlier."""
        rows = self._connection.execute("SELECT 1 FROM due WHERE patient_key = ? AND at <= ?", patient_key, due_time)
        return bool(rows)

    def list_due_patients(self, now: float) -> list[str]:
        """Return the keys of the patients that have been due the longest."""
        rows = self._connection.execute(
            "SELECT patient_key FROM due WHERE at <= ? ORDER BY at LIMIT ?", now, _BATCH_SIZE
        )
        return [row["patient_key"] for row in rows]

    def remove_patient(self, patient_key: str) -> None:
        """Take a patient off the queue."""
        self._connection.execute("DELETE FROM due WHERE patient_key = ?", patient_key)
