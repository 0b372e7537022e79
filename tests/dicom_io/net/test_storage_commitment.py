"""Storage Commitment requests, and reports on the association of the request."""

from types import SimpleNamespace

import pytest
from pydicom import uid
from pynetdicom import AE, evt
from pynetdicom.sop_class import StorageCommitmentPushModel, StorageCommitmentPushModelInstance

from daemon.tools.mock_peers import LOOPBACK_HOST, MockTps
from dicom_io.net.errors import PeerConnectionError
from dicom_io.net.settings import Endpoint, LocalSettings
from dicom_io.net.storage_commitment import CommitmentReport, open_commitment_scu
from dicom_io.writers.datasets import create_dataset
from tests.support.waiting import wait_until

SETTINGS = LocalSettings("REGFUSE", timeout_seconds=60, max_object_mb=10)
FAILURES_EXIST_EVENT_TYPE = 2


@pytest.fixture
def scp():
    application_entity = AE("PACS")
    application_entity.add_supported_context(StorageCommitmentPushModel)
    yield application_entity
    application_entity.shutdown()


def test_a_report_lists_the_committed_and_the_failed_instances_of_the_request(scp):
    requests = []
    reports = []

    def handle_n_action(event):
        requests.append(event.action_information)
        return 0, None

    server = scp.start_server((LOOPBACK_HOST, 0), block=False, evt_handlers=[(evt.EVT_N_ACTION, handle_n_action)])
    endpoint = Endpoint("PACS", LOOPBACK_HOST, server.server_address[1])
    instances = [
        SimpleNamespace(sop_class_uid=uid.CTImageStorage, sop_instance_uid=instance_uid)
        for instance_uid in ("1.2.1", "1.2.2")
    ]
    with open_commitment_scu(SETTINGS, endpoint, reports.append) as scu:
        scu.request_commitment("1.2.9", instances)
        (request,) = requests
        committed_item, failed_item = request.ReferencedSOPSequence
        failed_item.FailureReason = 0x0112
        report = create_dataset(
            TransactionUID=request.TransactionUID,
            ReferencedSOPSequence=[committed_item],
            FailedSOPSequence=[failed_item],
        )
        (association,) = scp.active_associations
        association.dimse_timeout = 2  # an unpatched pynetdicom can drop the response
        association.send_n_event_report(
            report, FAILURES_EXIST_EVENT_TYPE, StorageCommitmentPushModel, StorageCommitmentPushModelInstance
        )
        wait_until(lambda: reports, 10)
    assert reports == [CommitmentReport("1.2.9", committed_uids=["1.2.1"], failed_uids={"1.2.2": 0x0112})]


def test_a_peer_without_storage_commitment_is_an_error(tmp_path):
    with MockTps(tmp_path) as tps:
        endpoint = Endpoint("TPS", LOOPBACK_HOST, tps.port)
        with (
            pytest.raises(PeerConnectionError, match="does not support Storage Commitment"),
            open_commitment_scu(SETTINGS, endpoint, lambda _: None),
        ):
            pass
