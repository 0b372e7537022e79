"""The order of deliveries, and the report, which is written after the other results."""

from daemon.domain.job import JobResult
from daemon.workers.errors import CaseFailedError
from dicom_io.writers.files import InstanceFile
from pipeline.quality.checks import Verdict


def test_outputs_are_queued_in_the_order_of_the_result_and_a_substitute_once_under_its_own_name(harness, series_pair):
    harness.store_files(series_pair[0])
    harness.run_until_idle()

    def create_files(sop_instance_uid):
        return [InstanceFile(harness.database.results_directory / "file.dcm", "1.2", sop_instance_uid, "1.3")]

    files = {
        "images": create_files("1.1"),
        "same_images": create_files("1.1"),
        "not_sent": create_files("2.2"),
        "contours": create_files("3.3"),
    }
    case = harness.database.cases.get_case(1)
    result = JobResult(Verdict.RIGID_ONLY, "", files=files, substitutes={"same_images": "images"})
    harness.database.outbox.enqueue_outputs(case, result, {"tps": ["contours", "same_images", "images"]}, checksums={})
    assert harness.list_delivery_uids(1) == ["1.1", "3.3"]
    assert [delivery.output for delivery in harness.database.outbox.list_deliveries(1)] == ["images", "contours"]


def test_the_other_results_are_sent_before_the_report_is_written(harness, series_pair):
    observations = []

    def deliver_and_observe():
        harness.deliver_next_job()
        observations.append((harness.database.cases.get_case(1).state, harness.list_delivery_states(1)))

    harness.on_report = deliver_and_observe
    harness.store_files(*series_pair)
    harness.run_until_idle()
    harness.deliver_next_job()
    assert observations == [("sending", ["sent", "sent", "unwritten"])]
    assert harness.run_until_idle() == [("done", 1)]


def test_a_retry_writes_a_failed_report_again_under_its_uid(harness, series_pair):
    def crash_worker():
        raise CaseFailedError("the worker died", is_retryable=True)

    harness.on_report = crash_worker
    harness.store_files(*series_pair)
    harness.run_until_idle()
    harness.deliver_next_job()
    report_uid = harness.list_delivery_uids(1)[-1]
    assert harness.run_until_idle() == [("failed", 1)]
    assert "report could not be written" in harness.database.cases.get_case(1).reason
    harness.on_report = lambda: None
    harness.actions.retry_case(1)
    harness.restart_scheduler()
    harness.run_until_idle()
    send_job = harness.database.outbox.get_next_send_job("tps")
    assert [delivery.sop_instance_uid for delivery in send_job.deliveries] == [report_uid]
