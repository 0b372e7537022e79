"""The tables `transfers` and `refused_instances`: the evidence that a series is incomplete."""

import json
from collections.abc import Collection

from daemon.database.connection import Connection
from daemon.domain.transfer import Transfer

_INTERRUPTED_PROBLEM = "its transfer was interrupted"


class TransferRepository:
    """Has a row for each series of a transfer from the first new instance until the transfer has ended cleanly.

    A row is committed with its instance, so a series remains incomplete if the node is killed during its transfer.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def record_progress(self, transfer_id: str, series_uid: str) -> None:
        """Record that a transfer adds to a series, and whether it has returned to the series from a later one."""
        self._connection.execute(
            """INSERT INTO transfers (transfer_id, series_uid, first_received, last_received, problem)
               VALUES (?1, ?2, ?3, ?3, ?4)
               ON CONFLICT DO UPDATE SET last_received = ?3, is_interleaved = is_interleaved
                   OR id < (SELECT max(id) FROM transfers WHERE transfer_id = ?1)""",
            transfer_id,
            series_uid,
            self._connection.clock.get_time(),
            _INTERRUPTED_PROBLEM,
        )

    def record_series_end(self, transfer: Transfer, series_uid: str, retrieve_ids: Collection[str] = ()) -> None:
        """Record that `transfer` has sent a series cleanly, which makes up for the earlier transfers of the series.

        If an earlier transfer sent one series after another and broke off in this one, its sender has resumed, so
        its other series are complete too. The retrieves in `retrieve_ids` are in progress, and keep their rows.
        """
        self._connection.execute(
            "DELETE FROM transfers WHERE transfer_id = ? AND series_uid = ?", transfer.id, series_uid
        )
        completions = [(series_uid, transfer.start_times[series_uid])]
        while completions:
            completed_uid, start_time = completions.pop()
            earlier_rows = self._connection.execute(
                """SELECT id, transfer_id FROM transfers WHERE series_uid = ? AND last_received <= ?
                   AND transfer_id NOT IN (SELECT value FROM json_each(?))""",
                completed_uid,
                start_time,
                json.dumps(list(retrieve_ids)),
            )
            for row in earlier_rows:
                deleted_rows = self._connection.execute(
                    """DELETE FROM transfers WHERE transfer_id = ?1 AND (id = ?2 OR NOT EXISTS
                       (SELECT 1 FROM transfers WHERE transfer_id = ?1 AND (id > ?2 OR is_interleaved)))
                       RETURNING series_uid, first_received""",
                    row["transfer_id"],
                    row["id"],
                )
                completions += [(deleted["series_uid"], deleted["first_received"]) for deleted in deleted_rows]

    def record_problem(self, transfer: Transfer) -> None:
        """Store why `transfer` did not end cleanly."""
        self._connection.execute(
            "UPDATE transfers SET problem = ? WHERE transfer_id = ?", transfer.problem, transfer.id
        )

    def record_refused_instances(self, transfer: Transfer) -> None:
        """Store the instances that the node refused. Each counts as missing until it is stored."""
        now = self._connection.clock.get_time()
        for sop_instance_uid, series_uid in transfer.refused_instances.items():
            values = {"series_uid": series_uid, "sop_uid": sop_instance_uid, "last_received": now}
            self._connection.insert_row("refused_instances", values, on_conflict="REPLACE")

    def delete_orphans(self, cutoff_time: float) -> None:
        """Delete the rows from before `cutoff_time` of series of which no instance is stored."""
        for table in ("transfers", "refused_instances"):
            self._connection.execute(
                f"DELETE FROM {table} WHERE last_received < ? AND series_uid NOT IN (SELECT uid FROM series)",
                cutoff_time,
            )
