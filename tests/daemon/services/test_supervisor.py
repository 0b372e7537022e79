"""The supervisor's decisions about services that fail, stall or are slow."""

import threading
import time
from contextlib import closing
from datetime import timedelta

import pytest

from daemon.config.schema import SupervisionConfig
from daemon.database.node_database import NodeDatabase
from daemon.services.supervisor import NodeFailureError, PollingService, Supervisor, raise_if_replaced, send_heartbeat
from daemon.system.errors import DependencyError
from tests.support.waiting import wait_until

SETTINGS = SupervisionConfig.model_construct(
    stall_timeout=timedelta(seconds=0.5), failure_timeout=timedelta(seconds=0.2)
)


@pytest.fixture
def reports():
    return []


@pytest.fixture
def supervisor(reports, monkeypatch):
    monkeypatch.setattr("daemon.services.supervisor._RETRY_SECONDS", 0.02)
    supervisor = Supervisor(lambda: SETTINGS, reports.append)
    yield supervisor
    for service in supervisor.services.values():
        service.request_stop()


def run_supervisor(supervisor, duration_seconds):
    deadline = time.monotonic() + duration_seconds
    while time.monotonic() < deadline:
        supervisor.check_services()
        time.sleep(0.02)


def run_supervisor_until(supervisor, condition):
    def check_services_and_condition():
        supervisor.check_services()
        return condition()

    wait_until(check_services_and_condition, 10)


def raise_error(error):
    raise error


@pytest.mark.parametrize(
    ("poll_once", "cause"),
    [
        (lambda: raise_error(SystemExit()), "the thread ended with internal error: SystemExit"),
        (lambda: raise_error(KeyError("Surname")), "internal error: KeyError"),
        pytest.param(lambda: time.sleep(5), "the thread made no progress for 0.5 s", marks=pytest.mark.integration),
    ],
    ids=["exits", "raises", "stalls"],
)
def test_a_service_that_keeps_failing_is_reported_once_and_ends_the_node(supervisor, reports, poll_once, cause):
    supervisor.start_service(PollingService("scheduler", poll_once, 0.01))
    with pytest.raises(NodeFailureError, match=cause):
        run_supervisor(supervisor, 10)
    (report,) = reports
    (problem,) = supervisor.get_problems()
    assert cause in report
    assert problem.startswith(f"scheduler: {cause}")
    assert "Surname" not in report


def test_an_external_failure_is_reported_once_and_does_not_end_the_node(supervisor, reports):
    has_recovered = threading.Event()

    def check_disk():
        if not has_recovered.is_set():
            raise DependencyError("the disk is full")

    supervisor.start_service(PollingService("storage", check_disk, 0.01))
    run_supervisor_until(supervisor, lambda: reports)
    run_supervisor(supervisor, 0.3)
    assert supervisor.get_problems() == ["storage: the disk is full"]
    assert len(reports) == 1
    has_recovered.set()
    wait_until(lambda: not supervisor.get_problems(), 10)


def test_a_long_poll_with_heartbeats_and_a_long_poll_interval_are_not_stalls(supervisor):
    def poll_slowly():
        for _ in range(30):
            send_heartbeat()
            time.sleep(0.05)

    services = [PollingService("sender", poll_slowly, 0.01), PollingService("retention", lambda: False, 600)]
    for service in services:
        supervisor.start_service(service)
    run_supervisor(supervisor, 1.2)
    for service in services:
        assert service.failure is None


def test_a_replaced_thread_that_resumes_cannot_write_to_the_database(supervisor, tmp_path):
    threads = []
    may_resume = threading.Event()

    def poll_once():
        threads.append(threading.current_thread())
        if len(threads) == 1:
            may_resume.wait(30)
            database.audit.record_event("stale", "written by the replaced thread")

    with closing(NodeDatabase(tmp_path, create=True)) as database:
        database.connection.before_statement = raise_if_replaced
        supervisor.start_service(PollingService("scheduler", poll_once, 0.01))
        run_supervisor_until(supervisor, lambda: len(threads) > 1)
        may_resume.set()
        threads[0].join(10)
        assert not threads[0].is_alive()
        assert database.audit.list_entries() == []
