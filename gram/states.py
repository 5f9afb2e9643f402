"""The states of a job, numbered as on the wire."""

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
    """The steps before which a job can be made to wait, in their order."""

    STAGE_IN = 1
    START = 2
    STAGE_OUT = 4
    CLEAN_UP = 8

    @property
    def word(self) -> str:
        """For one step, as people write it."""
        return str(self.name).lower().replace("_", "-")


def hold_named(word: str) -> Hold | None:
    folded = word.strip().lower().replace("_", "").replace("-", "")
    named = {step.word.replace("-", ""): step for step in Hold}
    return (named | {"pending": Hold.START}).get(folded)  # Globus 4's name for it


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
