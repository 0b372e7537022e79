"""The local worker pool."""

import errno
import multiprocessing
import shutil
from concurrent.futures import Future
from contextlib import closing
from types import SimpleNamespace
from unittest.mock import Mock

import joblib
import pytest

from daemon.config.schema import WorkersConfig
from daemon.domain.job import SeriesInput
from daemon.workers import tasks
from daemon.workers.pool import WorkerPool


@pytest.mark.integration
def test_tasks_queued_behind_a_worker_that_dies_while_starting_fail_and_the_pool_recovers(tmp_path):
    other_processes = set(multiprocessing.active_children())
    with closing(WorkerPool(WorkersConfig(), tmp_path)) as pool:
        # The argument is too large for the pipe, so the first task blocks while it is sent and the others stay queued.
        futures = [pool.submit_task("builtins:len", bytes(1 << 20)) for _ in range(3)]
        for process in set(multiprocessing.active_children()) - other_processes:
            process.kill()
        for future in futures:
            with pytest.raises(RuntimeError):
                pool.wait_for_result(future)
        assert pool.wait_for_result(pool.submit_task("builtins:len", b"abc")) == 3


@pytest.mark.parametrize(("free_bytes", "expected_count"), [(10_000, 9), (700, 7), (0, 5)])
def test_the_cache_shrinks_to_the_free_space(tmp_path, monkeypatch, free_bytes, expected_count):
    def write_cache_file(_reference, _workflow, _series_input, path):
        path.write_bytes(bytes(100))
        future = Future()
        future.set_result(None)
        return future

    monkeypatch.setattr("daemon.workers.pool.LocalWorkers", Mock())
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free_bytes))
    pool = WorkerPool(WorkersConfig(), tmp_path)
    monkeypatch.setattr(pool, "submit_task", write_cache_file)
    for index in range(9):
        pool.prepare_series(SimpleNamespace(workflow="head"), SeriesInput("CT", str(index), ()))
    assert len(list(tmp_path.iterdir())) == expected_count
    assert (tmp_path / "head-8.prepared").exists()


def test_a_cache_file_that_cannot_be_written_whole_is_deleted(tmp_path, monkeypatch):
    def fill_disk(_value, path):
        path.write_bytes(b"partial")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(joblib, "dump", fill_disk)
    with pytest.raises(OSError, match="No space"):
        tasks.prepare_series(Mock(), SeriesInput("CT", "0", ()), tmp_path / "head-0.prepared")
    assert list(tmp_path.iterdir()) == []
