"""Kill the node and its workers at random while patients arrive, and verify that no instance is lost.

Meanwhile the destination is down, slow, out of resources or aborts associations, and a sender stalls inside a PDU.
With --full-disk (as root on Linux), the data directory is a small file system that is filled up from time to time.
"""

import argparse
import os
import random
import signal
import socket
import subprocess
import threading
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, suppress
from enum import StrEnum
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from pydicom import dcmread

from daemon.database.node_database import NodeDatabase
from daemon.domain.enums import CaseState
from daemon.tools.mock_peers import LOOPBACK_HOST, MockTps, send_instances
from dicom_io.net.status import StoreStatus
from dicom_io.writers.phantom import write_head_phantom
from tests.support.config import create_config_values
from tests.support.dicom_files import copy_as_patient, list_dicom_files
from tests.support.node_process import NodeProcess
from tests.support.phantoms import QUICK_PHANTOM
from tests.support.waiting import wait_until

_KILLS_PER_PATIENT = 5
_MEAN_KILL_INTERVAL_SECONDS = 3
_WORKER_KILL_PROBABILITY = 0.5
_DISK_FULL_PROBABILITY = 0.12
_DISK_FULL_SECONDS = 2
_DRAIN_TIMEOUT_SECONDS = 600
# The header of an A-ASSOCIATE-RQ PDU that announces 256 more bytes.
_INCOMPLETE_PDU = b"\x01\0\0\0\1\0"


class DestinationState(StrEnum):
    """How the destination responds to the node."""

    HEALTHY = "healthy"
    DOWN = "down"
    SLOW = "slow"
    OUT_OF_RESOURCES = "out of resources"
    ABORTING = "aborting"


# The healthy state is drawn twice as often as each fault.
_DESTINATION_STATE_CHOICES = (DestinationState.HEALTHY, *DestinationState)


class FaultInjectingSCP(MockTps):
    """A destination that handles C-STORE requests according to `state`."""

    state = DestinationState.HEALTHY

    def handle_c_store(self, event):
        """Store the instance, unless out of resources."""
        if self.state is DestinationState.OUT_OF_RESOURCES:
            return StoreStatus.OUT_OF_RESOURCES
        if self.state is DestinationState.SLOW:
            time.sleep(0.1)
        status = super().handle_c_store(event)
        if self.state is DestinationState.ABORTING:  # after storing, so that the node cannot know the outcome
            event.assoc.abort()
        return status


class RetryingScanner(threading.Thread):
    """Sends up to `patient_limit` copies of a patient, repeating each instance only until it is acknowledged."""

    def __init__(self, source_paths, port):
        super().__init__(daemon=True)
        self.patient_limit = 1
        self.sent_patient_count = 0
        self.acknowledged_uids = defaultdict(set)  # by patient ID
        self.stopping = threading.Event()
        self._source_paths = source_paths
        self._port = port

    def _send_patient(self, patient_id):
        pending = copy_as_patient(self._source_paths, patient_id)
        pending.insert(0, pending.pop())  # one structure set arrives before its images
        while pending:
            statuses = send_instances(pending, self._port)
            unacknowledged = []
            for dataset, status in zip(pending, statuses):
                if status.get("Status") == StoreStatus.SUCCESS:
                    self.acknowledged_uids[patient_id].add(dataset.SOPInstanceUID)
                else:
                    unacknowledged.append(dataset)
            pending = unacknowledged
            time.sleep(0.3)

    def run(self):
        """Send patients until `stopping` is set."""
        while not self.stopping.is_set():
            if self.sent_patient_count < self.patient_limit:
                self._send_patient(f"P{self.sent_patient_count}")
                self.sent_patient_count += 1
            else:
                time.sleep(0.05)


class _ReceivedInstance(NamedTuple):
    series_number: int
    instance_number: int
    sop_instance_uid: str


def _fill_disk_temporarily(directory):
    path = directory / "filler"
    with suppress(OSError), path.open("wb", buffering=0) as file:
        while True:
            file.write(bytes(1 << 20))
    time.sleep(_DISK_FULL_SECONDS)
    path.unlink()


def _kill_worker_or_node(node, rng, counts):
    worker_pids = node.get_worker_pids() if rng.random() < _WORKER_KILL_PROBABILITY else []
    if worker_pids:
        with suppress(ProcessLookupError):
            os.kill(worker_pids[0], signal.SIGKILL)
            counts["worker killed"] += 1
        return
    counts["node killed" if node.process.poll() is None else "node had stopped"] += 1
    node.process.kill()
    node.process.wait()
    node.start()


def inject_faults(node, tps, scanner, kill_count, rng, full_disk):
    """Inject random faults until `kill_count` processes have been killed. Return the count of each fault."""
    counts = Counter()
    while (killed_count := counts["node killed"] + counts["worker killed"]) < kill_count:
        tps.state = rng.choice(_DESTINATION_STATE_CHOICES)
        scanner.patient_limit = 1 + killed_count // _KILLS_PER_PATIENT
        counts[f"destination {tps.state}"] += 1
        with ExitStack() as stack:
            if tps.state is not DestinationState.DOWN:
                stack.enter_context(tps)
            with suppress(OSError):
                connection = stack.enter_context(socket.create_connection((LOOPBACK_HOST, node.port), timeout=1))
                connection.sendall(_INCOMPLETE_PDU)
                counts["stalled sender"] += 1
            time.sleep(rng.expovariate(1 / _MEAN_KILL_INTERVAL_SECONDS))
            if full_disk and rng.random() < _DISK_FULL_PROBABILITY:
                _fill_disk_temporarily(node.data_directory)
                counts["disk full"] += 1
            _kill_worker_or_node(node, rng, counts)
    return counts


def verify_no_data_loss(database, scanner, tps):
    """Assert that every acknowledged instance is stored, and that every output arrived under exactly one UID."""
    received_by_patient = defaultdict(set)
    for path in tps.received_paths:
        dataset = dcmread(path, stop_before_pixels=True)
        instance = _ReceivedInstance(dataset.SeriesNumber, dataset.InstanceNumber, dataset.SOPInstanceUID)
        received_by_patient[dataset.PatientID].add(instance)

    for patient_id, acknowledged_uids in scanner.acknowledged_uids.items():
        patient_key = patient_id.lower()
        stored_uids = {
            dcmread(instance.path).SOPInstanceUID
            for series in database.series.list_by_patient(patient_key)
            for instance in series.instances
        }
        assert acknowledged_uids <= stored_uids, f"{patient_id}: an acknowledged instance is not stored"
        expected_uids = {
            delivery.sop_instance_uid
            for case in database.cases.list_by_patient(patient_key)
            if case.state == CaseState.DONE
            for delivery in database.outbox.list_deliveries(case.id)
        }
        received = received_by_patient[patient_id]
        received_uids = {instance.sop_instance_uid for instance in received}
        received_numbers = {(instance.series_number, instance.instance_number) for instance in received}
        assert expected_uids, f"{patient_id}: no case has deliveries"
        assert received_uids == expected_uids, f"{patient_id}: the received instances differ from the outbox"
        assert len(received_numbers) == len(expected_uids), f"{patient_id}: an output arrived under two UIDs"


def run_fault_injection(source_directory, work_directory, kill_count, seed, full_disk=False):
    """Send copies of the patient in `source_directory` while injecting faults, verify them, and return the counts."""
    tps = FaultInjectingSCP(work_directory / "tps")
    config_values = create_config_values(tps.port) | {"workers": {"attempts": 1000}}
    # The structure sets reference every slice, which proves a series complete after a kill between two series.
    config_values["routes"][0]["inputs"]["contours"]["required"] = True
    node = NodeProcess(work_directory / "node", config_values)
    with ExitStack() as stack:
        if full_disk:
            node.data_directory.mkdir()
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1500m", "tmpfs", node.data_directory], check=True)
            stack.callback(subprocess.run, ["umount", "--lazy", node.data_directory])
        stack.enter_context(node)
        scanner = RetryingScanner(list_dicom_files(source_directory), node.port)
        scanner.start()
        counts = inject_faults(node, tps, scanner, kill_count, random.Random(seed), full_disk)

        tps.state = DestinationState.HEALTHY
        database = NodeDatabase(node.data_directory)
        stack.callback(database.close)
        with tps:
            wait_until(lambda: scanner.sent_patient_count == scanner.patient_limit, _DRAIN_TIMEOUT_SECONDS)
            scanner.stopping.set()
            expected_counts = {CaseState.DONE: scanner.sent_patient_count}
            wait_until(lambda: database.cases.count_by_state() == expected_counts, _DRAIN_TIMEOUT_SECONDS)
        verify_no_data_loss(database, scanner, tps)
    acknowledged_count = sum(len(uids) for uids in scanner.acknowledged_uids.values())
    return {"patients": scanner.sent_patient_count, "objects acknowledged": acknowledged_count, **counts}


def main():
    """Run the benchmark from the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", dest="kill_count", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--full-disk", action="store_true")
    arguments = parser.parse_args()
    with TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        source_directory = directory / "patient"
        write_head_phantom(QUICK_PHANTOM, source_directory, ["T2"])
        print(
            run_fault_injection(source_directory, directory, arguments.kill_count, arguments.seed, arguments.full_disk)
        )


if __name__ == "__main__":
    main()
