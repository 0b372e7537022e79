"""How cases change as instances arrive."""

import cProfile
import pstats
import time
from io import BytesIO

import pytest
from pydicom import dcmread

from daemon.cases.reconciliation import match_patient
from daemon.domain.job import FollowUpJob
from dicom_io.writers.datasets import generate_uid
from tests.support.dicom_files import list_dicom_files, modify_files
from tests.support.scheduler_harness import SECONDS_PER_DAY, SchedulerHarness
from tests.support.series_factory import write_dose


def test_a_ct_waits_and_its_case_continues_when_the_mr_arrives(harness, series_pair):
    ct_directory, mr_directory = series_pair
    harness.store_files(ct_directory)
    assert harness.run_until_idle() == [("waiting", 1)]
    harness.store_files(mr_directory)
    assert harness.run_until_idle() == [("sending", 1)]


def test_an_mr_gives_no_case_until_the_ct_arrives(harness, series_pair):
    ct_directory, mr_directory = series_pair
    harness.store_files(mr_directory)
    assert harness.run_until_idle() == []
    harness.store_files(ct_directory)
    assert harness.run_until_idle() == [("sending", 1)]


def test_identical_series_that_are_sent_again_are_not_computed_again(delivered_harness, series_pair):
    assert set(delivered_harness.store_files(*series_pair)) == {"duplicate"}
    assert delivered_harness.run_until_idle() == [("done", 1)]
    assert len(delivered_harness.jobs) == 1


def test_a_late_slice_supersedes_the_case_and_cancels_its_unsent_instances(harness, series_pair):
    ct_directory, mr_directory = series_pair
    *early_paths, late_path = list_dicom_files(ct_directory)
    harness.store_files(*early_paths, mr_directory)
    harness.run_until_idle()
    harness.deliver_next_job(count=1)
    harness.store_files(late_path)
    assert harness.run_until_idle() == [("superseded", 1), ("sending", 2)]
    assert harness.list_delivery_states(1) == ["sent", "cancelled", "cancelled"]
    (alert,) = harness.database.audit.list_pending_alerts()
    assert "1 instance of version 1 had already been delivered" in alert.detail


def test_a_slice_that_arrives_during_the_computation_keeps_its_result_from_being_sent(harness, series_pair):
    ct_directory, mr_directory = series_pair
    *early_paths, late_path = list_dicom_files(ct_directory)
    harness.on_process = lambda: harness.store_files(late_path)
    harness.store_files(*early_paths, mr_directory)
    assert harness.run_until_idle() == [("superseded", 1), ("sending", 1)]
    assert harness.database.outbox.list_deliveries(1) == []


def test_each_late_or_edited_structure_set_gives_a_follow_up_job(delivered_harness, series_factory, series_pair):
    harness = delivered_harness
    for role, directory in zip(("fixed", "moving"), series_pair):
        structure_set_path = series_factory.write_structure_set(directory)
        harness.store_files(structure_set_path)
        harness.run_until_idle()
        harness.deliver_next_job()
        assert harness.jobs[-1].parent.directory == harness.jobs[0].output_directory
        assert harness.jobs[-1].parent.changed_roles == {role}
    modify_files([structure_set_path], lambda dataset: setattr(dataset.StructureSetROISequence[0], "ROIName", "edited"))
    assert harness.store_files(structure_set_path) == ["replaced"]
    assert [state for state, _ in harness.run_until_idle()] == ["done", "done", "done", "sending"]


def test_a_late_dose_gives_a_follow_up_job_with_the_dose_attached(delivered_harness, series_pair, tmp_path):
    ct_image = dcmread(list_dicom_files(series_pair[0])[0])
    dose_path = write_dose(ct_image, (0, 0, 0), tmp_path / "dose.dcm")
    delivered_harness.store_files(dose_path)
    assert delivered_harness.run_until_idle() == [("done", 1), ("sending", 2)]
    first_job, follow_up_job = delivered_harness.jobs
    assert isinstance(follow_up_job, FollowUpJob)
    assert follow_up_job.parent.directory == first_job.output_directory
    assert follow_up_job.parent.changed_roles == {"dose"}
    assert [path.read_bytes() for path in follow_up_job.attachment_paths["dose"]] == [dose_path.read_bytes()]


def test_a_waiting_case_expires_and_keeps_its_reason(harness, series_pair, monkeypatch):
    harness.store_files(series_pair[0])
    harness.run_until_idle()
    future_time = time.time() + 31 * SECONDS_PER_DAY
    monkeypatch.setattr(time, "time", lambda: future_time)
    assert harness.run_until_idle() == [("expired", 1)]
    assert harness.database.cases.get_case(1).reason.startswith("the time limit has passed: waiting for an MR")


@pytest.mark.parametrize("state", ["waiting", "held"])
def test_a_stored_reason_in_other_wording_is_updated_without_an_audit_entry(harness, series_factory, state):
    harness.store_files(series_factory.write_series("CT"))
    if state == "held":
        harness.store_files(series_factory.write_series("T2", PatientName="Other^Name"))
    harness.run_until_idle()
    cases = harness.database.cases
    original_case = cases.get_case(1)
    original_entries = harness.database.audit.list_entries()
    cases.set_reason(1, "the wording of an earlier release")
    cases.update_case(original_case, inputs=original_case.inputs.model_copy(update={"notes": ("an earlier note",)}))
    harness.restart_scheduler()
    assert harness.run_until_idle() == [(state, 1)]
    assert cases.get_case(1).reason == original_case.reason
    assert cases.get_case(1).revision == original_case.revision
    assert harness.database.audit.list_entries() == original_entries


@pytest.mark.parametrize("is_restarted", [False, True])
def test_a_waiting_case_starts_although_the_clock_steps_back_an_hour(tmp_path, series_pair, monkeypatch, is_restarted):
    harness = SchedulerHarness(tmp_path, quiet_time="1s")
    harness.store_files(*series_pair)
    assert harness.run_until_idle() == [("waiting", 1)]
    get_system_time = time.time
    monkeypatch.setattr(time, "time", lambda: get_system_time() - 3600)
    if is_restarted:
        harness = SchedulerHarness(tmp_path, quiet_time="1s")
    time.sleep(1.3)
    assert harness.run_until_idle() == [("sending", 1)]


@pytest.mark.integration
@pytest.mark.parametrize("has_distinct_frames_of_reference", [False, True])
def test_matching_work_grows_linearly_with_the_series_count(harness, series_factory, has_distinct_frames_of_reference):
    ct_directory = series_factory.write_series("CT")
    paths = (ct_directory, series_factory.write_series("T2"), series_factory.write_structure_set(ct_directory))
    templates = [dcmread(list_dicom_files(path)[0]) for path in paths]

    def count_function_calls(series_count):
        patient_id = str(series_count)
        for index in range(series_count):
            dataset = templates[index % len(templates)]
            dataset.PatientID = patient_id
            dataset.SeriesInstanceUID = generate_uid()
            dataset.SOPInstanceUID = generate_uid()
            if has_distinct_frames_of_reference:
                dataset.FrameOfReferenceUID = generate_uid()
            buffer = BytesIO()
            dataset.save_as(buffer)
            harness.database.spool.store_instance(buffer.getvalue(), "ct-sim")
        with cProfile.Profile() as profile:
            for _ in range(2):  # the first match creates the cases, and the second compares them
                assert match_patient(harness.database, harness.config.routes, patient_id).candidates
        return pstats.Stats(profile).total_calls

    assert count_function_calls(480) < 1.3 * 4 * count_function_calls(120)
