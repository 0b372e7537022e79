"""Orthanc, Dask and DCMTK as subprocesses on the loopback interface."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx

from daemon.tools.mock_peers import LOOPBACK_HOST, find_free_port
from tests.support.certificates import create_self_signed_certificate
from tests.support.requirements import find_program
from tests.support.waiting import is_listening, wait_until


@contextmanager
def start_server(command, port):
    """Run `command` and yield its process once it listens on `port`."""
    arguments = [str(argument) for argument in command]
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: is_listening(port), timeout_seconds=30)
            yield process
        finally:
            process.terminate()


@contextmanager
def start_orthanc(directory, dicom_port, http_port, **settings):
    """Run Orthanc with the AE title PACS and yield a client for its REST API."""
    directory.mkdir(parents=True, exist_ok=True)
    config_values = {
        "DicomAet": "PACS",
        "DicomPort": dicom_port,
        "HttpPort": http_port,
        "StorageDirectory": str(directory),
        "IndexDirectory": str(directory),
        "RemoteAccessAllowed": False,
        "SyncStorageArea": True,
        **settings,
    }
    config_path = directory / "orthanc.json"
    config_path.write_text(json.dumps(config_values))
    with (
        start_server([find_program("Orthanc"), config_path], http_port),
        httpx.Client(base_url=f"http://{LOOPBACK_HOST}:{http_port}", trust_env=False, timeout=120) as client,
    ):
        yield client


@contextmanager
def start_dask_cluster(directory, worker_count=2):
    """Run a Dask scheduler and single-threaded workers over TLS.

    Yields the `workers` section of a node config and the worker processes.
    """
    key_path, certificate_path = create_self_signed_certificate(directory, "dask")
    dask_executable = Path(sys.executable).with_name("dask")
    port = find_free_port()
    address = f"tls://{LOOPBACK_HOST}:{port}"
    common_options = [
        f"--host={LOOPBACK_HOST}",
        "--no-dashboard",
        f"--dashboard-address={LOOPBACK_HOST}:0",
        "--protocol=tls",
        f"--tls-ca-file={certificate_path}",
        f"--tls-cert={certificate_path}",
        f"--tls-key={key_path}",
    ]
    scheduler_command = [dask_executable, "scheduler", f"--port={port}", *common_options]
    worker_options = ["--nthreads=1", "--no-nanny", f"--local-directory={directory}"]
    worker_command = [dask_executable, "worker", address, *worker_options, *common_options]
    worker_environment = os.environ | {"NUMBA_NUM_THREADS": "1"}
    workers_section = {
        "count": worker_count,
        "dask": address,
        "tls": {"ca": str(certificate_path), "certificate": str(certificate_path), "key": str(key_path)},
    }
    with start_server(scheduler_command, port), ExitStack() as stack:
        worker_processes = []
        for index in range(worker_count):
            log_file = stack.enter_context((directory / f"worker-{index}.log").open("w"))
            process = subprocess.Popen(worker_command, stdout=log_file, stderr=log_file, env=worker_environment)
            stack.enter_context(process)
            stack.callback(process.kill)
            worker_processes.append(process)
        yield workers_section, worker_processes


def run_storescu(port, paths, *options, called_ae_title="REGFUSE"):
    """Send files with DCMTK's storescu, using the calling AE title CT_SIM."""
    command = [find_program("storescu"), "-aet", "CT_SIM", "-aec", called_ae_title, *options]
    command += [LOOPBACK_HOST, port, *paths]
    return subprocess.run([str(argument) for argument in command], capture_output=True, text=True, timeout=300)
