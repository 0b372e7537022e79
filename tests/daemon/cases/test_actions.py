"""The actions that a user can take on a case."""

import json
import time

import pytest

from daemon.cases.action_rules import get_available_actions
from daemon.cases.actions import CaseActions
from daemon.cases.queries import get_case_details
from daemon.domain.enums import DeliveryState
from daemon.domain.errors import CaseNotFoundError, InvalidActionError
from daemon.domain.job import ReleaseScope
from daemon.services.retention import apply_retention_policy
from tests.support.scheduler_harness import SECONDS_PER_DAY, USER


def list_button_labels(harness, case_id):
    return list(get_available_actions(harness.database, harness.database.cases.get_case(case_id)).values())


def test_refused_instances_fail_the_case_and_a_retry_sends_the_same_instances(harness, series_pair):
    harness.store_files(*series_pair)
    harness.run_until_idle()
    harness.deliver_next_job(DeliveryState.REFUSED)
    original_uids = harness.list_delivery_uids(1)
    assert harness.run_until_idle() == [("failed", 1)]
    assert list_button_labels(harness, 1) == ["Retry now", "Discard", "Withdraw"]
    harness.actions.retry_case(1)
    harness.deliver_next_job()
    assert harness.run_until_idle() == [("done", 1)]
    assert harness.list_delivery_uids(1) == original_uids
    assert list_button_labels(harness, 1) == ["Compute again", "Send again", "Withdraw"]


def test_a_held_case_sends_nothing_until_it_is_released(harness, series_pair):
    harness.worker_outcome = "held"
    harness.store_files(*series_pair)
    assert harness.run_until_idle() == [("held", 1)]
    assert harness.database.outbox.list_deliveries(1) == []
    assert list_button_labels(harness, 1) == ["Release", "Compute again", "Discard"]
    harness.actions.release_case(1, ReleaseScope.RIGID)
    assert harness.run_until_idle() == [("sending", 1)]
    assert harness.jobs[-1].release.scope == "rigid"
    assert USER in [entry.actor for entry in harness.database.audit.list_entries(1)]


def test_a_case_without_a_registration_cannot_be_released(harness, series_pair):
    harness.worker_outcome = "held"
    harness.store_files(*series_pair)
    harness.run_until_idle()
    case = harness.database.cases.get_case(1)
    harness.database.cases.update_case(case, quality_json=json.dumps({"reason": "the images do not overlap"}))
    assert list_button_labels(harness, 1) == ["Compute again", "Discard"]
    with pytest.raises(InvalidActionError, match="has no registration"):
        harness.actions.release_case(1)


def test_a_release_uses_the_reviewed_result_and_later_contours_get_a_follow_up(harness, series_factory, series_pair):
    harness.worker_outcome = "held"
    harness.store_files(*series_pair)
    harness.run_until_idle()
    harness.store_files(series_factory.write_structure_set(series_pair[1]))
    harness.actions.release_case(1)
    apply_retention_policy(harness.database, harness.config, time.time() + SECONDS_PER_DAY)
    reviewed_directory = harness.jobs[0].output_directory
    assert reviewed_directory.exists()
    harness.run_until_idle()
    _, release_job, follow_up_job = harness.jobs
    assert release_job.release.reviewed_directory == reviewed_directory
    assert release_job.release.note == "released by physicist"
    assert release_job.attachment_paths["moving"] == ()
    assert len(follow_up_job.attachment_paths["moving"]) == 1
    assert follow_up_job.release is None


def test_a_release_is_forgotten_if_the_images_change_before_it_is_computed(harness, series_pair):
    ct_directory, mr_directory = series_pair
    *early_paths, late_path = sorted(ct_directory.iterdir())
    harness.worker_outcome = "held"
    harness.store_files(*early_paths, mr_directory)
    harness.run_until_idle()
    harness.actions.release_case(1)
    harness.store_files(late_path)
    assert harness.run_until_idle() == [("held", 1)]
    case = harness.database.cases.get_case(1)
    assert case.release_scope is None
    assert case.release_note == ""


def test_a_resend_keeps_the_uids_and_its_comment_is_audited_but_not_logged(delivered_harness, caplog):
    database = delivered_harness.database
    original_uids = delivered_harness.list_delivery_uids(1)
    with caplog.at_level("INFO"):
        CaseActions(database, delivered_harness.config, USER, "for Ms » Example").resend_case(1)
    send_job = database.outbox.get_next_send_job("tps")
    assert [delivery.sop_instance_uid for delivery in send_job.deliveries] == original_uids
    assert USER in caplog.text
    assert "Example" not in caplog.text
    assert "Example" in database.audit.list_entries(1)[-1].detail


def test_an_identity_conflict_needs_a_confirmation(harness, series_factory):
    harness.store_files(series_factory.write_series("CT"), series_factory.write_series("T2", PatientName="Other^Name"))
    harness.run_until_idle()
    assert get_case_details(harness.database, 1)["has_identity_conflict"] is True
    with pytest.raises(InvalidActionError, match="--confirm-identity"):
        harness.actions.release_case(1)
    harness.actions.release_case(1, confirm_identity=True)
    assert harness.run_until_idle() == [("sending", 1)]
    assert get_case_details(harness.database, 1)["has_identity_conflict"] is False


def test_a_discarded_case_stays_discarded_and_a_retry_recomputes_the_delivered_one(delivered_harness, series_factory):
    harness = delivered_harness
    harness.store_files(series_factory.write_series("T2"))
    assert harness.run_until_idle() == [("done", 1), ("held", 1)]
    assert list_button_labels(harness, 2) == ["Register the chosen series", "Discard"]
    assert get_case_details(harness.database, 2)["has_identity_conflict"] is False
    harness.actions.discard_case(2)
    harness.database.match_queue.schedule_matching("p1")
    assert harness.run_until_idle() == [("done", 1), ("discarded", 1)]
    harness.actions.retry_case(1)
    assert harness.run_until_idle() == [("superseded", 1), ("discarded", 1), ("sending", 2)]


def test_a_withdrawal_lists_the_delivered_instances_and_survives_a_resend(delivered_harness, series_pair):
    groups = delivered_harness.actions.withdraw_case(1)
    assert [(group["destination"], group["objects"]) for group in groups] == [("tps", 2), ("tps", 1)]
    delivered_harness.store_files(*series_pair)
    assert delivered_harness.run_until_idle() == [("withdrawn", 1)]


def test_an_unknown_case_and_an_inapplicable_action_raise_different_errors(delivered_harness):
    with pytest.raises(CaseNotFoundError, match="there is no case 2"):
        delivered_harness.actions.discard_case(2)
    with pytest.raises(InvalidActionError, match="case 1 is done"):
        delivered_harness.actions.discard_case(1)
