"""The SOP classes that the listener accepts, and the independence of the mock TPS from the node's network code."""

import subprocess

import pytest
from pydicom import dcmread, uid
from pynetdicom import AE, build_context
from pynetdicom.sop_class import StudyRootQueryRetrieveInformationModelFind

from daemon.services.context import NodeContext
from daemon.tools.mock_peers import LOOPBACK_HOST, MockTps, send_instances
from dicom_io.writers.datasets import generate_uid
from tests.support.dicom_files import list_dicom_files
from tests.support.requirements import find_program
from tests.support.stock_peers import run_listener

UNLISTED_STORAGE_CLASSES = [
    "1.3.12.2.1107.5.9.1",  # Siemens CSA Non-Image
    "1.3.46.670589.11.0.0.12.2",  # Philips MR Series Data
    "1.2.840.10008.5.1.4.1.1.6",  # the retired Ultrasound Image Storage
]


@pytest.fixture
def node_port(harness):
    with run_listener(NodeContext(harness.config, harness.database)):
        yield harness.config.node.port


def write_non_image(source_path, sop_class_uid, path):
    dataset = dcmread(source_path, stop_before_pixels=True)
    dataset.SOPClassUID = dataset.file_meta.MediaStorageSOPClassUID = sop_class_uid
    dataset.SOPInstanceUID = dataset.file_meta.MediaStorageSOPInstanceUID = generate_uid()
    dataset.save_as(path)
    return path


@pytest.mark.parametrize("sender", ["pynetdicom", pytest.param("dcmsend", marks=pytest.mark.integration)])
def test_a_study_with_private_and_retired_storage_classes_is_stored(
    tmp_path, harness, node_port, series_factory, sender
):
    paths = list_dicom_files(series_factory.write_series("T2"))
    for sop_class_uid in UNLISTED_STORAGE_CLASSES:
        paths.insert(1, write_non_image(paths[0], sop_class_uid, tmp_path / f"{sop_class_uid}.dcm"))
    if sender == "dcmsend":  # storescu does not propose a SOP class that DCMTK does not know
        options = ["--no-uid-checks", "-aet", "CT_SIM", "-aec", "REGFUSE", LOOPBACK_HOST, str(node_port)]
        subprocess.run([find_program("dcmsend"), *options, *paths], check=True, timeout=60)
    else:
        assert [status.Status for status in send_instances(paths, node_port)] == [0] * len(paths)
    stored_instances = [harness.database.series.find_instance(dcmread(path).SOPInstanceUID) for path in paths]
    stored_classes = {instance.header.sop_class_uid for instance in stored_instances}
    assert stored_classes == {uid.MRImageStorage, *UNLISTED_STORAGE_CLASSES}


def test_standard_sop_classes_of_other_services_are_rejected(node_port):
    inventory_find = "1.2.840.10008.5.1.4.1.1.201.2"  # has the prefix of the storage classes
    sop_classes = (uid.MRImageStorage, StudyRootQueryRetrieveInformationModelFind, inventory_find)
    contexts = [build_context(sop_class) for sop_class in sop_classes]
    association = AE("CT_SIM").associate(LOOPBACK_HOST, node_port, contexts, ae_title="REGFUSE")
    accepted_classes = [context.abstract_syntax for context in association.accepted_contexts]
    association.release()
    assert accepted_classes == [uid.MRImageStorage]


def test_the_mock_tps_receives_with_the_methods_of_pynetdicom(tmp_path, series_factory):
    modules = set()

    class RecordingTps(MockTps):
        def handle_c_store(self, event):
            upper_layer = event.assoc.dul
            methods = (upper_layer.socket.recv, upper_layer.send_pdu, event.assoc.dimse.get_msg)
            modules.update(method.__module__.partition(".")[0] for method in methods)
            return super().handle_c_store(event)

    with RecordingTps(tmp_path / "tps") as tps:
        send_instances(list_dicom_files(series_factory.write_series("CT"))[:1], tps.port)
    assert modules == {"pynetdicom"}
