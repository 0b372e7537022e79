"""A real node between a mock scanner and a mock treatment planning system, all on the loopback interface."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from daemon.app import Node
from daemon.cases.queries import get_case_summary
from daemon.config.routes import Route
from daemon.domain.case import Case
from daemon.domain.enums import CaseState
from daemon.domain.identity import get_patient_key
from daemon.tools.mock_peers import LOOPBACK_HOST, MockTps, find_free_port, send_instances
from daemon.workflows.registry import validate_config
from dicom_io.net.status import StoreStatus
from dicom_io.readers.files import read_header

CASE_TIMEOUT_SECONDS = 600
_POLL_INTERVAL_SECONDS = 0.05
_DISK_RESERVE_GB = 0.2
# The states in which a case stays until a person acts.
_FINAL_STATES = (CaseState.DONE, CaseState.HELD, CaseState.FAILED)


class LoopbackError(Exception):
    """A run in the loopback environment did not complete as expected."""


@dataclass(frozen=True)
class LoopbackEnvironment:
    """A running node and its destination. Methods that wait raise `LoopbackError` or `NodeFailureError`."""

    node: Node
    tps: MockTps

    def _wait_for_next_poll(self, deadline: float, activity: str) -> None:
        self.node.supervisor.check_services()
        if time.monotonic() > deadline:
            problems = "; ".join(self.node.get_problems()) or "the node reports no problem"
            raise LoopbackError(f"{activity} did not end within {CASE_TIMEOUT_SECONDS} s; {problems}")
        time.sleep(_POLL_INTERVAL_SECONDS)

    def wait_until_ready(self) -> None:
        """Wait until the node's workers have started."""
        deadline = time.monotonic() + CASE_TIMEOUT_SECONDS
        while not self.node.is_ready:
            self._wait_for_next_poll(deadline, "starting the workers")

    def _send_to_node(self, paths: Sequence[Path]) -> None:
        node_config = self.node.context.config.node
        statuses = send_instances(paths, node_config.port, called_ae_title=node_config.ae_title)
        failure_count = sum(status.get("Status") != StoreStatus.SUCCESS for status in statuses)
        if failure_count:
            raise LoopbackError(
                f"the node did not store {failure_count} of {len(paths)} instances; check the free disk space"
            )

    def _wait_for_case(self, patient_key: str, report_progress: Callable[[str], None] | None) -> Case:
        database = self.node.context.database
        deadline = time.monotonic() + CASE_TIMEOUT_SECONDS
        reported_progress = None
        while True:
            if cases := database.cases.list_by_patient(patient_key):
                case = cases[-1]
                progress = f"{case.state}: {get_case_summary(database, case)['reason']}"
                if report_progress and progress != reported_progress:
                    report_progress(progress)
                    reported_progress = progress
                if case.state in _FINAL_STATES:
                    return case
            self._wait_for_next_poll(deadline, "the case")

    def run_case(
        self, paths: Sequence[Path], report_progress: Callable[[str], None] | None = None
    ) -> tuple[Case, list[Path]]:
        """Send one patient's files, and wait until the newest case is done, held or failed.

        Return the case and the files that the mock TPS received in the meantime.
        """
        earlier_count = len(self.tps.received_paths)
        self._send_to_node(paths)
        case = self._wait_for_case(get_patient_key(read_header(paths[0]).patient), report_progress)
        return case, self.tps.received_paths[earlier_count:]


@contextmanager
def start_loopback_environment(
    routes: Sequence[Route | Mapping[str, Any]],
    received_directory: Path,
    *,
    scratch_directory: Path | None = None,
    config_sections: Mapping[str, Any] | None = None,
) -> Iterator[LoopbackEnvironment]:
    """Run a node with temporary storage. Its routes may send to the peer "tps", which writes to `received_directory`.

    The node's images are kept under `scratch_directory`. `config_sections` are added to its config, by YAML key.
    """
    with (
        TemporaryDirectory(prefix="regfuse-") as data_directory,
        TemporaryDirectory(prefix="regfuse-", dir=scratch_directory) as image_directory,
        MockTps(received_directory) as tps,
    ):
        values = dict(config_sections or {})
        values["node"] = values.get("node", {}) | {
            "port": find_free_port(),
            "data_dir": data_directory,
            "image_dir": image_directory,
            "disk_reserve_gb": _DISK_RESERVE_GB,
        }
        values["peers"] = {
            "ct-sim": {"ae_title": "CT_SIM", "host": LOOPBACK_HOST},
            "tps": {"ae_title": "TPS", "host": LOOPBACK_HOST, "port": tps.port},
        }
        values["routes"] = routes
        with Node(validate_config(values)) as node:
            yield LoopbackEnvironment(node, tps)
