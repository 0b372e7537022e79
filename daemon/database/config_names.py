"""The names of routes and peers as the stored data use them, and the table `config_names`."""

import json
from collections.abc import Mapping, Sequence
from enum import StrEnum

from daemon.database.connection import Connection

# Hashes of the settings of a route or a peer, from the most to the least specific.
type Signature = Sequence[str]

_IS_UNDELIVERED = "state IN ('unwritten', 'pending', 'uncommitted', 'refused')"


class NameKind(StrEnum):
    """What a name in the config refers to."""

    ROUTE = "route"
    PEER = "peer"


class ConfigNameRepository:
    """Stores the settings behind each name that the config has had, and moves stored data from one name to another."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def get_signatures(self, kind: NameKind) -> dict[str, Signature]:
        """Return the last signature of each name."""
        rows = self._connection.execute("SELECT name, signature FROM config_names WHERE kind = ?", kind)
        return {row["name"]: json.loads(row["signature"]) for row in rows}

    def replace_signatures(self, kind: NameKind, signatures: Mapping[str, Signature]) -> None:
        """Replace all signatures of one kind."""
        self._connection.execute("DELETE FROM config_names WHERE kind = ?", kind)
        for name, signature in signatures.items():
            values = {"kind": kind, "name": name, "signature": json.dumps(signature)}
            self._connection.insert_row("config_names", values)

    def list_open_case_ids(self, kind: NameKind) -> dict[str, list[int]]:
        """Return, by name, the cases that still need a route to be computed, or a peer to be delivered."""
        queries = {
            NameKind.ROUTE: """SELECT route AS name, id FROM cases
                WHERE state IN ('waiting', 'queued', 'running', 'held', 'failed') OR report = 'due' ORDER BY id""",
            NameKind.PEER: f"""SELECT DISTINCT destination AS name, case_id AS id FROM deliveries
                WHERE {_IS_UNDELIVERED} AND case_id IN (SELECT id FROM cases WHERE state IN ('sending', 'failed'))
                ORDER BY case_id""",
        }
        case_ids: dict[str, list[int]] = {}
        for row in self._connection.execute(queries[kind]):
            case_ids.setdefault(row["name"], []).append(row["id"])
        return case_ids

    def rename_route(self, old_name: str, new_name: str) -> int:
        """Move the cases, pairings and commissioning of a route. Return the number of cases."""
        moved_rows = self._connection.execute(
            "UPDATE cases SET route = ?2, slot = ?2 || substr(slot, length(?1) + 1) WHERE route = ?1 RETURNING id",
            old_name,
            new_name,
        )
        self._connection.execute("UPDATE pairings SET route = ?2 WHERE route = ?1", old_name, new_name)
        self._connection.execute("UPDATE OR IGNORE commissionings SET route = ?2 WHERE route = ?1", old_name, new_name)
        return len(moved_rows)

    def rename_peer(self, old_name: str, new_name: str) -> None:
        """Move the deliveries of a peer, and replace it among the senders of the stored series."""
        for table in ("deliveries", "shipments"):
            self._connection.execute(
                f"UPDATE OR REPLACE {table} SET destination = ?2 WHERE destination = ?1", old_name, new_name
            )
        self._connection.execute(
            """UPDATE series SET senders = (SELECT json_group_array(iif(value = ?1, ?2, value)) FROM json_each(senders))
               WHERE ?1 IN (SELECT value FROM json_each(senders))""",
            old_name,
            new_name,
        )

    def redirect_deliveries(self, old_name: str, new_name: str) -> list[int]:
        """Give another peer all instances of the cases that a peer has not received whole. Return their IDs.

        The instances that the old peer has received are copied, so that the new peer gets complete series.
        """
        case_ids = self.list_open_case_ids(NameKind.PEER).get(old_name, [])
        for case_id in case_ids:
            self._connection.execute(
                """INSERT INTO deliveries (case_id, destination, output, path, sop_class, sop_uid, series_uid, checksum,
                       state)
                   SELECT case_id, ?3, output, path, sop_class, sop_uid, series_uid, checksum,
                       iif(state IN ('unwritten', 'refused'), state, 'pending')
                   FROM deliveries WHERE case_id = ?1 AND destination = ?2 AND sop_uid NOT IN
                       (SELECT sop_uid FROM deliveries WHERE case_id = ?1 AND destination = ?3) ORDER BY id""",
                case_id,
                old_name,
                new_name,
            )
            self._connection.execute(
                f"DELETE FROM deliveries WHERE case_id = ? AND destination = ? AND {_IS_UNDELIVERED}", case_id, old_name
            )
        self._connection.execute("DELETE FROM shipments WHERE destination = ?", old_name)
        return case_ids
