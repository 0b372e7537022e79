"""The Storage SCP's memory limits and counters, and its independence of slow DNS lookups."""

import socket
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest
from pydicom import dcmread, uid

from daemon.database.node_database import NodeDatabase
from daemon.services.context import NodeContext
from daemon.services.storage_scp import StorageSCP
from daemon.tools.mock_peers import LOOPBACK_HOST, send_instances
from daemon.workflows.registry import validate_config
from dicom_io.net.receive_budget import EXEMPT_BYTES, ReceiveBudget
from tests.support.config import create_config_values
from tests.support.dicom_files import list_dicom_files
from tests.support.programs import run_storescu
from tests.support.waiting import wait_until

MB = 1 << 20


@pytest.fixture
def config_values():
    return create_config_values(tps_port=1)


@contextmanager
def run_storage_scp(directory, config_values, budget=None):
    config = validate_config(config_values, directory)
    with closing(NodeDatabase(config.node.data_directory, create=True)) as database:
        context = NodeContext(config, database, receive_budget=budget or ReceiveBudget())
        scp = StorageSCP(context)
        (listener,) = scp.open_listeners()
        listener.start_thread()
        try:
            yield context
        finally:
            listener.request_stop()
            listener.join_thread(time.monotonic() + 10)
            scp.close_listeners()
            wait_until(lambda: not scp.active_associations, 30)


def resize_pixel_data(path, size_mb, transfer_syntax):
    dataset = dcmread(path)
    dataset.PixelData = bytes(size_mb * MB)
    dataset.file_meta.TransferSyntaxUID = transfer_syntax
    dataset.save_as(path)
    return dataset


def test_instances_and_rejected_connections_are_counted_and_nothing_else_is_exported(
    tmp_path, config_values, series_factory
):
    path = list_dicom_files(series_factory.write_series("CT"))[0]
    with run_storage_scp(tmp_path, config_values) as context:
        send_instances([path, path], context.config.node.port)
        send_instances([path], context.config.node.port, calling_ae_title="UNKNOWN")
    samples = {
        (sample.name, sample.labels["outcome"]): sample.value
        for metric in context.counters.registry.collect()
        for sample in metric.samples
    }
    assert samples == {
        ("regfuse_instances_total", "new"): 1,
        ("regfuse_instances_total", "duplicate"): 1,
        ("regfuse_connections_total", "refused"): 1,
    }


def test_a_connection_without_memory_accounting_is_rejected(tmp_path, config_values, series_factory, monkeypatch):
    def fail_to_patch(*_):
        raise AttributeError

    monkeypatch.setattr("dicom_io.net.listener.patch_association", fail_to_patch)
    path = list_dicom_files(series_factory.write_series("CT"))[0]
    with run_storage_scp(tmp_path, config_values) as context:
        (status,) = send_instances([path], context.config.node.port)
    assert "Status" not in status


def test_max_object_mb_limits_the_inflated_size(tmp_path, config_values, series_factory):
    config_values["node"]["max_object_mb"] = 10
    paths = list_dicom_files(series_factory.write_series("CT"))
    large_dataset = resize_pixel_data(paths[0], 11, uid.DeflatedExplicitVRLittleEndian)
    small_dataset = resize_pixel_data(paths[1], 9, uid.DeflatedExplicitVRLittleEndian)
    with run_storage_scp(tmp_path, config_values) as context:
        large_status, small_status = send_instances([large_dataset, small_dataset], context.config.node.port)
    assert large_status.Status == 0xC000
    assert large_status.ErrorComment == "the deflated dataset inflates to more than 10 MB"
    assert small_status.Status == 0


@pytest.mark.integration
@pytest.mark.parametrize("transfer_syntax", [uid.ExplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian])
def test_large_instances_on_many_associations_are_all_stored_within_bounded_memory(
    tmp_path, config_values, series_factory, transfer_syntax
):
    paths = list_dicom_files(series_factory.write_series("CT"), series_factory.write_series("T2"))
    assert len(paths) == 16
    for path in paths:
        resize_pixel_data(path, 30, transfer_syntax)
    syntax_option = "-xd" if transfer_syntax.is_deflated else "-xe"
    budget = ReceiveBudget(8 * MB)
    with run_storage_scp(tmp_path, config_values, budget) as context, ThreadPoolExecutor(len(paths)) as executor:
        store_instance = context.database.spool.store_instance

        def store_instance_slowly(*arguments):
            time.sleep(0.2)
            return store_instance(*arguments)

        context.database.spool.store_instance = store_instance_slowly
        tracemalloc.start()
        processes = list(
            executor.map(lambda path: run_storescu(context.config.node.port, [path], syntax_option), paths)
        )
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert {process.returncode for process in processes} == {0}
    assert context.counters.registry.get_sample_value("regfuse_instances_total", {"outcome": "new"}) == 16
    assert peak_bytes < 4 * 30 * MB + 8 * MB + 16 * (EXEMPT_BYTES + 2 * MB)  # without the budget: over 16 * 30 MB


def test_a_sender_that_disconnects_inside_a_large_pdu_releases_its_memory(tmp_path, config_values):
    budget = ReceiveBudget(MB)
    associate_request_header = b"\x01\0" + (20 * MB).to_bytes(4)
    with run_storage_scp(tmp_path, config_values, budget) as context:
        with socket.create_connection((LOOPBACK_HOST, context.config.node.port), 10) as connection:
            connection.sendall(associate_request_header + bytes(10 * MB))
            assert not budget.reserve_bytes("large instance", 20 * MB, 0)
            assert budget.reserve_bytes("slice", MB, 0)
        wait_until(lambda: budget.reserve_bytes("large instance", 20 * MB, 0), 10)


def test_a_dns_lookup_that_hangs_delays_no_other_peer(tmp_path, config_values, series_factory, monkeypatch):
    may_resume = threading.Event()
    getaddrinfo = socket.getaddrinfo

    def resolve_name(host, *arguments, **options):
        if host == "slow.invalid":
            may_resume.wait(120)
            raise socket.gaierror
        return getaddrinfo(LOOPBACK_HOST, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_name)
    monkeypatch.setattr("dicom_io.net.host_resolver.LOOKUP_TIMEOUT_SECONDS", 120)
    config_values["peers"] = {
        "slow": {"ae_title": "SLOW", "host": "slow.invalid"},
        "ct-sim": {"ae_title": "CT_SIM", "host": "scanner.invalid"},
        "tps": {"ae_title": "TPS", "host": "127.0.0.2", "port": 1},
    }
    port = config_values["node"]["port"]
    path = list_dicom_files(series_factory.write_series("CT"))[0]
    # The listener cannot reject the connection from an unknown address before the slow lookup has ended.
    with (
        run_storage_scp(tmp_path, config_values),
        socket.create_connection((LOOPBACK_HOST, port), 10, source_address=("127.0.0.3", 0)),
    ):
        (status,) = send_instances([path], port)
        may_resume.set()
    assert status.get("Status") == 0
