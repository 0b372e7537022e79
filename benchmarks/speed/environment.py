"""A warm node between DCMTK's storescu and storescp."""

import re
import shutil
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
from pydicom.filereader import read_file_meta_info

from benchmarks.speed.inputs import write_patient_copy
from daemon.domain.enums import CaseState
from daemon.tools.mock_peers import LOOPBACK_HOST, find_free_port
from daemon.workflows.registry import get_workflow
from tests.support.config import create_config_values
from tests.support.node_process import NodeProcess
from tests.support.programs import run_storescu, start_server
from tests.support.requirements import find_program
from tests.support.waiting import wait_until

_USER_NAME = "benchmark"
_PASSWORD = "for the benchmark"
_START_TIMEOUT_SECONDS = 600
_CASE_TIMEOUT_SECONDS = 900
_CASE_LIST_READING_SECONDS = 2


def send_files(port, paths, called_ae_title="REGFUSE"):
    """Send files with storescu, proposing JPEG-LS if the first file is compressed."""
    is_compressed = read_file_meta_info(paths[0]).TransferSyntaxUID.is_compressed
    syntax_option = "-xt" if is_compressed else "-x="
    run_storescu(port, paths, "-R", syntax_option, called_ae_title=called_ae_title).check_returncode()


class BenchmarkEnvironment:
    """A running node and its destination, which stores into `directory`/received."""

    def __init__(self, node, directory, tps_port):
        self.node = node
        self.database = node.database
        self.directory = directory
        self.tps_port = tps_port
        self._patient_count = 0

    def create_patient(self, source_paths, directory_name="sent"):
        """Copy the files for a new patient. Return the patient key and the paths of the copies."""
        self._patient_count += 1
        patient_id = f"P{self._patient_count}"
        return patient_id.lower(), write_patient_copy(source_paths, patient_id, self.directory / directory_name)

    def wait_until_done(self, patient_key):
        """Return the patient's cases once all are done and have their reports."""

        def get_done_cases():
            cases = self.database.cases.list_by_patient(patient_key)
            assert not any(case.state in (CaseState.HELD, CaseState.FAILED) for case in cases), cases
            is_done = all(case.state == CaseState.DONE and case.is_report_written for case in cases)
            return cases if is_done else []

        return wait_until(get_done_cases, _CASE_TIMEOUT_SECONDS)

    def get_transition_time(self, case, state):
        """Return the Unix time at which `case` last entered `state`."""
        return [entry.timestamp for entry in self.database.audit.list_entries(case.id) if entry.event == state][-1]

    def get_result_directory(self, case):
        """Return the directory with the outputs of `case`."""
        return self.database.results_directory / case.directory_name

    def get_worker_peak_memory_gb(self):
        """Return the largest peak resident set size among the workers."""
        statuses = [Path(f"/proc/{pid}/status").read_text() for pid in self.node.get_worker_pids()]
        return max(int(re.search(r"VmHWM:\s+(\d+)", status)[1]) for status in statuses) / 1e6

    def purge_patient(self, patient_key):
        """Delete the patient from the node, and everything that the destination has received."""
        self.node.run_command("purge", patient_key, "--yes").check_returncode()
        for path in (self.directory / "received").iterdir():
            path.unlink()

    @contextmanager
    def open_console(self):
        """Yield an HTTP client that is logged in to the console."""
        url = f"http://{LOOPBACK_HOST}:{self.node.config_values['console']['port']}"
        with httpx.Client(base_url=url, trust_env=False) as client:
            client.post("/login", data={"name": _USER_NAME, "password": _PASSWORD})
            time.sleep(_CASE_LIST_READING_SECONDS)  # a user reads the case list before opening a case
            yield client


def _create_node_config_values(tps_port, include_liver_route):
    values = create_config_values(tps_port) | {"console": {"port": find_free_port()}}
    head_route = values["routes"][0]
    head_route["quiet"] = "0"
    head_route["inputs"]["fixed"]["body_part"] = "head"
    if include_liver_route:
        liver_route = {
            "name": "liver",
            "workflow": "liver-ultrasound",
            "inputs": {"fixed": {"modality": "CT"}, "moving": {"modality": "US"}},
            "quiet": "0",
            "send": {"tps": [spec.name for spec in get_workflow("liver-ultrasound").outputs]},
        }
        values["routes"].append(liver_route)
    return values


@contextmanager
def start_benchmark_environment(directory, *, include_liver_route=False):
    """Yield an environment whose workers are ready, and delete `directory` afterwards."""
    tps_port = find_free_port()
    received_directory = directory / "received"
    received_directory.mkdir(parents=True)
    with (
        start_server([find_program("storescp"), "-od", received_directory, tps_port], tps_port),
        NodeProcess(directory / "node", _create_node_config_values(tps_port, include_liver_route)) as node,
    ):
        node.database.users.set_password(_USER_NAME, _PASSWORD, "benchmark")
        wait_until(lambda: "workers ready" in node.log, _START_TIMEOUT_SECONDS)
        yield BenchmarkEnvironment(node, directory, tps_port)
    shutil.rmtree(directory)
