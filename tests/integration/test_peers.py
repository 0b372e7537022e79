"""Interoperability of the node with DCMTK and Orthanc."""

import socket
from io import BytesIO
from pathlib import Path

import pytest
from pydicom import dcmread

from daemon.tools.mock_peers import LOOPBACK_HOST, find_free_port, send_instances
from tests.support.certificates import create_self_signed_certificate, create_signed_certificates
from tests.support.config import create_config_values
from tests.support.dicom_files import copy_as_patient, list_dicom_files
from tests.support.node_process import NodeProcess
from tests.support.programs import run_storescu, start_orthanc, start_server
from tests.support.requirements import find_program, find_public_data, skip_if_missing
from tests.support.results import assert_correct_results, find_by_modality

DICOMWEB_PLUGIN_PATH = Path("/usr/share/orthanc/plugins/libOrthancDicomWeb.so")


def start_storescp(output_directory, port, *options):
    output_directory.mkdir()
    return start_server([find_program("storescp"), *options, "--output-directory", output_directory, port], port)


def send_phantom(node, port, phantom_directory, *options):
    """Send the phantom with storescu while another connection is stalled before its handshake, and await delivery."""
    with socket.create_connection((LOOPBACK_HOST, port)):
        assert run_storescu(port, list_dicom_files(phantom_directory), *options).returncode == 0
    node.wait_for_case("PHANTOM-1", "done")


def assert_results_received(received_directory, phantom_directory):
    ct = dcmread(list_dicom_files(phantom_directory / "ct")[0])
    mr = dcmread(list_dicom_files(phantom_directory / "t2")[0])
    assert_correct_results([dcmread(path) for path in received_directory.iterdir()], ct, mr)


def test_the_node_receives_from_storescu_and_sends_to_storescp(tmp_path, phantom_directory):
    tps_port = find_free_port()
    with (
        start_storescp(tmp_path / "received", tps_port),
        NodeProcess(tmp_path / "node", create_config_values(tps_port)) as node,
    ):
        send_phantom(node, node.port, phantom_directory)
        assert_results_received(tmp_path / "received", phantom_directory)
        for path in find_public_data("mr-transfer-syntaxes").iterdir():
            (status,) = send_instances([path], node.port)
            assert status.Status == 0


def test_tls_with_storescu_and_storescp_rejects_untrusted_and_unencrypted_connections(tmp_path, phantom_directory):
    ca_path, (node_key, node_certificate), peer_key_pair = create_signed_certificates(tmp_path, "node", "peer")
    untrusted_key_pair = create_self_signed_certificate(tmp_path, "untrusted")
    trusted_options = ["+tls", *peer_key_pair, "+cf", ca_path]
    untrusted_options = ["+tls", *untrusted_key_pair, "+cf", ca_path]
    tps_port = find_free_port()
    tls_port = find_free_port()
    config_values = create_config_values(tps_port)
    config_values["node"]["tls"] = {
        "key": str(node_key),
        "certificate": str(node_certificate),
        "ca": str(ca_path),
        "port": tls_port,
    }
    for peer in config_values["peers"].values():
        peer["tls"] = True

    with (
        start_storescp(tmp_path / "received", tps_port, *trusted_options),
        NodeProcess(tmp_path / "node", config_values) as node,
    ):
        send_phantom(node, tls_port, phantom_directory, *trusted_options)
        paths = list_dicom_files(phantom_directory)[:1]
        assert run_storescu(tls_port, paths, *untrusted_options).returncode != 0
        assert run_storescu(node.port, paths).returncode != 0
        assert "TLS handshake" in node.log
        assert "must use TLS" in node.log
    assert_results_received(tmp_path / "received", phantom_directory)


@pytest.fixture(scope="module")
def pacs_and_node(tmp_path_factory):
    """Orthanc as a PACS, and a node that sends to it by C-STORE with Storage Commitment and by STOW-RS."""
    if not DICOMWEB_PLUGIN_PATH.exists():
        skip_if_missing("Orthanc's DICOMweb plugin")
    directory = tmp_path_factory.mktemp("pacs_and_node")
    dicom_port = find_free_port()
    http_port = find_free_port()
    config_values = create_config_values(tps_port=1)
    del config_values["peers"]["tps"]
    config_values["peers"] |= {
        "pacs": {"ae_title": "PACS", "host": LOOPBACK_HOST, "port": dicom_port, "commitment": True},
        "web": {"dicomweb": f"http://{LOOPBACK_HOST}:{http_port}/dicom-web"},
    }
    config_values["routes"][0]["send"] = {
        "pacs": ["deformed_mr", "rigid_registration"],
        "web": ["deformable_registration", "structures", "fusion"],
    }
    orthanc_settings = {
        "DicomModalities": {"regfuse": ["REGFUSE", LOOPBACK_HOST, config_values["node"]["port"]]},
        "Plugins": [str(DICOMWEB_PLUGIN_PATH)],
    }
    with (
        start_orthanc(directory / "pacs", dicom_port, http_port, **orthanc_settings) as pacs,
        NodeProcess(directory / "node", config_values) as node,
    ):
        yield pacs, node


def upload_instance(pacs, dataset):
    """Store `dataset` through Orthanc's REST API and return Orthanc's identifiers for it."""
    buffer = BytesIO()
    dataset.save_as(buffer)
    return pacs.post("/instances", content=buffer.getvalue()).json()


def download_instance(pacs, orthanc_id):
    return dcmread(BytesIO(pacs.get(f"/instances/{orthanc_id}/file").content))


@pytest.mark.parametrize("method", ["get", "move"])
def test_orthanc_sends_a_ct_is_queried_for_the_mr_and_receives_the_results(pacs_and_node, phantom_directory, method):
    pacs, node = pacs_and_node
    patient_id = method.upper()
    node.config_values["routes"][0]["inputs"]["moving"]["fetch"] = {"peer": "pacs", "method": method}
    node.reload_config()
    assert node.run_command("check", "--echo").returncode == 0

    datasets = copy_as_patient(list_dicom_files(phantom_directory), patient_id)
    uploads = [upload_instance(pacs, dataset) for dataset in datasets]
    ct_upload = uploads[0]
    pacs.post("/modalities/regfuse/store", json=[ct_upload["ParentStudy"]]).raise_for_status()
    case = node.wait_for_case(patient_id, "done")
    deliveries = node.database.outbox.list_deliveries(case.id)
    delivery_states = {(delivery.destination, delivery.state) for delivery in deliveries}
    assert delivery_states == {("pacs", "committed"), ("web", "sent")}

    stored_ids = {instance["ID"] for instance in pacs.get(f"/patients/{ct_upload['ParentPatient']}/instances").json()}
    result_ids = stored_ids - {upload["ID"] for upload in uploads}
    results = [download_instance(pacs, orthanc_id) for orthanc_id in result_ids]
    assert_correct_results(results, find_by_modality(datasets, "CT"), find_by_modality(datasets, "MR"))
