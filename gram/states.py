"""The states of a job, its holds and its signals. States and signals have GRAM's numbers."""

import enum

ALL_STATES_MASK = 0xFFFFF


class State(enum.IntEnum):
    PENDING = 1
    ACTIVE = 2
    FAILED = 4
    DONE = 8
    SUSPENDED = 16
    UNSUBMITTED = 32
    STAGE_IN = 64
    STAGE_OUT = 128

    @property
    def is_final(self) -> bool:
        return self in (State.DONE, State.FAILED)


LIFECYCLE_ORDER = (
    State.UNSUBMITTED,
    State.STAGE_IN,
    State.PENDING,
    State.ACTIVE,
    State.SUSPENDED,
    State.STAGE_OUT,
    State.DONE,
    State.FAILED,
)


class Hold(enum.IntFlag):
    """The steps before which a job can be held, in their order."""

    STAGE_IN = 1
    START = 2
    STAGE_OUT = 4
    CLEAN_UP = 8

    @property
    def word(self) -> str:
        """The name of a single step, as users write it."""
        return str(self.name).lower().replace("_", "-")


def hold_named(word: str) -> Hold | None:
    folded = word.strip().lower().replace("_", "").replace("-", "")
    named = {step.word.replace("-", ""): step for step in Hold}
    return (named | {"pending": Hold.START}).get(folded)  # "pending" is the name in Globus 4.


class Signal(enum.IntEnum):
    CANCEL = 1
    SUSPEND = 2
    RESUME = 3
    PRIORITY = 4
    COMMIT_REQUEST = 5
    COMMIT_EXTEND = 6
    STDIO_UPDATE = 7
    STDIO_SIZE = 8
    STOP_MANAGER = 9
    COMMIT_END = 10
