"""The journal of started and finished transfers, which the job's next manager reads.

Each step is a line of JSON: the boot id, the destination, the source, its version, and whether
the copy is done.
"""

import json
import threading
from contextlib import suppress
from dataclasses import astuple
from pathlib import Path
from typing import NamedTuple

from common.linux import boot_id
from gram.locations import Url


class CopyStep(NamedTuple):
    """The last recorded state of the copy to one destination."""

    source: str
    version: str
    is_done: bool


class TransferJournal:
    """The last step for each destination. Without a path, it is kept only in memory."""

    def __init__(self, path: Path | None = None) -> None:
        self._path, self._lock = path, threading.Lock()
        self._steps: dict[Url, CopyStep | None] = {}
        with suppress(OSError):
            for line in path.read_text().splitlines() if path else ():
                with suppress(ValueError, TypeError):  # A crash may have left half a line.
                    boot, url_fields, step = json.loads(line)
                    url, step = Url(*url_fields), step and CopyStep(*step)
                    # A local file from before a reboot may never have reached the disk.
                    is_reliable = not step or url.host or boot == boot_id()
                    self._steps[url] = step if is_reliable else CopyStep("", "", False)

    def __bool__(self) -> bool:
        return bool(self._steps)

    def step(self, source: str, destination: Url) -> CopyStep | None:
        """Return the destination's last step. It has no version if its source was different."""
        step = self._steps.get(destination)
        return CopyStep("", "", False) if step and step.source != source else step

    def unfinished(self) -> list[Url]:
        return [url for url, step in self._steps.items() if step and not step.is_done]

    def record(self, destination: Url, step: CopyStep | None) -> None:
        """Store a destination's latest step. None removes the destination."""
        if self._steps.get(destination) == step:
            return
        self._steps[destination] = step
        if self._path:
            line = json.dumps([boot_id(), astuple(destination), step])
            try:
                with self._lock, self._path.open("a") as file:
                    file.write(f"\n{line}")
            except OSError:  # A full disk must not prevent the transfer of results.
                with suppress(OSError):
                    self._path.unlink()  # An older line must not be read as the latest.
