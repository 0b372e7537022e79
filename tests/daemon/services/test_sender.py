"""Delivery of result files that are damaged or unreadable, and to a peer whose settings change."""

import errno
from contextlib import closing
from pathlib import Path

import pytest
from pydicom import dcmread

from daemon.services.context import NodeContext
from daemon.services.sender import DestinationSender
from daemon.tools.mock_peers import MockTps
from tests.support.dicom_files import list_dicom_files
from tests.support.scheduler_harness import SchedulerHarness
from tests.support.series_factory import SeriesFactory

PATIENT_IDS = ("P1", "P2")


@pytest.fixture
def tps(tmp_path):
    with MockTps(tmp_path / "tps") as tps:
        yield tps


@pytest.fixture
def harness(tmp_path, tps):
    """Return a harness with two cases of three instances each that are ready to be sent."""
    with closing(SchedulerHarness(tmp_path, tps_port=tps.port)) as harness:
        for patient_id in PATIENT_IDS:
            factory = SeriesFactory(tmp_path / patient_id, patient_id)
            harness.store_files(factory.write_series("CT"), factory.write_series("T2"))
        assert harness.run_until_idle() == [("sending", 1), ("sending", 1)]
        yield harness


def send_due_cases(harness):
    """Attempt to send each case once, and return the states of all cases."""
    sender = DestinationSender(NodeContext(harness.config, harness.database), "tps")
    harness.database.outbox.reset_retry_times()
    for _ in PATIENT_IDS:
        sender.poll_once()
    return [state for state, _ in harness.run_until_idle()]


@pytest.mark.parametrize(
    ("last_two_bytes", "has_checksum"),
    [(b"", True), (b"!!", True), (b"", False)],
    ids=["truncated", "modified", "truncated without checksum"],
)
def test_a_damaged_result_is_not_sent_fails_only_its_case_and_is_computed_again(
    harness, tps, last_two_bytes, has_checksum
):
    path = list_dicom_files(harness.jobs[0].output_directory)[1]
    sop_instance_uid = dcmread(path).SOPInstanceUID
    path.write_bytes(path.read_bytes()[:-2] + last_two_bytes)
    if not has_checksum:  # as queued before database format 3
        harness.database.connection.execute("UPDATE deliveries SET checksum = NULL")
    assert send_due_cases(harness) == ["failed", "done"]
    assert "the result file is damaged" in harness.database.cases.get_case(1).reason
    assert len(tps.received_paths) == 5
    assert sop_instance_uid not in [dcmread(received_path).SOPInstanceUID for received_path in tps.received_paths]
    harness.actions.retry_case(1)
    harness.run_until_idle()
    assert send_due_cases(harness) == ["superseded", "done", "done"]


@pytest.mark.parametrize(("failure_count", "expected_state"), [(2, "sending"), (3, "failed")])
def test_an_unreadable_result_blocks_no_other_case_and_is_sent_once_readable(
    harness, tps, monkeypatch, failure_count, expected_state
):
    unreadable_path = list_dicom_files(harness.jobs[0].output_directory)[0]
    read_bytes = Path.read_bytes

    def read_bytes_or_fail(path):
        if path == unreadable_path:
            raise OSError(errno.EIO, "Input/output error")
        return read_bytes(path)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_bytes", read_bytes_or_fail)
        states_by_attempt = [send_due_cases(harness) for _ in range(failure_count)]
    assert states_by_attempt[0] == ["sending", "done"]
    assert states_by_attempt[-1] == [expected_state, "done"]
    assert "cannot be read: Input/output error" in harness.database.cases.get_case(1).reason
    if expected_state == "failed":
        assert harness.actions.retry_case(1) == 1
    assert send_due_cases(harness) == ["done", "done"]
    assert len(tps.received_paths) == 6


def test_an_unencrypted_association_ends_when_a_reload_requires_tls(harness, tps, monkeypatch):
    context = NodeContext(harness.config, harness.database)
    set_delivery_state = harness.database.outbox.set_delivery_state

    def set_state_and_reload(*arguments):
        set_delivery_state(*arguments)
        peers = {"tps": harness.config.peers["tps"].model_copy(update={"tls": True})}
        context.config = harness.config.model_copy(update={"peers": peers})

    monkeypatch.setattr(harness.database.outbox, "set_delivery_state", set_state_and_reload)
    sender = DestinationSender(context, "tps")
    for _ in PATIENT_IDS:
        sender.poll_once()
    assert len(tps.received_paths) == 1
