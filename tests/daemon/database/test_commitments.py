"""Storage Commitment transactions in a migrated database."""

import sqlite3
from contextlib import closing
from pathlib import Path

from daemon.database.node_database import NodeDatabase

FORMAT_1_SCRIPT = (Path(__file__).parent / "database_format_1.sql").read_text()


def test_the_report_for_a_request_before_the_migration_counts_only_from_its_destination(tmp_path):
    with closing(sqlite3.connect(tmp_path / "ledger.sqlite")) as connection:
        connection.executescript(FORMAT_1_SCRIPT)
        connection.executescript("UPDATE deliveries SET state = 'uncommitted', transaction_uid = '1.2.9'")
    with closing(NodeDatabase(tmp_path)) as database:
        outbox = database.outbox
        instance_uids = [delivery.sop_instance_uid for delivery in outbox.list_deliveries(1)]
        outbox.record_commitment_result("tps", "1.2.8", instance_uids, {})
        outbox.record_commitment_result("other", "1.2.9", instance_uids, {})
        assert outbox.commitments.get_request_times(1, "tps") == {1: None, 2: None, 3: None}
        outbox.record_commitment_result("tps", "1.2.9", instance_uids, {})
        assert outbox.count_deliveries(1) == {"tps": {"committed": 3}}
