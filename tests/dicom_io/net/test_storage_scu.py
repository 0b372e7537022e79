"""The Storage SCU's PDUs, as decoded by an unpatched pynetdicom."""

import numpy as np
import pytest
from pydicom import dcmread, uid
from pynetdicom import AE, evt

from daemon.tools.mock_peers import LOOPBACK_HOST
from dicom_io.net.settings import MAX_PDU_BYTES, Endpoint, LocalSettings
from dicom_io.net.status import SendOutcome, SendResult
from dicom_io.net.storage_scu import open_storage_scu
from dicom_io.writers.datasets import create_dataset, generate_uid
from dicom_io.writers.files import TRANSFER_SYNTAX_UID, save_instance

SETTINGS = LocalSettings("REGFUSE", timeout_seconds=60, max_object_mb=10)
SOP_CLASS_UID = uid.EncapsulatedPDFStorage
WARNING_STATUS = 0xB000
P_DATA_TF_TYPE = 4
PDU_HEADER_BYTES = 6


@pytest.fixture
def scp():
    application_entity = AE("TPS")
    application_entity.add_supported_context(SOP_CLASS_UID, TRANSFER_SYNTAX_UID)
    yield application_entity
    application_entity.shutdown()


def connect_scu(scp, handlers):
    server = scp.start_server((LOOPBACK_HOST, 0), block=False, evt_handlers=handlers)
    endpoint = Endpoint("TPS", LOOPBACK_HOST, server.server_address[1])
    return open_storage_scu(SETTINGS, endpoint, [SOP_CLASS_UID], TRANSFER_SYNTAX_UID)


def write_document(path, document, sop_instance_uid):
    dataset = create_dataset(
        SOPClassUID=SOP_CLASS_UID,
        SOPInstanceUID=sop_instance_uid,
        SeriesInstanceUID=generate_uid(),
        EncapsulatedDocument=document,
    )
    return save_instance(dataset, path)


@pytest.mark.parametrize("max_pdu_bytes", [0, 33, 1030, 16384])
def test_instances_of_any_size_arrive_intact_in_pdus_within_the_peers_limit(tmp_path, scp, max_pdu_bytes):
    received_instances = []
    pdu_lengths = []

    def handle_c_store(event):
        received_instances.append((event.request.AffectedSOPInstanceUID, event.dataset))
        return WARNING_STATUS

    def record_pdu_length(event):
        if event.data[0] == P_DATA_TF_TYPE:
            pdu_lengths.append(len(event.data) - PDU_HEADER_BYTES)

    generator = np.random.default_rng(max_pdu_bytes)
    scp.maximum_pdu_size = max_pdu_bytes
    with connect_scu(scp, [(evt.EVT_C_STORE, handle_c_store), (evt.EVT_DATA_RECV, record_pdu_length)]) as scu:
        for byte_count in [*range(2, 30, 2), 1024, 40_000]:
            sop_instance_uid = generate_uid()[: 30 + byte_count // 2]  # of odd and even lengths
            sent = write_document(tmp_path / "sent.dcm", generator.bytes(byte_count), sop_instance_uid)
            result = scu.send_c_store(sent.path.read_bytes(), SOP_CLASS_UID, sop_instance_uid)
            assert result == SendResult(SendOutcome.STORED, "warning 0xB000 (Coercion of Data Elements)")
            received_uid, received_dataset = received_instances[-1]
            assert received_uid == sop_instance_uid
            assert received_dataset == dcmread(sent.path)
    assert max(pdu_lengths) <= (max_pdu_bytes or MAX_PDU_BYTES)


def test_there_is_no_status_if_the_peer_aborts_before_the_response(tmp_path, scp):
    sent = write_document(tmp_path / "sent.dcm", bytes(100), generate_uid())
    with connect_scu(scp, [(evt.EVT_C_STORE, lambda event: event.assoc.abort())]) as scu:
        assert scu.send_c_store(sent.path.read_bytes(), SOP_CLASS_UID, sent.sop_instance_uid) is None
