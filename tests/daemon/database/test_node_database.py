"""Data directories that must not be opened."""

import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from daemon.database.node_database import NodeDatabase
from daemon.domain.errors import DatabaseOpenError
from daemon.domain.quality_record import read_quality_record
from daemon.reporting.transform_files import load_stage_transforms
from dicom_io.readers.files import read_header
from pipeline.core.errors import InvalidInputError
from tests.support.filesystem import raise_io_error, read_directory_tree


def test_a_missing_spool_directory_stops_the_start(harness, tmp_path):
    with pytest.raises(DatabaseOpenError, match="mount it"):
        NodeDatabase(harness.database.data_directory, tmp_path / "elsewhere", create=True)


@pytest.mark.integration
@pytest.mark.parametrize("damage", ["missing", "empty", "without tables"])
@pytest.mark.parametrize("command", [("serve",), ("cases",), ("user", "token", "name")], ids=lambda words: words[0])
def test_stored_data_without_their_database_stop_every_command_and_are_kept(delivered_harness, damage, command):
    database = delivered_harness.database
    database.close()
    database.path.unlink()
    if damage == "empty":
        database.path.touch()
    if damage == "without tables":
        with closing(sqlite3.connect(database.path)) as connection:
            connection.execute("PRAGMA journal_mode = WAL")
    stored_files = read_directory_tree(database.spool_directory, database.results_directory)
    result = delivered_harness.run_command(*command)
    assert result.returncode == 1
    assert "is missing or empty" in result.stderr
    assert read_directory_tree(database.spool_directory, database.results_directory) == stored_files


def test_an_io_error_is_mistaken_neither_for_a_missing_file_nor_for_invalid_content(tmp_path, monkeypatch):
    with pytest.raises(InvalidInputError, match="is missing"):
        read_quality_record(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", raise_io_error)
        patch.setattr(Path, "open", raise_io_error)
        for read_path in (read_quality_record, load_stage_transforms, read_header):
            with pytest.raises(OSError, match="Input/output error"):
                read_path(tmp_path)
        with pytest.raises(DatabaseOpenError, match="Input/output error"):
            NodeDatabase(tmp_path, create=True)
