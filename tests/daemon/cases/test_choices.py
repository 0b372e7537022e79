"""A user's decision covers what they saw, and every case can be restarted."""

import json
import time

import pytest

from daemon.cases.queries import get_case_details
from daemon.domain.errors import InvalidActionError
from daemon.domain.job import ReleaseScope
from daemon.services.retention import apply_retention_policy
from dicom_io.readers.files import read_header
from dicom_io.writers.phantom import create_study
from pipeline.core.stage import Stage
from pipeline.quality.metrics import SummaryStatistics
from tests.support.dicom_files import list_dicom_files, modify_files
from tests.support.scheduler_harness import SECONDS_PER_DAY


def get_series_uid(directory):
    return read_header(list_dicom_files(directory)[0]).series_instance_uid


def list_job_labels(harness):
    return [(job.inputs["fixed"].label, job.inputs["moving"].label) for job in harness.jobs]


def test_a_manual_pairing_does_not_cover_a_newer_mr(harness, series_factory, series_pair):
    harness.store_files(*series_pair, series_factory.write_series("T2"))
    assert harness.run_until_idle() == [("held", 1)]
    harness.actions.pair_series(*map(get_series_uid, series_pair), None)
    assert harness.run_until_idle() == [("sending", 1)]
    harness.store_files(series_factory.write_series("T2", create_study("P1", days_ago=1)))
    assert harness.run_until_idle() == [("sending", 1), ("sending", 2)]
    assert list_job_labels(harness) == [("CT series 1", "T2 series 2"), ("CT series 1", "T2 series 4")]


def test_a_new_mr_after_a_released_replan_is_held_for_both_cts(delivered_harness, series_factory):
    harness = delivered_harness
    harness.store_files(series_factory.write_series("CT", create_study("P1")))
    assert harness.run_until_idle() == [("done", 1), ("held", 1)]
    harness.actions.release_case(2)
    harness.run_until_idle()
    harness.store_files(series_factory.write_series("T2", create_study("P1", days_ago=1)))
    assert [state for state, _ in harness.run_until_idle()] == ["done", "sending", "held", "held"]


@pytest.mark.parametrize("is_retried", [False, True])
def test_a_confirmation_of_identity_ends_with_its_case(harness, series_factory, is_retried):
    mr_directory = series_factory.write_series("T2", PatientName="Other^Name")
    harness.store_files(series_factory.write_series("CT"), mr_directory)
    harness.run_until_idle()
    harness.actions.release_case(1, confirm_identity=True)
    assert harness.run_until_idle() == [("sending", 1)]
    harness.actions.discard_case(1)
    if is_retried:
        harness.actions.retry_case(1)
    else:
        harness.store_files(mr_directory)
    assert harness.run_until_idle() == [("discarded", 1), ("held", 1)]


def test_a_confirmation_does_not_cover_contours_with_a_third_identity(harness, series_factory):
    ct_directory = series_factory.write_series("CT")
    structure_set_path = series_factory.write_structure_set(ct_directory)
    modify_files([structure_set_path], lambda dataset: setattr(dataset, "PatientName", "Third^Name"))
    harness.store_files(ct_directory, structure_set_path, series_factory.write_series("T2", PatientName="Other^Name"))
    harness.run_until_idle()
    harness.actions.release_case(1, confirm_identity=True)
    harness.run_until_idle()
    assert harness.jobs[0].attachment_paths["fixed"] == ()


def test_a_wrong_choice_can_be_corrected_and_made_again(harness, series_factory, series_pair):
    ct_uid, first_mr_uid = map(get_series_uid, series_pair)
    second_mr_directory = series_factory.write_series("T2")
    harness.store_files(*series_pair, second_mr_directory)
    for mr_uid in (first_mr_uid, get_series_uid(second_mr_directory), first_mr_uid):
        harness.actions.pair_series(ct_uid, mr_uid, None)
        harness.run_until_idle()
        harness.deliver_next_job()
    assert harness.run_until_idle() == [("superseded", 1), ("done", 2), ("done", 3)]
    assert list_job_labels(harness)[-1] == ("CT series 1", "T2 series 2")
    harness.actions.withdraw_case(3)
    assert harness.run_until_idle()[-1] == ("held", 1)
    assert get_case_details(harness.database, 4)["actions"] == ["pair", "discard"]


def test_series_that_are_sent_again_after_a_discard_while_sending_get_a_new_case(harness, series_pair):
    harness.store_files(*series_pair)
    harness.run_until_idle()
    harness.actions.discard_case(1)
    assert harness.run_until_idle() == [("discarded", 1)]
    harness.store_files(*series_pair)
    assert harness.run_until_idle() == [("discarded", 1), ("sending", 2)]


def test_series_that_are_sent_again_after_retention_get_a_new_case(delivered_harness, series_pair):
    harness = delivered_harness
    apply_retention_policy(harness.database, harness.config, time.time() + 40 * SECONDS_PER_DAY)
    with pytest.raises(InvalidActionError, match="its series have been deleted; send them again"):
        harness.actions.retry_case(1)
    harness.store_files(*series_pair)
    assert harness.run_until_idle() == [("done", 1), ("sending", 2)]


def test_an_expired_case_can_wait_again(harness, series_pair, monkeypatch):
    harness.store_files(series_pair[0])
    harness.run_until_idle()
    future_time = time.time() + 31 * SECONDS_PER_DAY
    monkeypatch.setattr(time, "time", lambda: future_time)
    harness.run_until_idle()
    harness.actions.retry_case(1)
    assert harness.run_until_idle() == [("expired", 1), ("waiting", 1)]


def test_a_corrected_patient_id_raises_one_alert_and_holds_the_series(delivered_harness, series_pair):
    harness = delivered_harness
    modify_files(list_dicom_files(*series_pair), lambda dataset: setattr(dataset, "PatientID", "CORRECT-ID"))
    harness.close_association(harness.receive_files(*series_pair))
    assert harness.run_until_idle() == [("superseded", 1), ("held", 1)]
    (alert,) = harness.list_alerts()
    assert "with another PatientID" in alert
    assert "case 1 (done)" in alert
    assert "CORRECT-ID" not in alert
    harness.purge_patient("p1")
    harness.close_association(harness.receive_files(*series_pair))
    assert harness.run_until_idle()[-1] == ("sending", 2)
    assert harness.database.cases.get_case(3).patient_key == "correct-id"


def test_half_a_series_under_another_patient_id_raises_an_alert_before_it_has_a_case(harness, series_pair):
    ct_directory, mr_directory = series_pair
    modify_files(list_dicom_files(mr_directory)[4:], lambda dataset: setattr(dataset, "PatientID", "P2"))
    harness.store_files(mr_directory)
    (alert,) = harness.list_alerts()
    assert "with another PatientID" in alert
    harness.store_files(ct_directory)
    assert harness.run_until_idle() == [("held", 1)]
    assert harness.database.cases.get_case(1).reason == "identity conflict: the instances differ in PatientID"


def store_failed_checks(harness, gate_verdict, stages, **fields):
    checks = [
        {"limit_name": "limit", "value": 2, "limit": 1, "step": stage, "complaint": "", "passed": False}
        for stage in stages
    ]
    statistics = dict.fromkeys(SummaryStatistics.model_fields, 0)
    deformation = dict.fromkeys(["displacement_mm", "jacobian", "inverse_consistency_mm"], statistics)
    deformation |= {"information_gain": 0, "targets": {}}
    record = {"method": "iterative", "gate": gate_verdict, "figures": {"deformation": deformation}, "checks": checks}
    harness.database.cases.update_case(harness.database.cases.get_case(1), quality_json=json.dumps(record), **fields)


def test_the_user_chooses_the_stage_if_checks_of_both_failed(harness, series_pair):
    harness.worker_outcome = "held"
    harness.store_files(*series_pair)
    harness.run_until_idle()
    store_failed_checks(harness, "held", ["rigid", "deformable"])
    assert get_case_details(harness.database, 1)["actions"][:2] == ["release-rigid", "release-deformable"]
    with pytest.raises(InvalidActionError, match="choose the stage"):
        harness.actions.release_case(1)
    assert harness.run_command("release", 1, "--deformable").returncode == 0
    assert harness.run_until_idle() == [("sending", 1)]
    assert harness.jobs[-1].release.scope == "deformable"


def test_the_field_of_a_delivered_rigid_result_can_be_released(delivered_harness):
    harness = delivered_harness
    store_failed_checks(harness, "rigid only", ["deformable"], outcome=Stage.RIGID)
    assert harness.actions.release_case(1, ReleaseScope.DEFORMABLE) == 2
    apply_retention_policy(harness.database, harness.config, time.time() + 40 * SECONDS_PER_DAY)
    assert harness.jobs[0].output_directory.exists()
    assert harness.run_until_idle() == [("superseded", 1), ("sending", 2)]
    assert harness.jobs[-1].release.reviewed_directory == harness.jobs[0].output_directory
