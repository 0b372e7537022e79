"""The transition table."""

import pytest

from daemon.domain.enums import TERMINAL_STATES, CaseState
from daemon.domain.transitions import TRANSITIONS, CaseEvent, IllegalTransitionError


def find_reachable_states(start_state):
    states = {start_state}
    while new_states := {target for state in states for target in TRANSITIONS[state].values()} - states:
        states |= new_states
    return states


@pytest.mark.parametrize("state", CaseState)
def test_an_open_state_leads_to_done_and_a_final_state_can_be_restarted(state):
    if state in TERMINAL_STATES:
        assert CaseEvent.RESTART in TRANSITIONS[state]
    else:
        assert CaseState.DONE in find_reachable_states(state)


def test_an_illegal_event_raises_and_changes_nothing_even_with_a_stale_snapshot(harness, series_pair):
    harness.store_files(series_pair[0])
    harness.run_until_idle()
    cases = harness.database.cases
    waiting_case = cases.get_case(1)
    harness.actions.discard_case(1)
    discarded_case = cases.get_case(1)
    with pytest.raises(IllegalTransitionError, match="queue is not legal in the state discarded"):
        cases.apply_event(waiting_case, CaseEvent.QUEUE, "all inputs are complete")
    assert cases.get_case(1) == discarded_case
