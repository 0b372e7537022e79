"""Measurements of a warm node, and of Orthanc with the same data.

Each public function returns a mapping from a row label to a value. A label with `SUBROW_PREFIX` details the row above.
"""

import json
import re
import shutil
import threading
import time
from collections import defaultdict
from contextlib import contextmanager
from statistics import median

from pynetdicom import AE
from pynetdicom.sop_class import Verification

from benchmarks.speed.environment import send_files, start_benchmark_environment
from benchmarks.timing import measure_seconds
from daemon.domain.case_key import CaseKey
from daemon.domain.enums import CaseState
from daemon.domain.job import REPORT_FILE
from daemon.tools.mock_peers import LOOPBACK_HOST, find_free_port
from pipeline.visualization.options import RenderMode
from tests.support.dicom_files import list_dicom_files
from tests.support.programs import start_orthanc
from tests.support.waiting import wait_until

REPEAT_COUNT = 3
SUBROW_PREFIX = "· "

_ECHO_INTERVAL_SECONDS = 0.2
_CT_PREPARATION_SECONDS = 5
_HEAD_CASE_COMPLETION_SECONDS = 4
_LARGE_CASE_COUNT = 10_000
_CASE_WITH_DELIVERIES_COUNT = 50  # the newest cases, which the list shows first
_SLICE_QUERY = {
    "stage": "deformable",
    "contours": 1,
    "fixed_level": 40,
    "fixed_width": 400,
    "moving_level": 500,
    "moving_width": 1000,
}


def _compute_medians(measurements):
    values_by_label = defaultdict(list)
    for measurement in measurements:
        for label, value in measurement.items():
            values_by_label[label].append(value)
    return {label: median(values) for label, values in values_by_label.items()}


def _measure_request_seconds(send_request, url, **options):
    return measure_seconds(lambda: send_request(url, **options).raise_for_status())


@contextmanager
def _record_echo_latencies(port):
    """Send C-ECHO requests in the background, and yield the list to which their durations are appended."""
    latencies = []
    stopping = threading.Event()
    ae = AE("CT_SIM")
    ae.add_requested_context(Verification)
    association = ae.associate(LOOPBACK_HOST, port, ae_title="REGFUSE")

    def send_echoes():
        while not stopping.wait(_ECHO_INTERVAL_SECONDS):
            latencies.append(measure_seconds(association.send_c_echo))

    thread = threading.Thread(target=send_echoes)
    thread.start()
    try:
        yield latencies
    finally:
        stopping.set()
        thread.join()
        association.release()


def _measure_slowest_slice_seconds(client, case):
    page = client.get(f"/cases/{case.id}").text
    view = json.loads(re.search(r"data-view='(.*?)'", page)[1])
    durations = []
    for plane, position_mm in zip(("sagittal", "coronal", "axial"), view["focus_mm"]):
        for mode in RenderMode:
            query = {"plane": plane, "at": position_mm, "mode": mode.value, "displacement": mode is RenderMode.BLEND}
            url = f"/cases/{case.id}/slice.png"
            durations.append(_measure_request_seconds(client.get, url, params=_SLICE_QUERY | query))
    return max(durations)


def _measure_console(environment, case):
    with environment.open_console() as client:
        page = client.get(f"/cases/{case.id}").text
        hidden_fields = dict(re.findall(r'type="hidden" name="(\w+)" value="(.*?)"', page))
        response = client.post(f"/cases/{case.id}", data=hidden_fields | {"action": "resend", "comment": "timing"})
        assert not response.is_error, response.text
        environment.wait_until_done(case.patient_key)
        start_time = environment.get_transition_time(case, CaseState.SENDING)
        end_time = environment.get_transition_time(case, CaseState.DONE)
        return {
            "Sending one case's results, s": end_time - start_time,
            "Slowest slice in the console, s": _measure_slowest_slice_seconds(client, case),
        }


def _measure_orthanc(environment, input_paths, case):
    """Measure how long Orthanc takes to receive the inputs, and to send the results of `case`."""
    dicom_port = find_free_port()
    directory = environment.directory / "pacs"
    modalities = {"tps": ["TPS", LOOPBACK_HOST, environment.tps_port]}
    with start_orthanc(directory, dicom_port, find_free_port(), DicomModalities=modalities) as client:
        receive_seconds = measure_seconds(send_files, dicom_port, input_paths, "PACS")
        send_files(dicom_port, list_dicom_files(environment.get_result_directory(case)), "PACS")
        sent_uids = {delivery.series_instance_uid for delivery in environment.database.outbox.list_deliveries(case.id)}
        series_ids = [
            series["ID"]
            for series in client.get("/series?expand").json()
            if series["MainDicomTags"]["SeriesInstanceUID"] in sent_uids
        ]
        send_seconds = _measure_request_seconds(client.post, "/modalities/tps/store", json=series_ids)
    shutil.rmtree(directory)
    return {"Orthanc receives the same, s": receive_seconds, "Orthanc sends the same, s": send_seconds}


def _measure_head_patient(environment, case_directory):
    patient_key, paths = environment.create_patient(list_dicom_files(case_directory))
    with _record_echo_latencies(environment.node.port) as echo_latencies:
        start_time = time.time()
        send_files(environment.node.port, paths)
        received_time = time.time()
        cases = environment.wait_until_done(patient_key)

    first_case = cases[0]
    written_times = [environment.get_transition_time(case, CaseState.SENDING) for case in cases]
    done_times = [environment.get_transition_time(case, CaseState.DONE) for case in cases]
    report_time = (environment.get_result_directory(first_case) / REPORT_FILE).stat().st_mtime
    stage_seconds = environment.database.cases.get_quality_record(first_case.id).stage_seconds
    measurement = {
        "C-STORE in, s": received_time - start_time,
        "Complete to written and synced, s": max(written_times) - received_time,
        **{f"{SUBROW_PREFIX}{stage}": seconds for stage, seconds in stage_seconds.items()},
        "Report, after that, s": report_time - written_times[0],
        "First byte to last result received, s": max(done_times) - start_time,
        "Slowest C-ECHO meanwhile, s": max(echo_latencies),
        "Worker's peak, GB": environment.get_worker_peak_memory_gb(),
    }
    measurement |= _measure_orthanc(environment, paths, first_case)
    measurement |= _measure_console(environment, first_case)
    environment.purge_patient(patient_key)
    return measurement


def measure_head_case(case_directory, work_directory, repeat_count):
    """Measure a head case from C-STORE to delivery, as medians over `repeat_count` patients."""
    with start_benchmark_environment(work_directory) as environment:
        return _compute_medians([_measure_head_patient(environment, case_directory) for _ in range(repeat_count)])


def _measure_liver_patient(environment, case_directory, concurrent_head_directory):
    port = environment.node.port
    source_paths = sorted(list_dicom_files(case_directory), key=lambda path: path.parent.name == "us")
    patient_key, paths = environment.create_patient(source_paths)
    *ct_paths, ultrasound_path = paths
    send_files(port, ct_paths)
    time.sleep(_CT_PREPARATION_SECONDS)  # in clinical use, the CT arrives well before the ultrasound
    if concurrent_head_directory:
        _, head_paths = environment.create_patient(list_dicom_files(concurrent_head_directory), "head")
        send_files(port, head_paths)
    send_files(port, [ultrasound_path])
    received_time = time.time()

    def list_finished_cases():
        cases = environment.database.cases.list_by_patient(patient_key)
        return [case for case in cases if case.state in (CaseState.DONE, CaseState.HELD)]

    (case,) = wait_until(list_finished_cases)
    written_time = (environment.get_result_directory(case) / "rigid_registration.dcm").stat().st_mtime
    done_time = environment.get_transition_time(case, CaseState.DONE)
    if concurrent_head_directory:
        time.sleep(_HEAD_CASE_COMPLETION_SECONDS)
    load = "beside a head case" if concurrent_head_directory else "idle"
    return {
        f"Ultrasound received to registration written, {load}, s": written_time - received_time,
        f"{SUBROW_PREFIX}to all results received, {load}": done_time - received_time,
    }


def measure_liver_case(case_directory, head_directory, work_directory):
    """Measure the latency after the last byte of an ultrasound, on an idle node and during a head case."""
    measurements = []
    with start_benchmark_environment(work_directory, include_liver_route=True) as environment:
        for _ in range(REPEAT_COUNT):
            measurements.append(_measure_liver_patient(environment, case_directory, None))
            measurements.append(_measure_liver_patient(environment, case_directory, head_directory))
        peak_memory_gb = environment.get_worker_peak_memory_gb()
    return _compute_medians(measurements) | {"Ultrasound worker's peak, GB": peak_memory_gb}


def _insert_case_copies(database, case):
    quality_json = database.cases.get_quality_json(case.id)
    delivery_columns = "destination, output, path, sop_class, sop_uid, series_uid, state"
    with database.transaction():
        for index in range(_LARGE_CASE_COUNT):
            patient_key = f"id{index}"
            database.connection.execute(
                "INSERT INTO patients VALUES (?1, ?1, ?2, lower(?2))", patient_key, f"Phantom {index}"
            )
            key = CaseKey("head", str(index))
            copy = database.cases.add_case(patient_key, key, case.inputs, CaseState.DONE, case.reason)
            database.cases.update_case(copy, quality_json=quality_json)
            if index >= _LARGE_CASE_COUNT - _CASE_WITH_DELIVERIES_COUNT:
                database.connection.execute(
                    f"""INSERT INTO deliveries (case_id, {delivery_columns})
                        SELECT ?, {delivery_columns} FROM deliveries WHERE case_id = ?""",
                    copy.id,
                    case.id,
                )


def measure_large_database(case_directory, work_directory):
    """Measure the console and the CLI with 10,000 cases, each of a different patient."""
    with start_benchmark_environment(work_directory) as environment:
        patient_key, paths = environment.create_patient(list_dicom_files(case_directory))
        send_files(environment.node.port, paths)
        (case,) = environment.wait_until_done(patient_key)
        _insert_case_copies(environment.database, case)
        with environment.open_console() as client:
            urls = ("/", "/?state=held", "/?q=phantom+12", "/?q=nobody&route=head")
            slowest_seconds = max(_measure_request_seconds(client.get, url) for url in urls)
        measurement = {f"Console's list of {_LARGE_CASE_COUNT:,} cases, slowest search, s": slowest_seconds}
        for command in ("check", "cases"):
            measurement[f"`regfuse {command}`, s"] = median(
                measure_seconds(environment.node.run_command, command, check=True) for _ in range(REPEAT_COUNT)
            )
        return measurement
