"""`regfuse serve` over real sockets, with a mock treatment planning system.

Most tests share one node. Each uses its own patient IDs, and starts when the node is idle.
"""

import json
import os
import signal
import socket
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import numpy as np
import pytest
from pydicom import dcmread, uid
from pynetdicom import AE
from pynetdicom.sop_class import Verification

from daemon.database.match_queue import MATCH_INTERVAL_SECONDS
from daemon.domain.enums import CaseState
from daemon.tools.directory_scan import scan_directories
from daemon.tools.mock_peers import LOOPBACK_HOST, MockTps, find_free_port, send_instances
from dicom_io.writers.datasets import generate_uid
from tests.support.config import create_config_values
from tests.support.dicom_files import copy_as_patient, list_dicom_files
from tests.support.node_process import NodeProcess
from tests.support.requirements import find_public_data
from tests.support.results import assert_correct_results, filter_by_sop_class, find_by_modality
from tests.support.waiting import is_listening, wait_until
from tests.support.webhook import serve_webhook

QUIET_SECONDS = 0.5
DONE_CASES_METRIC = 'regfuse_cases{state="done"}'


@pytest.fixture(scope="module")
def webhook():
    with serve_webhook() as server:
        yield server


@pytest.fixture(scope="module")
def tps(tmp_path_factory):
    with MockTps(tmp_path_factory.mktemp("tps")) as mock_tps:
        yield mock_tps


@pytest.fixture(scope="module")
def shared_node(tmp_path_factory, tps, webhook):
    config_values = create_config_values(tps.port) | {"webhook": webhook.url}
    config_values["node"] |= {"network_timeout": "3s", "max_object_mb": 1}
    config_values["routes"][0]["quiet"] = f"{QUIET_SECONDS}s"
    with NodeProcess(tmp_path_factory.mktemp("node"), config_values) as node_process:
        wait_until(lambda: "workers ready" in node_process.log)
        yield node_process


@pytest.fixture
def node(shared_node):
    """The shared node, idle and healthy. Its config is restored after the test."""
    wait_until(lambda: is_idle(shared_node))
    wait_until(lambda: shared_node.get_http_response("/health").status_code == 200)
    original_values = deepcopy(shared_node.config_values)
    original_text = shared_node.config_path.read_text()
    yield shared_node
    shared_node.config_values = original_values
    if shared_node.config_path.read_text() != original_text:
        shared_node.reload_config()


@pytest.fixture
def create_patient(phantom_directory):
    """A function that returns the phantom's datasets under a given patient ID."""
    return lambda patient_id: copy_as_patient(list_dicom_files(phantom_directory), patient_id)


def is_idle(node):
    """Return whether no patient is about to be matched, and no case or report is in progress."""
    database = node.database
    return not (
        database.match_queue.list_due_patients(time.time() + MATCH_INTERVAL_SECONDS + QUIET_SECONDS)
        or database.cases.list_by_state(CaseState.QUEUED, CaseState.RUNNING, CaseState.SENDING)
        or database.cases.list_with_report_due()
    )


def read_received_datasets(tps, patient_id):
    datasets = [dcmread(path) for path in list(tps.received_paths)]
    return [dataset for dataset in datasets if dataset.PatientID == patient_id]


def assert_results_received(tps, sent_datasets):
    ct = find_by_modality(sent_datasets, "CT")
    mr = find_by_modality(sent_datasets, "MR")
    assert_correct_results(read_received_datasets(tps, ct.PatientID), ct, mr)


def send_c_echo(port, calling_ae_title="CT_SIM", called_ae_title="REGFUSE", source_address=LOOPBACK_HOST):
    """Return whether a C-ECHO succeeds."""
    ae = AE(calling_ae_title)
    ae.add_requested_context(Verification)
    association = ae.associate(LOOPBACK_HOST, port, ae_title=called_ae_title, bind_address=(source_address, 0))
    is_successful = association.is_established and association.send_c_echo().Status == 0
    association.release()
    return is_successful


def test_two_patients_shuffled_over_several_associations_get_their_own_results(node, tps, create_patient):
    initial_done_count = node.get_metric_value(DONE_CASES_METRIC)
    datasets_by_patient = {patient_id: create_patient(patient_id) for patient_id in ("ANNA7", "BORIS8")}
    all_datasets = [dataset for datasets in datasets_by_patient.values() for dataset in datasets]
    shuffled_indices = np.random.default_rng(0).permutation(len(all_datasets))
    batches = [[all_datasets[index] for index in indices] for indices in np.array_split(shuffled_indices, 4)]
    with ThreadPoolExecutor(len(batches)) as executor:
        batch_statuses = executor.map(lambda batch: send_instances(batch, node.port), batches)
    assert {status.Status for statuses in batch_statuses for status in statuses} == {0}

    for patient_id, datasets in datasets_by_patient.items():
        node.wait_for_case(patient_id, "done")
        assert_results_received(tps, datasets)
        modalities = dict.fromkeys(dataset.Modality for dataset in read_received_datasets(tps, patient_id))
        assert list(modalities) == ["MR", "REG", "RTSTRUCT", "OT", "DOC"]

    case = node.wait_for_case("ANNA7", "done")
    details = json.loads(node.run_command("show", case.id, "--json").stdout)
    assert {group["state"] for group in details["deliveries"]} == {"sent"}
    assert "ANNA7" in node.run_command("cases").stdout
    assert node.get_metric_value(DONE_CASES_METRIC) == initial_done_count + 2
    for patient_id in datasets_by_patient:
        assert patient_id.lower() not in node.log.lower()
        assert patient_id.lower() not in node.get_http_response("/metrics").text.lower()
    assert all(json.loads(line)["level"] for line in node.log.splitlines())


def return_series(node, datasets):
    """Send `datasets` from the TPS to the node, and wait until the node has matched them."""
    statuses = send_instances(datasets, node.port, calling_ae_title="TPS")
    assert {status.get("Status") for status in statuses} == {0}
    wait_until(lambda: is_idle(node))


def test_returned_results_start_no_case_and_late_contours_are_mapped(node, tps, create_patient):
    datasets = create_patient("LATE")
    mr_structure_set = datasets[-1]
    send_instances([dataset for dataset in datasets if dataset.Modality != "RTSTRUCT"], node.port)
    first_case = node.wait_for_case("LATE", "done")

    # With its marks removed, only the SeriesInstanceUID identifies the returned MR as a result.
    returned_images = filter_by_sop_class(read_received_datasets(tps, "LATE"), uid.MRImageStorage)
    marked_description = returned_images[0].SeriesDescription
    for image in returned_images:
        image.ManufacturerModelName = "TPS"
        image.SeriesDescription = "T2"
    return_series(node, returned_images)
    assert returned_images[0].SeriesInstanceUID in node.database.series.list_series_uids("late")
    assert {series.uid for series in node.database.series.list_by_patient("late")} == {
        find_by_modality(datasets, modality).SeriesInstanceUID for modality in ("CT", "MR")
    }

    # With new UIDs, only the suffix of SeriesDescription does.
    new_series_uid = generate_uid()
    for image in returned_images:
        image.SOPInstanceUID = generate_uid()
        image.SeriesInstanceUID = new_series_uid
        image.SeriesDescription = marked_description
    return_series(node, returned_images)
    unused_reasons = {series.uid: series.reason for series in node.database.series.list_unused(limit=200)}
    assert "generated by regfuse" in unused_reasons[new_series_uid]
    assert [case.id for case in node.database.cases.list_by_patient("late")] == [first_case.id]

    send_instances([mr_structure_set], node.port)
    wait_until(lambda: node.wait_for_case("LATE", "done").parent_id == first_case.id)
    assert_results_received(tps, datasets)

    # The TPS exports the mapped ROIs as its own, so only their shape identifies them as generated.
    (exported,) = filter_by_sop_class(read_received_datasets(tps, "LATE"), uid.RTStructureSetStorage)
    exported.SOPInstanceUID = generate_uid()
    exported.SeriesInstanceUID = generate_uid()
    exported.ManufacturerModelName = "TPS"
    for roi in exported.StructureSetROISequence:
        del roi.ROIDescription
        del roi.ROIGenerationDescription
    return_series(node, [exported])
    wait_until(lambda: len(node.database.cases.list_by_patient("late")) == 3)
    last_case = node.wait_for_case("LATE", "done")
    assert exported.SeriesInstanceUID in last_case.inputs.attachment_series_uids
    scored_structures = json.loads(node.database.cases.get_quality_json(last_case.id))["figures"]["structures"]
    assert "Ventricles" not in scored_structures
    assert "GTV" not in scored_structures
    assert len(filter_by_sop_class(read_received_datasets(tps, "LATE"), uid.RTStructureSetStorage)) == 1


def test_a_held_case_posts_an_alert_and_is_sent_when_released(node, tps, create_patient, webhook):
    node.config_values["routes"][0]["gate"] = {"min_brain_detail": 9}
    node.reload_config()
    send_instances(create_patient("HELD"), node.port)
    case = node.wait_for_case("HELD", "held")
    alerts = wait_until(lambda: [alert for alert in webhook.alerts if alert["case"] == case.id])
    assert "(min_brain_detail: 9)" in alerts[0]["text"]
    assert read_received_datasets(tps, "HELD") == []

    assert node.run_command("release", case.id, "--rigid-only").returncode == 0
    assert node.wait_for_case("HELD", "done").outcome == "rigid"
    results = read_received_datasets(tps, "HELD")
    assert results
    assert all("RELEASED" in dataset.SeriesDescription for dataset in results)


def test_a_destination_that_is_down_or_rejects_a_sop_class_blocks_no_other(node, tps, create_patient, tmp_path):
    port = find_free_port()
    node.config_values["peers"]["limited"] = {"ae_title": "LIMITED", "host": LOOPBACK_HOST, "port": port}
    node.config_values["routes"][0]["send"] = {
        "limited": ["fusion", "rigid_registration"],
        "tps": ["rigid_registration"],
    }
    node.reload_config()
    send_instances(create_patient("PARTIAL"), node.port)
    wait_until(lambda: "limited: no response" in node.wait_for_case("PARTIAL", "sending").reason)
    wait_until(lambda: read_received_datasets(tps, "PARTIAL"))
    assert node.run_command("check", "--echo").returncode == 1

    with MockTps(tmp_path, port, refused_sop_classes=[uid.SecondaryCaptureImageStorage]) as limited_tps:
        case = node.wait_for_case("PARTIAL", "failed")
    cause = f"LIMITED ({LOOPBACK_HOST}:{port}) does not accept Secondary Capture"
    assert f"of fusion did not reach limited: {cause}" in case.reason
    assert len(limited_tps.received_paths) == 1


def test_a_killed_worker_is_replaced_and_its_case_is_retried(node, create_patient):
    send_instances(create_patient("CRASH"), node.port)
    node.wait_for_case("CRASH", "running")
    os.kill(node.get_worker_pids()[0], signal.SIGKILL)
    assert node.wait_for_case("CRASH", "done").attempt_count == 2


def test_public_data_give_the_same_series_by_c_store_as_from_a_directory(node):
    names = ("ct-mr-pair", "ct-tilt-ge", "mr-enhanced", "mr-multiecho", "rtstruct-velocity")
    series_by_patient = scan_directories([find_public_data(name) for name in names]).patients
    node.config_values["routes"][0]["send"] = {"tps": ["rigid_registration"]}
    node.config_values["node"]["max_object_mb"] = 10
    node.reload_config()

    all_series = [series for patient_series in series_by_patient.values() for series in patient_series]
    paths = [instance.path for series in all_series for instance in series.instances]
    assert {status.get("Status") for status in send_instances(paths, node.port)} == {0}

    def summarize_series(patient_series):
        return {(series.label, series.rejection_reason, series.incomplete_reason) for series in patient_series}

    for patient_key, expected_series in series_by_patient.items():
        assert summarize_series(node.database.series.list_by_patient(patient_key)) == summarize_series(expected_series)
    assert node.wait_for_case("cmtk-pat002", "done").outcome == "deformable"
    assert "waiting for an MR" in node.wait_for_case("QMNx85rKkkg", "waiting").reason


def test_unknown_peers_are_rejected_and_the_reason_is_logged(node):
    assert not send_c_echo(node.port, calling_ae_title="NOBODY")
    assert not send_c_echo(node.port, called_ae_title="OTHER")
    assert not send_c_echo(node.port, source_address="127.0.0.2")
    assert send_c_echo(node.port)
    assert "at 127.0.0.1 is not among the peers" in node.log
    assert 'called \\"OTHER' in node.log
    assert "127.0.0.2 is not the address of any peer" in node.log


def test_invalid_and_oversized_instances_are_rejected_and_the_node_continues(node, series_factory):
    paths = list_dicom_files(series_factory.write_series("CT"))
    invalid, oversized, valid = (dcmread(path) for path in paths[:3])
    del invalid.SeriesInstanceUID
    oversized.PixelData = bytes(5 << 20)
    statuses = send_instances([invalid, valid, oversized], node.port)
    assert [status.get("Status") for status in statuses] == [0xC000, 0, None]
    assert statuses[0].ErrorComment == "the instance has no SeriesInstanceUID"
    wait_until(lambda: "exceeds the limit of 1 MB" in node.log)
    assert send_c_echo(node.port)


def test_instances_are_rejected_below_the_disk_reserve(node, series_factory):
    node.config_values["node"]["disk_reserve_gb"] = 1e9
    node.reload_config()
    (status,) = send_instances(list_dicom_files(series_factory.write_series("CT"))[:1], node.port)
    assert status.Status == 0xA700
    wait_until(lambda: "below node.disk_reserve_gb" in node.get_http_response("/health").text, timeout_seconds=10)
    assert node.get_http_response("/health").status_code == 503


def test_a_connection_stalled_inside_a_pdu_blocks_no_other_and_is_closed(node):
    truncated_associate_request = b"\x01\x00\x00\x00\x10\x00abc"
    abort_pdu_type = b"\x07"
    with socket.create_connection((LOOPBACK_HOST, node.port), timeout=20) as connection:
        connection.sendall(truncated_associate_request)
        assert send_c_echo(node.port)
        assert connection.recv(1) in (b"", abort_pdu_type)


def test_port_probes_do_not_exhaust_the_association_limit(node):
    for _ in range(50):
        assert is_listening(node.port)
        time.sleep(0.01)
    assert send_c_echo(node.port)


def test_an_invalid_config_file_leaves_the_previous_config_in_use(node):
    node.config_path.write_text("routes: [{nmae: x}]")
    node.process.send_signal(signal.SIGHUP)
    wait_until(lambda: "did you mean" in node.log)
    assert send_c_echo(node.port)
    health = node.get_http_response("/health")
    assert not health.json()["healthy"]
    assert "the config file is invalid" in health.text


def test_the_data_directory_is_private_and_admits_only_one_node(node):
    second_node = node.run_command("serve")
    assert second_node.returncode == 1
    assert "another node is running" in second_node.stderr
    assert stat.S_IMODE(node.data_directory.stat().st_mode) == 0o700


def test_sigterm_lets_the_running_case_finish_and_a_restart_sends_its_results(tmp_path, tps, create_patient):
    node = NodeProcess(tmp_path, create_config_values(tps.port, ["rigid_registration"]))
    with node:
        send_instances(create_patient("DRAIN"), node.port)
        node.wait_for_case("DRAIN", "running")
    assert node.process.returncode == 0
    with node:
        assert node.wait_for_case("DRAIN", "done").attempt_count == 1
    assert len(read_received_datasets(tps, "DRAIN")) == 1


def test_a_worker_timeout_fails_the_case_with_that_reason(tmp_path, create_patient):
    config_values = create_config_values(tps_port=1) | {"workers": {"timeout": "0.2s", "attempts": 1}}
    with NodeProcess(tmp_path, config_values) as node:
        send_instances(create_patient("TIMEOUT"), node.port)
        assert "took more than 0.2 s" in node.wait_for_case("TIMEOUT", "failed").reason
