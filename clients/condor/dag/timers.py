"""The timers of a DAG's runner."""

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any


def call_later(
    events: SimpleQueue[Any], seconds: float, action: Callable[[], object]
) -> threading.Timer:
    """Have the thread that reads `events` call `action` after a delay."""
    timer = threading.Timer(seconds, events.put, [action])
    timer.daemon = True
    timer.start()
    return timer
