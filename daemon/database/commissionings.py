"""The table `commissionings`."""

import json
from collections.abc import Mapping
from typing import Any

from daemon.database.audit import AuditLog
from daemon.database.connection import Connection


class CommissioningRepository:
    """Stores the settings, software version and model with which each route last passed `regfuse commission`."""

    def __init__(self, connection: Connection, audit: AuditLog) -> None:
        self._connection = connection
        self._audit = audit

    def get_record(self, route_name: str) -> dict[str, Any] | None:
        """Return the commissioning record of a route, or None if the route is not commissioned."""
        record_json = self._connection.fetch_value("SELECT record FROM commissionings WHERE route = ?", route_name)
        return json.loads(record_json) if record_json else None

    def save_record(self, route_name: str, record: Mapping[str, Any] | None, actor: str) -> None:
        """Replace the record of a route. None stands for a failed run, which ends the earlier commissioning."""
        with self._connection.transaction():
            self._connection.execute("DELETE FROM commissionings WHERE route = ?", route_name)
            if record:
                self._connection.insert_row("commissionings", {"route": route_name, "record": json.dumps(record)})
            result = "passed" if record else "failed"
            self._audit.record_event("commissioning", f"route {route_name} {result}", actor=actor)
