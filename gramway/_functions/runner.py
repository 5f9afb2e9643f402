"""The program that runs one task's calls on the cluster, where gramway is not installed.

It is sent in a zip file with cloudpickle. Its arguments are three files: the pickled function, a
pickled list with the pickled arguments of each call, and the file for the outcomes. An outcome is
the pickled value or exception, and the text of the traceback if the call has raised. Further
arguments, such as `ITIMER_REAL=60`, set timers whose signals kill a call that takes too long.
"""

import os
import pickle
import signal
import sys
import traceback
from collections.abc import Callable
from functools import cache

import cloudpickle


def outcome_of(
    load_function: Callable[[], Callable[..., object]], call: bytes
) -> tuple[bytes, str]:
    try:
        return cloudpickle.dumps(load_function()(*pickle.loads(call))), ""
    except BaseException as error:  # noqa: BLE001 - the caller gets it
        own_frame = error.__traceback__
        text = "".join(
            traceback.format_exception(type(error), error, own_frame and own_frame.tb_next)
        )
        try:
            return cloudpickle.dumps(error), text
        except Exception:  # noqa: BLE001 - the caller still gets the text
            return b"", text


def main(function_file: str, calls_file: str, outcomes_file: str, *timers: str) -> None:
    sys.path.insert(1, os.getcwd())  # The user may have sent modules too.
    with open(function_file, "rb") as function, open(calls_file, "rb") as calls:
        pickled_function, pickled_calls = function.read(), pickle.load(calls)
    load_function = cache(lambda: pickle.loads(pickled_function))
    with open(outcomes_file, "wb") as outcomes:
        for call in pickled_calls:
            for name, _, seconds in (timer.partition("=") for timer in timers):
                signal.setitimer(getattr(signal, name), float(seconds))
            pickle.dump(outcome_of(load_function, call), outcomes)
            outcomes.flush()  # The next call may crash the interpreter.
    for timer in (signal.ITIMER_REAL, signal.ITIMER_PROF):
        signal.setitimer(timer, 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
