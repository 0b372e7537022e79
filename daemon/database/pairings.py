"""The table `pairings`."""

import json

from daemon.database.connection import Connection
from daemon.domain.candidate import Pairing


class PairingRepository:
    """Stores which series were registered to each other, or paired by a user."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def add_pairing(self, patient_key: str, pairing: Pairing) -> None:
        """Store `pairing` as the newest of the patient. It replaces an earlier record of the same pairing."""
        values = {
            "patient_key": patient_key,
            "route": pairing.route_name,
            "fixed_uid": pairing.fixed_uid,
            "fixed_frame_uid": pairing.frame_of_reference_uid,
            "moving_uid": pairing.moving_uid,
            "by_hand": pairing.is_manual,
            "identity_confirmed": pairing.is_identity_confirmed,
            "known_series": json.dumps(pairing.known_instance_counts),
        }
        self._connection.insert_row("pairings", values)

    def list_by_patient(self, patient_key: str) -> list[Pairing]:
        """Return the pairings of a patient, oldest first."""
        rows = self._connection.execute(
            """SELECT route, fixed_uid, fixed_frame_uid, moving_uid, by_hand, identity_confirmed, known_series, revoked
               FROM pairings WHERE patient_key = ? ORDER BY rowid""",
            patient_key,
        )
        return [
            Pairing(
                route_name=row["route"],
                fixed_uid=row["fixed_uid"],
                frame_of_reference_uid=row["fixed_frame_uid"],
                moving_uid=row["moving_uid"],
                is_manual=bool(row["by_hand"]),
                is_identity_confirmed=bool(row["identity_confirmed"]),
                known_instance_counts=json.loads(row["known_series"]),
                is_revoked=bool(row["revoked"]),
            )
            for row in rows
        ]

    def revoke_pairing(self, patient_key: str, route_name: str, fixed_uid: str, moving_uid: str) -> None:
        """End the choice of two series, and any confirmation of their identity."""
        self._connection.execute(
            """UPDATE pairings SET revoked = 1
               WHERE patient_key = ? AND route = ? AND fixed_uid = ? AND moving_uid = ?""",
            patient_key,
            route_name,
            fixed_uid,
            moving_uid,
        )

    def revoke_confirmations(self, patient_key: str, series_uid: str) -> None:
        """End the confirmations of identity that involve a series."""
        self._connection.execute(
            "UPDATE pairings SET identity_confirmed = 0 WHERE patient_key = ? AND ? IN (fixed_uid, moving_uid)",
            patient_key,
            series_uid,
        )

    def delete_by_patient(self, patient_key: str) -> None:
        """Delete all pairings of a patient."""
        self._connection.execute("DELETE FROM pairings WHERE patient_key = ?", patient_key)
