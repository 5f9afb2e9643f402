"""Which files have been begun and finished, kept where the next manager finds it.

One JSON line a step: the destination, the source and its version, and whether it is done.
"""

import json
import threading
from contextlib import suppress
from dataclasses import astuple
from pathlib import Path
from typing import NamedTuple

from common.linux import boot_id
from gram.locations import Url


class Step(NamedTuple):
    source: str
    version: str
    is_done: bool


class Journal:
    def __init__(self, path: Path | None = None) -> None:
        self._path, self._lock = path, threading.Lock()
        self._steps: dict[Url, Step | None] = {}
        with suppress(OSError):
            for line in path.read_text().splitlines() if path else ():
                with suppress(ValueError, TypeError):  # a crash may have torn the last
                    boot, place, step = json.loads(line)
                    url, step = Url(*place), step and Step(*step)
                    # What we wrote before the host went down may never have reached its disk.
                    is_sound = not step or url.host or boot == boot_id()
                    self._steps[url] = step if is_sound else Step("", "", False)

    def __bool__(self) -> bool:
        return bool(self._steps)

    def step(self, source: str, destination: Url) -> Step | None:
        """With no version if it was of another source."""
        step = self._steps.get(destination)
        return Step("", "", False) if step and step.source != source else step

    def unfinished(self) -> list[Url]:
        return [url for url, step in self._steps.items() if step and not step.is_done]

    def note(self, source: str, destination: Url, version: str, *, is_done: bool) -> None:
        self._write(destination, Step(source, version, is_done))

    def forget(self, destination: Url) -> None:
        self._write(destination, None)

    def _write(self, destination: Url, step: Step | None) -> None:
        if self._steps.get(destination) == step:
            return
        self._steps[destination] = step
        if self._path:
            line = json.dumps([boot_id(), astuple(destination), step])
            try:
                with self._lock, self._path.open("a") as file:
                    file.write(f"\n{line}")
            except OSError:  # a full disk must not keep results from their owner
                with suppress(OSError):
                    self._path.unlink()  # nor may an older line pass for the latest
