"""Databases of other formats."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from filelock import FileLock

from daemon.database.migrations import MIGRATIONS
from daemon.database.node_database import NodeDatabase
from daemon.domain.errors import DatabaseOpenError
from tests.support.config import create_config_values
from tests.support.node_process import NodeProcess

FORMAT_1_SCRIPT = (Path(__file__).parent / "database_format_1.sql").read_text()


def execute_script(directory, script):
    with closing(sqlite3.connect(directory / "ledger.sqlite")) as connection:
        connection.executescript(script)


def read_format(directory):
    with closing(sqlite3.connect(directory / "ledger.sqlite")) as connection:
        return connection.execute("PRAGMA user_version").fetchone()[0]


def test_a_database_of_format_1_keeps_its_series_cases_and_deliveries(tmp_path):
    execute_script(tmp_path, FORMAT_1_SCRIPT)
    with closing(NodeDatabase(tmp_path)) as database:
        patient_series = database.series.list_by_patient("p1")
        assert sorted(series.label for series in patient_series) == ["CT series 1", "T2 series 2"]
        assert all(series.stack for series in patient_series)
        assert database.cases.get_case(1).state == "sending"
        assert len(database.outbox.get_next_send_job("tps").deliveries) == 3
        assert database.cases.get_quality_json(1) == '{"reason": "fine"}'
        assert [case.id for case in database.cases.search_cases(9, search_text="PHANTOM")] == [1]


@pytest.mark.parametrize(("release", "expected_note"), [("'all'", "released by second: «checked»"), ("NULL", "")])
def test_the_release_note_is_taken_from_the_newest_release_in_the_audit_trail(tmp_path, release, expected_note):
    execute_script(tmp_path, FORMAT_1_SCRIPT)
    execute_script(
        tmp_path,
        f"""UPDATE cases SET release = {release};
            INSERT INTO audit (at, actor, event, case_id, detail, to_post) VALUES
                (1, 'first', 'queued', 1, 'released by first', 0),
                (2, 'second', 'queued', 1, 'released by second: «checked»', 0),
                (3, 'third', 'queued', 1, 'retried by third', 0),
                (4, 'fourth', 'queued', 2, 'released by fourth', 0)""",
    )
    with closing(NodeDatabase(tmp_path)) as database:
        assert database.cases.get_case(1).release_note == expected_note


def test_a_database_of_a_newer_format_is_refused(harness):
    harness.database.connection.execute("PRAGMA user_version = 99")
    with pytest.raises(DatabaseOpenError, match="newer"):
        NodeDatabase(harness.database.data_directory)


@pytest.mark.integration
def test_a_command_does_not_migrate_the_database_of_a_running_older_node(tmp_path):
    node = NodeProcess(tmp_path, create_config_values(1))
    data_directory = tmp_path / "data"
    data_directory.mkdir()
    execute_script(data_directory, f"{MIGRATIONS[0]}; {MIGRATIONS[1]}; PRAGMA user_version = 2")
    with FileLock(data_directory / "node.lock", timeout=5):
        assert "an older node is running" in node.run_command("cases").stderr
    assert read_format(data_directory) == 2
    assert node.run_command("cases").returncode == 0
    assert read_format(data_directory) == len(MIGRATIONS)
