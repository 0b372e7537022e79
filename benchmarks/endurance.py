"""Time matching in a large database, then send many small cases through one node and watch its resource usage.

The cases arrive twenty at a time, with their instances shuffled over ten associations.
"""

import argparse
import math
import random
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median_high
from tempfile import TemporaryDirectory

from pydicom import dcmread, uid

from daemon.cases.reconciliation import match_patient
from daemon.database.node_database import NodeDatabase
from daemon.domain.enums import CaseState
from daemon.tools.mock_peers import MockTps, send_instances
from daemon.workflows.registry import validate_config
from dicom_io.writers.phantom import create_study, write_phantom_series
from pipeline.core.filters import downsample_and_smooth
from tests.support.config import create_config_values
from tests.support.dicom_files import copy_as_patient, list_dicom_files
from tests.support.node_process import NodeProcess
from tests.support.phantoms import QUICK_PHANTOM, get_phantom_volume
from tests.support.waiting import wait_until

_BATCH_SIZE = 20
_ASSOCIATION_COUNT = 10
_BATCH_TIMEOUT_SECONDS = 600
_LARGE_INSTANCE_COUNT = 100_000
_MATCHING_REPEAT_COUNT = 20
_PATIENT_ID = "P"
_PATIENT_KEY = "p"


def _format_resource_usage(pid):
    process_directory = Path(f"/proc/{pid}")
    status = dict(line.split(":", 1) for line in (process_directory / "status").read_text().splitlines())
    memory_mb = int(status["RssAnon"].split()[0]) // 1000
    open_file_count = len(list((process_directory / "fd").iterdir()))
    return f"{memory_mb} MB, {status['Threads'].strip()} threads, {open_file_count} files"


def _send_shuffled(datasets_by_patient, port, seed):
    datasets = [dataset for patient_datasets in datasets_by_patient.values() for dataset in patient_datasets]
    random.Random(seed).shuffle(datasets)
    partitions = [datasets[index::_ASSOCIATION_COUNT] for index in range(_ASSOCIATION_COUNT)]
    with ThreadPoolExecutor(_ASSOCIATION_COUNT) as executor:
        list(executor.map(partial(send_instances, port=port), partitions))


def _verify_registrations(paths, datasets_by_patient):
    """Assert that each patient has one registration, which references exactly that patient's images."""
    registrations = [dcmread(path) for path in paths]
    assert sorted(registration.PatientID for registration in registrations) == sorted(datasets_by_patient)
    for registration in registrations:
        assert registration.SOPClassUID == uid.SpatialRegistrationStorage
        referenced_uids = {
            reference.ReferencedSOPInstanceUID
            for item in registration.RegistrationSequence
            for reference in item.ReferencedImageSequence
        }
        expected_uids = {dataset.SOPInstanceUID for dataset in datasets_by_patient[registration.PatientID]}
        assert referenced_uids == expected_uids, f"{registration.PatientID}: the registration references other images"


def _wait_until_done(node, case_count):
    wait_until(lambda: node.database.cases.count_by_state() == {CaseState.DONE: case_count}, _BATCH_TIMEOUT_SECONDS)


def run_soak_test(source_paths, directory, case_count):
    """Send `case_count` copies of a patient, and print the resource usage after each batch."""
    with (
        MockTps(directory / "tps") as tps,
        NodeProcess(directory / "node", create_config_values(tps.port, ["rigid_registration"])) as node,
    ):
        for start in range(0, case_count, _BATCH_SIZE):
            stop = start + _BATCH_SIZE
            patient_ids = [f"P{index}" for index in range(start, stop)]
            datasets_by_patient = {patient_id: copy_as_patient(source_paths, patient_id) for patient_id in patient_ids}
            _send_shuffled(datasets_by_patient, node.port, seed=start)
            _wait_until_done(node, stop)
            _verify_registrations(tps.received_paths[start:], datasets_by_patient)
            node_usage = _format_resource_usage(node.process.pid)
            worker_usage = _format_resource_usage(node.get_worker_pids()[0])
            print(f"{stop} cases: node {node_usage}; worker {worker_usage}", flush=True)


def _insert_patient_copies(database, instances_per_patient, copy_count):
    with database.transaction():
        for copy_number in range(1, copy_count + 1):
            suffix = f"-{copy_number}"
            database.connection.execute(
                """INSERT INTO series (uid, patient_key, tags, senders, revision, last_received)
                   SELECT uid || ?1, ?1, tags, senders, revision, last_received FROM series WHERE patient_key = ?2""",
                suffix,
                _PATIENT_KEY,
            )
            database.connection.execute(
                """INSERT INTO instances SELECT sop_uid || ?1, series_uid || ?1, digest, header
                   FROM instances WHERE rowid <= ?2""",
                suffix,
                instances_per_patient,
            )


def _print_matching_time(data_directory, routes, instance_count):
    durations = []
    for _ in range(_MATCHING_REPEAT_COUNT):
        database = NodeDatabase(data_directory)  # a new object has no cached series
        start_time = time.perf_counter()
        match_patient(database, routes, _PATIENT_KEY)
        durations.append(time.perf_counter() - start_time)
        database.close()
    print(f"matching a patient among {instance_count} instances: {median_high(durations) * 1000:.1f} ms")


def measure_matching(source_paths, directory):
    """Print the median time to match one patient, in an otherwise empty database and in a large one."""
    routes = validate_config(create_config_values(tps_port=1)).routes
    database = NodeDatabase(directory / "large", create=True)
    for path in source_paths:
        database.spool.store_instance(path.read_bytes(), "ct-sim")
    _print_matching_time(database.data_directory, routes, len(source_paths))
    copy_count = math.ceil(_LARGE_INSTANCE_COUNT / len(source_paths)) - 1
    _insert_patient_copies(database, len(source_paths), copy_count)
    _print_matching_time(database.data_directory, routes, _LARGE_INSTANCE_COUNT)
    database.close()


def main():
    """Run the benchmark from the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", dest="case_count", type=int, default=200)
    arguments = parser.parse_args()
    with TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        for contrast in ("CT", "T2"):
            volume = downsample_and_smooth(get_phantom_volume(QUICK_PHANTOM, contrast), (6, 0, 0))
            write_phantom_series(volume, contrast, create_study(_PATIENT_ID), directory / "patient" / contrast)
        source_paths = list_dicom_files(directory / "patient")
        measure_matching(source_paths, directory)
        run_soak_test(source_paths, directory, arguments.case_count)


if __name__ == "__main__":
    main()
