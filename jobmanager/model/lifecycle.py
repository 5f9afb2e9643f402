"""The table of the allowed changes of a job's state, which `reports.apply` follows."""

import enum

from adapters.base import Phase
from gram.states import State

INITIAL = State.UNSUBMITTED


class Event(enum.StrEnum):
    BEGUN = "begun"
    QUEUED = "queued"
    STARTED = "started"
    SUSPENDED = "suspended"
    RESUMED = "resumed"
    REQUEUED = "requeued"
    RESTARTED = "restarted"
    EXITED = "exited"
    DELIVERED = "delivered"
    FAILED = "failed"
    RETRIED = "retried"


TRANSITIONS = {
    (State.UNSUBMITTED, Event.BEGUN): State.STAGE_IN,
    (State.UNSUBMITTED, Event.FAILED): State.FAILED,
    (State.STAGE_IN, Event.QUEUED): State.PENDING,
    (State.STAGE_IN, Event.FAILED): State.FAILED,
    (State.PENDING, Event.STARTED): State.ACTIVE,
    (State.PENDING, Event.EXITED): State.STAGE_OUT,  # It ran between two polls.
    (State.PENDING, Event.FAILED): State.FAILED,
    (State.ACTIVE, Event.SUSPENDED): State.SUSPENDED,
    (State.ACTIVE, Event.REQUEUED): State.PENDING,
    (State.ACTIVE, Event.RESTARTED): State.PENDING,  # The site will submit it again.
    (State.ACTIVE, Event.EXITED): State.STAGE_OUT,
    (State.ACTIVE, Event.FAILED): State.FAILED,
    (State.SUSPENDED, Event.RESUMED): State.ACTIVE,
    (State.SUSPENDED, Event.REQUEUED): State.PENDING,
    (State.SUSPENDED, Event.RESTARTED): State.PENDING,
    (State.SUSPENDED, Event.EXITED): State.STAGE_OUT,  # It ended just as it was suspended.
    (State.SUSPENDED, Event.FAILED): State.FAILED,
    (State.STAGE_OUT, Event.DELIVERED): State.DONE,
    (State.STAGE_OUT, Event.FAILED): State.FAILED,
    (State.FAILED, Event.RETRIED): State.STAGE_OUT,  # The owner retries a failed stage-out.
}

# The events that must have happened if a job is in this state and its scheduler reports this phase.
IMPLIED = {
    (State.PENDING, Phase.RUNNING): (Event.STARTED,),
    (State.PENDING, Phase.SUSPENDED): (Event.STARTED, Event.SUSPENDED),
    (State.ACTIVE, Phase.SUSPENDED): (Event.SUSPENDED,),
    (State.ACTIVE, Phase.PENDING): (Event.REQUEUED,),
    (State.SUSPENDED, Phase.RUNNING): (Event.RESUMED,),
    (State.SUSPENDED, Phase.PENDING): (Event.REQUEUED,),
}


class IllegalEvent(ValueError):
    """An event that cannot happen in the job's state."""


def advance(state: State, event: Event) -> State:
    try:
        return TRANSITIONS[state, event]
    except KeyError:
        raise IllegalEvent(f"a job that is {state.name} cannot have {event}") from None
