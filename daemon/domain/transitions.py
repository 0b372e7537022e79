"""The state machine of a case: every legal event in every state."""

from collections.abc import Mapping
from enum import StrEnum, auto

from daemon.domain.enums import CaseState


class CaseEvent(StrEnum):
    """What can happen to a case."""

    # Matching:
    WAIT = auto()
    HOLD = auto()  # also after a computation, by the quality gate or for review
    QUEUE = auto()  # also after an interrupted computation
    EXPIRE = auto()
    SUPERSEDE = auto()
    # Computation and delivery:
    START = auto()
    SEND = auto()
    FINISH = auto()
    FAIL = auto()
    # Users:
    PAIR = auto()  # chooses or accepts the input series
    RELEASE = auto()  # accepts a computed result
    RETRY = auto()  # computes the same case again
    RESEND = auto()
    RESTART = auto()  # a new case continues this one
    DISCARD = auto()
    WITHDRAW = auto()
    PURGE = auto()


class IllegalTransitionError(Exception):
    """An event is not legal in the state of its case. This is an internal error."""


_MATCHING_TRANSITIONS = {
    CaseEvent.WAIT: CaseState.WAITING,
    CaseEvent.HOLD: CaseState.HELD,
    CaseEvent.QUEUE: CaseState.QUEUED,
    CaseEvent.EXPIRE: CaseState.EXPIRED,
    CaseEvent.PAIR: CaseState.WAITING,
}
_OPEN_TRANSITIONS = {
    CaseEvent.SUPERSEDE: CaseState.SUPERSEDED,
    CaseEvent.DISCARD: CaseState.DISCARDED,
    CaseEvent.WITHDRAW: CaseState.WITHDRAWN,
    CaseEvent.PURGE: CaseState.WITHDRAWN,
}

TRANSITIONS: Mapping[CaseState, Mapping[CaseEvent, CaseState]] = {
    CaseState.WAITING: {**_MATCHING_TRANSITIONS, **_OPEN_TRANSITIONS, CaseEvent.FAIL: CaseState.FAILED},
    CaseState.QUEUED: {
        **_MATCHING_TRANSITIONS,
        **_OPEN_TRANSITIONS,
        CaseEvent.START: CaseState.RUNNING,
        CaseEvent.FAIL: CaseState.FAILED,
    },
    CaseState.RUNNING: {
        **_OPEN_TRANSITIONS,
        CaseEvent.QUEUE: CaseState.QUEUED,
        CaseEvent.HOLD: CaseState.HELD,
        CaseEvent.SEND: CaseState.SENDING,
        CaseEvent.FAIL: CaseState.FAILED,
    },
    CaseState.HELD: {
        **_MATCHING_TRANSITIONS,
        **_OPEN_TRANSITIONS,
        CaseEvent.RELEASE: CaseState.QUEUED,
        CaseEvent.RETRY: CaseState.QUEUED,
    },
    CaseState.SENDING: {
        **_OPEN_TRANSITIONS,
        CaseEvent.FINISH: CaseState.DONE,
        CaseEvent.FAIL: CaseState.FAILED,
        CaseEvent.RESEND: CaseState.SENDING,
    },
    CaseState.FAILED: {
        **_OPEN_TRANSITIONS,
        CaseEvent.RETRY: CaseState.QUEUED,
        CaseEvent.RESEND: CaseState.SENDING,
        CaseEvent.RESTART: CaseState.SUPERSEDED,
    },
    CaseState.DONE: {
        CaseEvent.RESEND: CaseState.SENDING,
        CaseEvent.RESTART: CaseState.SUPERSEDED,
        CaseEvent.SUPERSEDE: CaseState.SUPERSEDED,
        CaseEvent.WITHDRAW: CaseState.WITHDRAWN,
        CaseEvent.PURGE: CaseState.WITHDRAWN,
    },
    CaseState.SUPERSEDED: {
        CaseEvent.RESTART: CaseState.SUPERSEDED,
        CaseEvent.WITHDRAW: CaseState.WITHDRAWN,
        CaseEvent.PURGE: CaseState.WITHDRAWN,
    },
    CaseState.DISCARDED: {
        CaseEvent.RESTART: CaseState.DISCARDED,
        CaseEvent.WITHDRAW: CaseState.WITHDRAWN,
        CaseEvent.PURGE: CaseState.WITHDRAWN,
    },
    CaseState.EXPIRED: {CaseEvent.RESTART: CaseState.EXPIRED, CaseEvent.PURGE: CaseState.WITHDRAWN},
    CaseState.WITHDRAWN: {CaseEvent.RESTART: CaseState.WITHDRAWN, CaseEvent.PURGE: CaseState.WITHDRAWN},
}


def is_legal_event(state: CaseState, event: CaseEvent) -> bool:
    """Return whether `event` may happen to a case in `state`."""
    return event in TRANSITIONS[state]


def get_next_state(state: CaseState, event: CaseEvent) -> CaseState:
    """Return the state after `event`, or raise `IllegalTransitionError`."""
    if not is_legal_event(state, event):
        raise IllegalTransitionError(f"the event {event} is not legal in the state {state}")
    return TRANSITIONS[state][event]
