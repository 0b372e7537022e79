"""Faults injected into a running node: each is repaired, or reported on /health with its cause."""

import json
import os
import signal
import socket
import sqlite3
import textwrap
import threading
from contextlib import ExitStack, closing

import httpx
import pytest

from daemon.app import Node
from daemon.services import supervisor
from daemon.tools.mock_peers import LOOPBACK_HOST, MockTps, find_free_port, send_instances
from daemon.workflows.registry import validate_config
from tests.support.config import create_config_values
from tests.support.dicom_files import copy_as_patient, list_dicom_files
from tests.support.node_process import NodeProcess
from tests.support.waiting import wait_until
from tests.support.webhook import serve_webhook

SERVICE_NAME_PREFIXES = {
    "scheduler",
    "fetcher",
    "webhook",
    "retention",
    "storage",
    "monitoring",
    "console",
    "DICOM",
    "head",
    "sender",
}
REJECTED_CONNECTIONS_METRIC = 'regfuse_connections_total{outcome="refused"}'

# The exceptions in these snippets contain a patient name, which must not reach the log.
FAILING_SCHEDULER_CODE = """
from daemon.services.scheduler import Scheduler
Scheduler.poll_once = lambda self: {}["Surname"]
"""
FAILING_C_STORE_CODE = """
import sys
if "--multiprocessing-fork" not in sys.argv:
    from daemon.services import storage_scp
    store_instance = storage_scp._store_instance

    def store_or_raise(event, *arguments):
        if event.dataset.PatientID == "RAISES":
            raise KeyError(str(event.dataset.PatientName))
        return store_instance(event, *arguments)

    storage_scp._store_instance = store_or_raise
"""


def create_worker_startup_code(expression):
    """Create code that makes each worker evaluate `expression` instead of loading its workflows."""
    code = f"""
        import os, sys, time
        if "--multiprocessing-fork" in sys.argv:
            from daemon.workers import tasks
            tasks._load_workflows = lambda *_: {expression}
    """
    return textwrap.dedent(code)


def wait_for_problem(node, cause, timeout_seconds=60):
    def is_problem_reported():
        response = node.get_http_response("/health")
        return response.status_code == 503 and cause in response.text

    wait_until(is_problem_reported, timeout_seconds)


def wait_until_healthy(node):
    wait_until(lambda: node.get_http_response("/health").status_code == 200)


@pytest.fixture
def webhook():
    with serve_webhook() as server:
        yield server


@pytest.mark.parametrize("fault", ["exit", "stall"])
def test_every_service_thread_is_restarted_and_the_node_then_delivers(tmp_path, phantom_directory, monkeypatch, fault):
    resume_event = threading.Event()
    names_to_fail = set()
    raise_if_replaced = supervisor.raise_if_replaced

    def inject_fault():
        name = threading.current_thread().name
        if name in names_to_fail:
            names_to_fail.remove(name)
            if fault == "exit":
                raise SystemExit
            resume_event.wait(120)
        raise_if_replaced()

    monkeypatch.setattr(supervisor, "raise_if_replaced", inject_fault)
    paths = list_dicom_files(phantom_directory)
    with MockTps(tmp_path / "tps") as tps:
        config_values = create_config_values(tps.port, ["rigid_registration"])
        config_values["console"] = {"port": find_free_port()}
        config_values["supervision"] = {"stall_timeout": "10s"}
        config = validate_config(config_values, tmp_path)
        with Node(config) as node:
            send_instances(copy_as_patient(paths, "BEFORE"), config.node.port)
            wait_until(lambda: len(tps.received_paths) == 1)
            services = node.supervisor.services
            assert {name.split()[0] for name in services} == SERVICE_NAME_PREFIXES

            for service in services.values():
                service._get_blocking_seconds = lambda: 0.0
            names_to_fail.update(services)
            services["retention"].wakeup.set()
            wait_until(lambda: {problem.split(":")[0] for problem in node.get_problems()} == services.keys(), 90)

            node.supervisor.check_services()
            wait_until(lambda: not node.get_problems(), timeout_seconds=60)
            resume_event.set()
            send_instances(copy_as_patient(paths, "AFTER"), config.node.port)
            wait_until(lambda: len(tps.received_paths) == 2)
            for port, path in ((config.http.port, "/health"), (config.console.port, "/login")):
                assert httpx.get(f"http://{LOOPBACK_HOST}:{port}{path}", trust_env=False).status_code == 200


@pytest.mark.parametrize(
    ("injected_code", "cause"),
    [
        pytest.param(FAILING_SCHEDULER_CODE, "scheduler: internal error: KeyError", id="scheduler raises"),
        pytest.param(
            create_worker_startup_code("__import__('absent_library')"),
            "head workers: the workers cannot start: ModuleNotFoundError: No module named 'absent_library'",
            id="worker raises",
        ),
        pytest.param(
            create_worker_startup_code("os._exit(9)"),
            "head workers: a worker process exited while it was starting",
            id="worker exits",
        ),
        pytest.param(
            create_worker_startup_code("time.sleep(600)"), "no worker accepted a task within 10 s", id="worker hangs"
        ),
    ],
)
def test_a_persistent_failure_is_reported_and_terminates_the_node(tmp_path, webhook, injected_code, cause):
    config_values = create_config_values(tps_port=1)
    config_values["supervision"] = {"stall_timeout": "2s", "failure_timeout": "3s"}
    config_values["webhook"] = webhook.url
    with NodeProcess(tmp_path, config_values, injected_code) as node:
        wait_for_problem(node, cause)
        assert node.process.wait(120) == 1
    (alert,) = webhook.alerts
    assert alert["event"] == "service failed"
    assert cause.split(": ")[-1] in alert["text"]
    assert json.loads(node.log.splitlines()[-1])["event"] == "failed"
    assert "Surname" not in node.log


def test_cases_stay_queued_while_the_workers_cannot_start(tmp_path, series_factory):
    paths = list_dicom_files(series_factory.write_series("CT"), series_factory.write_series("T2"))
    injected_code = create_worker_startup_code("os._exit(9)")
    with NodeProcess(tmp_path / "node", create_config_values(tps_port=1), injected_code) as node:
        wait_for_problem(node, "head workers")
        send_instances(paths, node.port)
        node.wait_for_case("P1", "queued")
        restart_count = node.log.count("the pool is restarted")
        wait_until(lambda: node.log.count("the pool is restarted") > restart_count + 1, timeout_seconds=60)
        assert node.wait_for_case("P1", "queued").attempt_count == 0


@pytest.fixture(scope="module")
def shared_webhook():
    with serve_webhook() as server:
        yield server


@pytest.fixture(scope="module")
def shared_node(tmp_path_factory, shared_webhook):
    config_values = create_config_values(tps_port=1)
    config_values["supervision"] = {"stall_timeout": "5s", "failure_timeout": "3s"}
    config_values["webhook"] = shared_webhook.url
    config_values["node"]["max_associations"] = 2
    injected_code = create_worker_startup_code("None") + FAILING_C_STORE_CODE
    with NodeProcess(tmp_path_factory.mktemp("node"), config_values, injected_code) as node_process:
        wait_until(lambda: "workers ready" in node_process.log)
        yield node_process


@pytest.fixture
def node(shared_node):
    """The shared node, once it has recovered from the previous test's fault."""
    wait_until_healthy(shared_node)
    return shared_node


def test_a_suspended_worker_is_killed_and_replaced(node):
    (worker_pid,) = node.get_worker_pids()
    os.kill(worker_pid, signal.SIGSTOP)
    wait_until(lambda: f"worker {worker_pid} sent no heartbeat for 5 s" in node.log, timeout_seconds=60)
    wait_until(lambda: node.get_worker_pids() not in ([], [worker_pid]), timeout_seconds=60)
    wait_until_healthy(node)


@pytest.mark.parametrize(
    ("attribute", "value", "cause"),
    [("status", 404, "HTTP status 404"), ("is_endless", True, "did not end within 10 s")],
)
def test_a_failing_webhook_is_reported_and_receives_its_alert_later(node, shared_webhook, attribute, value, cause):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shared_webhook, attribute, value)
        node.database.audit.record_event("test", cause, alert=True)
        wait_for_problem(node, cause)
    wait_until_healthy(node)
    assert cause in [alert["text"] for alert in shared_webhook.alerts]


def test_a_database_locked_by_another_process_is_reported_and_the_node_recovers(node, shared_webhook):
    with closing(sqlite3.connect(node.database.path, timeout=30)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        wait_for_problem(node, "another process has held the lock", timeout_seconds=15)
        assert node.get_metric_value("regfuse_problems") > 0
        result = node.run_command("discard", 1)
        assert result.returncode == 1
        assert result.stderr.startswith("another process has held the lock of the database")
        wait_until(lambda: any("held the lock" in alert["text"] for alert in shared_webhook.alerts), timeout_seconds=30)
    wait_until_healthy(node)


def test_exhausted_association_slots_are_reported_logged_and_counted(node, series_factory):
    paths = list_dicom_files(series_factory.write_series("CT"))[:1]
    initial_rejection_count = node.get_metric_value(REJECTED_CONNECTIONS_METRIC)
    with ExitStack() as connections:
        for _ in range(2):
            connections.enter_context(socket.create_connection((LOOPBACK_HOST, node.port), timeout=10))
        wait_for_problem(node, "all association slots are in use")
        (status,) = send_instances(paths, node.port)
        assert "Status" not in status
        wait_until(lambda: "exceeds node.max_associations (2)" in node.log, timeout_seconds=10)
        assert node.get_metric_value(REJECTED_CONNECTIONS_METRIC) == initial_rejection_count + 1
    wait_until_healthy(node)


def test_an_exception_in_a_dicom_handler_is_logged_without_patient_data(node, series_factory):
    paths = list_dicom_files(series_factory.write_series("CT"))[:1]
    (status,) = send_instances(copy_as_patient(paths, "RAISES"), node.port)
    assert status.Status == 0xC211
    entries = [json.loads(line) for line in node.log.splitlines()]
    (entry,) = [entry for entry in entries if entry.get("part") == "DICOM association"]
    assert "KeyError" in entry["message"]
    assert "RAISES" not in node.log
