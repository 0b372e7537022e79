"""What C-STORE statuses, STOW-RS responses and Storage Commitment reports mean for a case."""

import logging
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import pytest

from daemon.config.schema import PeerConfig
from daemon.database.node_database import NodeDatabase
from daemon.domain.enums import DeliveryState
from daemon.services.context import NodeContext
from daemon.services.sender import DestinationSender
from daemon.services.webhook import post_alerts
from daemon.tools.mock_peers import LOOPBACK_HOST, find_free_port
from dicom_io.writers.datasets import create_dataset
from tests.support.programs import start_orthanc, start_server
from tests.support.requirements import find_program, skip_if_missing
from tests.support.scheduler_harness import SchedulerHarness
from tests.support.stock_peers import StockArchive, run_listener
from tests.support.stow_service import LOGIN_PAGE, SUCCESS_BODY, create_failure_body, serve_stow
from tests.support.waiting import wait_until
from tests.support.webhook import serve_webhook

DICOMWEB_PLUGIN_PATH = Path("/usr/share/orthanc/plugins/libOrthancDicomWeb.so")
INSTANCE_COUNT = 3
PATIENT_NAME = "Lindqvist"
NO_SUCH_INSTANCE = 0x0112


@pytest.fixture
def archive():
    with closing(StockArchive()) as archive:
        yield archive


@pytest.fixture
def harness(tmp_path, archive, series_pair):
    """A harness in which case 1 is ready to be sent to `archive`."""
    with closing(SchedulerHarness(tmp_path, tps_port=archive.port)) as harness:
        harness.store_files(*series_pair)
        assert harness.run_until_idle() == [("sending", 1)]
        yield harness


@pytest.fixture
def context(harness):
    return NodeContext(harness.config, harness.database)


@pytest.fixture
def commitment_context(context, monkeypatch):
    """A context whose destination requires Storage Commitment, and whose listener runs."""
    monkeypatch.setattr("daemon.services.sender._COMMITMENT_REPORT_WAIT_SECONDS", 0)
    set_destination(context, context.config.peers["tps"].model_copy(update={"commitment": True}))
    with run_listener(context):
        yield context


def set_destination(context, peer):
    context.config = context.config.model_copy(update={"peers": {"tps": peer}})


def update_section(context, name, **fields):
    section = getattr(context.config, name).model_copy(update=fields)
    context.config = context.config.model_copy(update={name: section})


def send_case(context):
    """Attempt to send case 1 with a new sender, and return the case."""
    context.database.outbox.reset_retry_times()
    DestinationSender(context, "tps").poll_once()
    return context.database.cases.get_case(1)


def send_case_after_commitment_timeout(context):
    config = context.config
    update_section(context, "delivery", commitment_timeout=timedelta(microseconds=1))
    case = send_case(context)
    context.config = config
    return case


def report_commitment(context, archive, request_index, failure_reason=None):
    """Report on a request of the node, and return case 1."""
    archive.send_report(archive.commitment_requests[request_index], context.config.node.port, failure_reason)
    return context.database.cases.get_case(1)


def list_details(context):
    return [delivery.detail for delivery in context.database.outbox.list_deliveries(1)]


@pytest.mark.parametrize(
    ("status", "expected_state", "expected_detail"),
    [
        (0x0111, "done", "status 0x0111 (Duplicate SOP Instance)"),
        (0xB007, "done", "warning 0xB007 (Data Set Does Not Match SOP Class)"),
        (0x0213, "sending", "status 0x0213 (Resource Limitation)"),
        (0xA7FF, "sending", "status 0xA7FF (Refused: Out of Resources)"),
        (0x0124, "failed", "status 0x0124 (Refused: Not Authorised)"),
        (0x5000, "failed", "status 0x5000 (unknown meaning)"),
    ],
)
def test_a_c_store_status_determines_the_state_and_is_shown_with_its_meaning(
    context, archive, status, expected_state, expected_detail
):
    archive.store_status = status
    assert send_case(context).state == expected_state
    assert list_details(context)[0] == expected_detail
    archive.store_status = 0
    assert send_case(context).state == ("failed" if expected_state == "failed" else "done")


@pytest.mark.integration
def test_an_instance_without_a_c_store_response_is_sent_again(context, archive):
    update_section(context, "node", network_timeout=timedelta(seconds=1))
    archive.store_status = None
    assert "timed out before the C-STORE response" in send_case(context).reason
    update_section(context, "node", network_timeout=timedelta(seconds=60))
    archive.store_status = 0
    assert send_case(context).state == "done"
    assert archive.received_uids[0] == archive.received_uids[1]


@pytest.mark.parametrize(
    ("attribute", "status"), [("store_status", 0xC000), ("store_status", 0xA700), ("action_status", 0x0213)]
)
def test_an_error_comment_is_shown_but_is_not_logged_posted_or_kept_by_a_purge(
    harness, commitment_context, archive, caplog, attribute, status
):
    context = commitment_context
    caplog.set_level(logging.INFO, "regfuse")
    update_section(context, "delivery", alert_after=timedelta(0))
    setattr(archive, attribute, create_dataset(Status=status, ErrorComment=f"no record of {PATIENT_NAME}"))
    case = send_case(context)
    assert f"«no record of {PATIENT_NAME}»" in case.reason
    with serve_webhook() as webhook:
        context.config = context.config.model_copy(update={"webhook": webhook.url})
        post_alerts(context)
    node_log = " ".join(record.getMessage() for record in caplog.records if record.name == "regfuse")
    for text in (node_log, str(webhook.alerts)):
        assert f"0x{status:04X}" in text
        assert PATIENT_NAME not in text
    harness.purge_patient(case.patient_key)
    for path in context.config.node.data_directory.glob("*.sqlite*"):
        assert PATIENT_NAME.encode() not in path.read_bytes()


def test_refusals_that_differ_only_in_their_error_comments_are_summarized(context):
    outbox = context.database.outbox
    for delivery in outbox.list_deliveries(1):
        outbox.set_delivery_state(delivery, DeliveryState.REFUSED, f"status 0xC000: «instance {delivery.id}»")
    outbox.finalize_case_delivery(1)
    reason = context.database.cases.get_case(1).reason
    assert "2 instances of structures did not reach tps: status 0xC000: «instance 1»;" in reason


def test_an_error_comment_that_arrives_after_a_purge_is_not_stored(harness, context, archive, monkeypatch):
    archive.store_status = create_dataset(Status=0xC000, ErrorComment=PATIENT_NAME)
    read_file = harness.database.outbox.read_file

    def read_file_and_purge(delivery):
        content = read_file(delivery)
        harness.purge_patient(harness.database.cases.get_case(1).patient_key)
        return content

    monkeypatch.setattr(harness.database.outbox, "read_file", read_file_and_purge)
    send_case(context)
    assert list_details(context)[0] == "status 0xC000 (Cannot Understand): «…»"


@pytest.mark.parametrize(
    ("status_code", "body", "expected_state", "expected_reason"),
    [
        (200, LOGIN_PAGE, "sending", "not a STOW-RS response"),
        (200, create_failure_body(0xC000), "failed", "Failure Reason 0xC000 (Cannot Understand)"),
        (409, create_failure_body(0xA700), "sending", "Out of Resources"),
        (409, create_failure_body(0xB00E), "done", "3 instances delivered"),
        (202, create_failure_body(), "done", "3 instances delivered"),
    ],
    ids=["login page", "failure list", "out of resources", "already stored", "empty failure list"],
)
def test_the_body_of_a_stow_response_determines_the_state(context, status_code, body, expected_state, expected_reason):
    with serve_stow(status_code, body) as service:
        set_destination(context, PeerConfig(dicomweb=service.url))
        case = send_case(context)
        assert case.state == expected_state
        assert expected_reason in case.reason
        service.status_code = 200
        service.body = SUCCESS_BODY
        assert send_case(context).state == ("failed" if expected_state == "failed" else "done")


def test_commitment_is_requested_again_only_after_the_timeout_and_under_a_new_uid(commitment_context, archive):
    for _ in range(3):
        assert "Storage Commitment is outstanding" in send_case(commitment_context).reason
    assert len(archive.commitment_requests) == 1
    send_case_after_commitment_timeout(commitment_context)
    first_request, second_request = archive.commitment_requests
    assert first_request.TransactionUID != second_request.TransactionUID
    assert first_request.ReferencedSOPSequence == second_request.ReferencedSOPSequence
    assert report_commitment(commitment_context, archive, 1).state == "done"
    assert len(archive.received_uids) == INSTANCE_COUNT


def test_the_timeout_and_the_earlier_transactions_survive_a_restart(context, archive, monkeypatch):
    monkeypatch.setattr("daemon.services.sender._COMMITMENT_REPORT_WAIT_SECONDS", 0)
    set_destination(context, context.config.peers["tps"].model_copy(update={"commitment": True}))
    for _ in range(3):
        send_case_after_commitment_timeout(context)
    with closing(NodeDatabase(context.config.node.data_directory)) as database:
        restarted_context = NodeContext(context.config, database)
        send_case(restarted_context)
        assert len(archive.commitment_requests) == 3
        with run_listener(restarted_context):
            assert report_commitment(restarted_context, archive, 1).state == "done"
        assert database.connection.execute("SELECT * FROM commitment_transactions") == []


@pytest.mark.parametrize("failure_reason", [0x0131, 0x0213])
def test_a_transient_failure_reason_does_not_send_the_instances_again(commitment_context, archive, failure_reason):
    for request_index in range(4):
        send_case_after_commitment_timeout(commitment_context)
        assert report_commitment(commitment_context, archive, request_index, failure_reason).state == "sending"
    assert f"0x{failure_reason:04X}" in commitment_context.database.audit.list_entries(1)[-1].detail
    assert report_commitment(commitment_context, archive, 0).state == "done"
    assert len(archive.received_uids) == INSTANCE_COUNT


@pytest.mark.parametrize(
    ("failure_reason", "meaning", "transfer_count"),
    [(NO_SUCH_INSTANCE, "No Such SOP Instance", 3), (0x0122, "SOP Class Not Supported", 1)],
)
def test_an_instance_that_is_never_committed_fails_its_case_with_the_failure_reason(
    commitment_context, archive, failure_reason, meaning, transfer_count
):
    for request_index in range(transfer_count):
        assert send_case(commitment_context).state == "sending"
        case = report_commitment(commitment_context, archive, request_index, failure_reason)
    assert case.state == "failed"
    assert meaning in case.reason
    assert len(archive.received_uids) == transfer_count * INSTANCE_COUNT


def test_a_report_about_an_earlier_transfer_is_ignored(harness, commitment_context, archive):
    send_case(commitment_context)
    send_case_after_commitment_timeout(commitment_context)
    report_commitment(commitment_context, archive, 0, NO_SUCH_INSTANCE)
    send_case(commitment_context)
    report_commitment(commitment_context, archive, 1, NO_SUCH_INSTANCE)
    assert harness.list_delivery_states(1) == ["uncommitted"] * INSTANCE_COUNT
    assert report_commitment(commitment_context, archive, 2).state == "done"


@pytest.mark.parametrize(
    ("action_status", "expected_reason"),
    [
        (0x0213, "refused the Storage Commitment request with status 0x0213 (Resource Limitation)"),
        pytest.param(None, "did not respond to the Storage Commitment request", marks=pytest.mark.integration),
    ],
)
def test_a_failed_commitment_request_is_repeated_before_the_timeout(
    commitment_context, archive, action_status, expected_reason
):
    if action_status is None:
        update_section(commitment_context, "node", network_timeout=timedelta(seconds=1.5))
    archive.action_status = action_status
    assert expected_reason in send_case(commitment_context).reason
    archive.action_status = 0
    send_case(commitment_context)
    assert len({request.TransactionUID for request in archive.commitment_requests}) == 2
    assert report_commitment(commitment_context, archive, 1).state == "done"


def test_disabling_commitment_completes_a_case_that_waits_for_a_report(harness, commitment_context):
    assert send_case(commitment_context).state == "sending"
    commitment_context.config = harness.config
    assert send_case(commitment_context).state == "done"


@pytest.mark.integration
def test_storescp_that_cannot_write_is_retried_and_its_status_is_explained(tmp_path, context):
    port = find_free_port()
    output_directory = tmp_path / "received"
    output_directory.mkdir()
    set_destination(context, PeerConfig(ae_title="TPS", host=LOOPBACK_HOST, port=port))
    with start_server([find_program("storescp"), "--output-directory", output_directory, port], port):
        output_directory.rmdir()
        assert "status 0xA700 (Refused: Out of Resources); retrying" in send_case(context).reason
        output_directory.mkdir()
        assert send_case(context).state == "done"
    assert len(list(output_directory.iterdir())) == INSTANCE_COUNT


@pytest.mark.integration
def test_orthanc_commits_after_a_lost_report_and_accepts_the_same_instances_by_stow(tmp_path, harness, context):
    if not DICOMWEB_PLUGIN_PATH.exists():
        skip_if_missing("Orthanc's DICOMweb plugin")
    dicom_port = find_free_port()
    http_port = find_free_port()
    settings = {
        "DicomModalities": {"regfuse": ["REGFUSE", LOOPBACK_HOST, context.config.node.port]},
        "Plugins": [str(DICOMWEB_PLUGIN_PATH)],
    }
    cases = context.database.cases
    set_destination(context, PeerConfig(ae_title="PACS", host=LOOPBACK_HOST, port=dicom_port, commitment=True))
    with start_orthanc(tmp_path / "pacs", dicom_port, http_port, **settings) as orthanc:
        assert "Storage Commitment is outstanding" in send_case(context).reason
        wait_until(lambda: [job["State"] for job in orthanc.get("/jobs?expand").json()] == ["Failure"], 30)
        with run_listener(context):
            send_case_after_commitment_timeout(context)
            wait_until(lambda: cases.get_case(1).state == "done", 30)
        assert harness.list_delivery_states(1) == ["committed"] * INSTANCE_COUNT

        context.database.outbox.requeue_deliveries(cases.get_case(1), include_delivered=True)
        set_destination(context, PeerConfig(dicomweb=f"http://{LOOPBACK_HOST}:{http_port}/dicom-web"))
        send_case(context)
    assert harness.list_delivery_states(1) == ["sent"] * INSTANCE_COUNT
    assert list_details(context) == [""] * INSTANCE_COUNT
