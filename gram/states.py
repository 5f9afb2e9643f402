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
