"""The `regfuse` command and the node as subprocesses."""

import os
import subprocess
import sys
import textwrap
from contextlib import suppress
from pathlib import Path

import httpx
import yaml

from daemon.database.node_database import NodeDatabase
from daemon.domain.enums import CaseState
from daemon.tools.mock_peers import LOOPBACK_HOST
from tests.support.waiting import is_listening, wait_until

REGFUSE_EXECUTABLE = str(Path(sys.executable).with_name("regfuse"))


def run_regfuse(*arguments, timeout=600, **options):
    """Run a `regfuse` command and capture its output. `options` go to subprocess.run."""
    command = [REGFUSE_EXECUTABLE, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)


class NodeProcess:
    """Run `regfuse serve` in `directory` as a context manager.

    `injected_code` runs at interpreter startup in the node and in each worker.
    """

    def __init__(self, directory, config_values, injected_code=None):
        directory.mkdir(parents=True, exist_ok=True)
        self.config_values = config_values
        self.config_path = directory / "config.yaml"
        self.port = config_values["node"]["port"]
        self.data_directory = directory / config_values["node"]["data_dir"]
        self._log_path = directory / "node.log"
        self._environment = dict(os.environ)
        if injected_code:
            (directory / "sitecustomize.py").write_text(textwrap.dedent(injected_code))
            self._environment["PYTHONPATH"] = str(directory)
        self.save_config()

    def __enter__(self):
        self.start()
        # The TLS port, if there is one, is opened last.
        last_port = self.config_values["node"].get("tls", {}).get("port") or self.port
        wait_until(lambda: self.process.poll() is not None or is_listening(last_port))
        assert self.process.poll() is None, self.log
        image_directory = self.config_values["node"].get("image_dir")
        self.database = NodeDatabase(self.data_directory, Path(image_directory) if image_directory else None)
        return self

    def __exit__(self, *_exception_info):
        self.process.terminate()
        self.process.wait(90)
        self.database.close()

    @property
    def log(self):
        """The output of all runs of the node so far."""
        return self._log_path.read_text()

    def save_config(self):
        """Write `config_values` to the config file."""
        self.config_path.write_text(yaml.safe_dump(self.config_values))

    def reload_config(self):
        """Write `config_values` to the config file and wait until the running node has applied it."""
        reload_count = self.log.count("config reloaded")
        self.save_config()
        wait_until(lambda: self.log.count("config reloaded") > reload_count)

    def start(self):
        """Start the process without waiting for it to listen."""
        command = [REGFUSE_EXECUTABLE, "serve", "--config", self.config_path]
        with self._log_path.open("a") as log_file:
            self.process = subprocess.Popen(command, stdout=log_file, stderr=log_file, env=self._environment)

    def get_worker_pids(self):
        """Return the process IDs of the node's workers (Linux only)."""
        worker_pids = []
        with suppress(OSError):
            for children_path in Path(f"/proc/{self.process.pid}/task").glob("*/children"):
                for pid in children_path.read_text().split():
                    if b"spawn_main" in Path(f"/proc/{pid}/cmdline").read_bytes():
                        worker_pids.append(int(pid))
        return worker_pids

    def run_command(self, *arguments, **options):
        """Run a `regfuse` command with this node's config file."""
        return run_regfuse(*arguments, "--config", self.config_path, **options)

    def get_http_response(self, path):
        """Send a GET request to the monitoring port."""
        return httpx.get(f"http://{LOOPBACK_HOST}:{self.config_values['http']['port']}{path}", trust_env=False)

    def get_metric_value(self, sample_name):
        """Return the value of a Prometheus sample, named with its labels. A sample that is not exported yet is 0."""
        lines = self.get_http_response("/metrics").text.splitlines()
        values = dict(line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
        return float(values.get(sample_name, 0))

    def wait_for_case(self, patient_id, *states):
        """Wait until the patient's newest case is in one of `states` and return it. Fail if the case fails instead."""

        def find_case():
            cases = self.database.cases.list_by_patient(patient_id.casefold())
            if not cases:
                return None
            case = cases[-1]
            if case.state in states:
                return case
            assert case.state != CaseState.FAILED, case.reason
            return None

        return wait_until(find_case)
