"""Routes and peers keep their cases across a rename, and stranded cases can be redirected."""

import time

import pytest

from daemon.cases.renames import redirect_cases
from daemon.database.config_names import NameKind
from daemon.domain.errors import InvalidActionError
from daemon.services.retention import apply_retention_policy
from tests.support.scheduler_harness import SECONDS_PER_DAY, USER


def get_route_values(harness):
    return harness.config_values["routes"][0]


def rename_destination(harness, new_name, **peer_values):
    peers = harness.config_values["peers"]
    peers[new_name] = peers.pop("tps") | peer_values
    send = get_route_values(harness)["send"]
    send[new_name] = send.pop("tps")
    harness.reload_config()


@pytest.mark.parametrize("changed_values", [{}, {"expire": "20d"}])
@pytest.mark.parametrize("expected_state", ["done", "withdrawn"])
def test_a_renamed_route_sends_nothing_again(delivered_harness, series_pair, changed_values, expected_state):
    harness = delivered_harness
    if expected_state == "withdrawn":
        harness.actions.withdraw_case(1)
    get_route_values(harness).update(name="brain", **changed_values)
    harness.reload_config()
    harness.store_files(*series_pair)
    assert harness.run_until_idle() == [(expected_state, 1)]
    assert harness.database.cases.get_case(1).route_name == "brain"


def test_a_second_route_holds_series_whose_case_was_withdrawn(delivered_harness, series_pair):
    harness = delivered_harness
    harness.actions.withdraw_case(1)
    harness.config_values["routes"].append(get_route_values(harness) | {"name": "second"})
    harness.reload_config()
    harness.store_files(*series_pair)
    assert harness.run_until_idle() == [("withdrawn", 1), ("held", 1)]


def test_a_renamed_sender_keeps_its_series_in_their_waiting_case(harness, series_pair):
    fixed_values = get_route_values(harness)["inputs"]["fixed"]
    fixed_values["from"] = "ct-sim"
    harness.reload_config()
    harness.store_files(series_pair[0])
    harness.run_until_idle()
    peers = harness.config_values["peers"]
    peers["scanner"] = peers.pop("ct-sim")
    fixed_values["from"] = "scanner"
    harness.reload_config()
    assert harness.run_until_idle() == [("waiting", 1)]
    harness.store_files(series_pair[1])
    assert harness.run_until_idle() == [("sending", 1)]


def test_a_renamed_destination_keeps_its_queue(harness, series_pair):
    harness.store_files(*series_pair)
    harness.run_until_idle()
    rename_destination(harness, "planning")
    harness.deliver_next_job(destination="planning")
    assert harness.run_until_idle() == [("done", 1)]
    assert harness.list_alerts() == []


def test_a_replaced_destination_raises_an_alert_and_gets_the_whole_case_after_a_redirect(harness, series_pair):
    harness.store_files(*series_pair)
    harness.run_until_idle()
    original_uids = harness.list_delivery_uids(1)
    harness.deliver_next_job(count=1)
    rename_destination(harness, "planning", port=2)
    (alert,) = harness.list_alerts()
    assert "regfuse redirect peer tps" in alert
    assert harness.database.outbox.get_next_send_job("planning") is None
    with pytest.raises(InvalidActionError, match="choose from: planning"):
        redirect_cases(harness.database, harness.config, NameKind.PEER, ("tps", "ct-sim"), USER)
    assert redirect_cases(harness.database, harness.config, NameKind.PEER, ("tps", "planning"), USER) == 1
    send_job = harness.database.outbox.get_next_send_job("planning")
    assert [delivery.sop_instance_uid for delivery in send_job.deliveries] == original_uids
    harness.deliver_next_job(destination="planning")
    assert harness.run_until_idle() == [("done", 1)]


def test_a_resend_to_a_removed_destination_raises_an_alert(delivered_harness):
    rename_destination(delivered_harness, "planning", port=2)
    assert delivered_harness.list_alerts() == []
    delivered_harness.actions.resend_case(1)
    (alert,) = delivered_harness.list_alerts()
    assert "regfuse redirect peer tps" in alert


def test_the_case_of_a_removed_route_keeps_its_series_until_it_is_redirected(harness, series_pair):
    routes = harness.config_values["routes"]
    other_inputs = {"fixed": {"modality": "MR", "weighting": "T1"}, "moving": {"modality": "MR"}}
    routes.append(routes[0] | {"name": "other", "inputs": other_inputs})
    routes[0]["name"] = "old"
    harness.reload_config()
    harness.store_files(series_pair[0])
    harness.run_until_idle()
    del routes[0]
    harness.reload_config()
    assert harness.run_until_idle() == [("waiting", 1)]
    (alert,) = harness.list_alerts()
    assert "regfuse redirect route old" in alert
    apply_retention_policy(harness.database, harness.config, time.time() + 2 * SECONDS_PER_DAY)
    with pytest.raises(InvalidActionError, match="fixed series of case 1 is not MR"):
        redirect_cases(harness.database, harness.config, NameKind.ROUTE, ("old", "other"), USER)
    assert harness.run_command("redirect", "route", "old", "head").stdout.strip() == '1 cases moved to "head"'
    routes[0] = routes[0] | {"name": "head", "inputs": {"fixed": {"modality": "CT"}, "moving": {"modality": "MR"}}}
    harness.reload_config()
    harness.store_files(series_pair[1])
    assert harness.run_until_idle() == [("sending", 1)]
