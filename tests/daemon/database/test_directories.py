"""The node deletes only the directories that it has registered, and only after their rows."""

import shutil
import time
from contextlib import closing
from itertools import count

import pytest

from daemon.database.node_database import NodeDatabase
from daemon.services.retention import apply_retention_policy
from tests.support.config import create_config_values
from tests.support.dicom_files import list_dicom_files
from tests.support.filesystem import read_directory_tree
from tests.support.node_process import NodeProcess
from tests.support.scheduler_harness import SECONDS_PER_DAY, SchedulerHarness


class SimulatedCrashError(Exception):
    """Stands for the death of the process."""


def expire_everything(database, config):
    apply_retention_policy(database, config, time.time() + 400 * SECONDS_PER_DAY)


def create_crash_hook(statement_count):
    """Create a `before_statement` hook that lets `statement_count` statements pass and fails all others."""
    counter = count()

    def raise_after_limit():
        if next(counter) >= statement_count:
            raise SimulatedCrashError

    return raise_after_limit


@pytest.mark.integration
def test_files_of_other_programs_survive_the_start_retention_and_a_purge(tmp_path, series_pair):
    data_directory = tmp_path / "data"
    names = ["notes.txt", "study/image.dcm", "1-0123abcd/table.csv", f"{'a' * 32}/blob", "model.prepared"]
    foreign_paths = {data_directory / parent / name for parent in ("spool", "results", "cache") for name in names}
    for path in foreign_paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("written by another program")
    with NodeProcess(tmp_path, create_config_values(1)):
        pass
    with closing(SchedulerHarness(tmp_path)) as harness:
        harness.store_files(*series_pair)
        harness.run_until_idle()
        harness.purge_patient("p1")
        expire_everything(harness.database, harness.config)
    assert {path for path in read_directory_tree(data_directory) if path.parent != data_directory} == foreign_paths


def test_a_restored_database_deletes_nothing_that_arrived_after_its_backup(harness, series_pair, tmp_path):
    data_directory = harness.database.data_directory
    backup_path = tmp_path / "backup"
    harness.database.connection.execute("VACUUM INTO ?", str(backup_path))
    harness.store_files(*series_pair)
    harness.run_until_idle()
    harness.close()
    shutil.copy(backup_path, harness.database.path)
    stored_paths = list_dicom_files(data_directory)
    with closing(NodeDatabase(data_directory)) as restored_database:
        expire_everything(restored_database, harness.config)
    assert len(stored_paths) == 19
    assert list_dicom_files(data_directory) == stored_paths


@pytest.mark.integration
@pytest.mark.parametrize("action", ["purge", "retention"])
def test_a_crash_at_any_statement_leaves_no_row_without_its_files(tmp_path, series_pair, action):
    template_directory = tmp_path / "template"
    with closing(SchedulerHarness(template_directory)) as template:
        template.store_files(*series_pair)
        template.run_until_idle()
        template.deliver_next_job()

    for statement_count in range(1000):
        directory = shutil.copytree(template_directory, tmp_path / str(statement_count))
        with closing(SchedulerHarness(directory)) as harness:
            database = harness.database
            database.connection.before_statement = create_crash_hook(statement_count)
            try:
                if action == "purge":
                    harness.purge_patient("p1")
                else:
                    expire_everything(database, harness.config)
            except SimulatedCrashError:
                database.connection.before_statement = lambda: None
            else:
                break
            patient_series = database.series.list_by_patient("p1")
            assert all(instance.path.exists() for series in patient_series for instance in series.instances)
            assert database.cases.get_case(1).files_deleted or len(list_dicom_files(database.results_directory)) == 3
            if not patient_series:  # the deletion was committed, so the next retention run must finish it
                apply_retention_policy(database, harness.config)
                assert list_dicom_files(database.data_directory) == []
    assert 10 < statement_count < 999
    assert list_dicom_files(database.data_directory) == []
