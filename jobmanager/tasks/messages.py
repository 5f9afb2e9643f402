"""Errands that carry messages out of a subjob's folder and into it. See `duroc/peer.sh`."""

import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress

from duroc.routing import END_OF_MESSAGES, LISTENING, MAX_MESSAGES, MAX_TEXT_BYTES, NAME
from gram.errors import Code, GramError
from jobmanager.link import Link
from jobmanager.model.protocol import Outcome
from jobmanager.workspace.barrier import world_of
from jobmanager.workspace.failures import failing_as
from jobmanager.workspace.file_watcher import Growth
from jobmanager.workspace.layout import Workspace

_LOOK_SECONDS = 0.1  # where another host writes, and so no event comes
_MOST_OF_THE_TIME = 0.1  # that looking may take


def collect(link: Link, space: Workspace) -> None:
    """All that the job has sent, and then whatever it sends, until it has ended.

    With no room for a manager that stays, it is only the first.
    """
    if not link.job.control.world:
        raise GramError(Code.NOT_NOW, "the job has no messages until it is released")
    may_stay = link.assignment.may_stay and not space.host.reserve()
    link.send(Outcome())
    outbox = _Outbox(space, world_of(space, link.job).ranks[space.description.part.index])
    growth = Growth([] if space.is_remote else [outbox.folder])
    while True:
        is_last, start = link.job.state.is_final, time.time()
        lines = (json.dumps(message).encode() + b"\n" for message in outbox.news())
        link.send_pieces([b"".join(lines)])
        if is_last or not may_stay:
            link.send_pieces([json.dumps([END_OF_MESSAGES, ""]).encode() + b"\n"] * is_last)
            break
        pause = max(_LOOK_SECONDS, (time.time() - start) / _MOST_OF_THE_TIME)
        if link.job.is_batch or pause > _LOOK_SECONDS:
            link.wait([], time.time() + pause)
        else:
            growth.wait(link, [], None)
    link.end_pieces()


class _Outbox:
    def __init__(self, space: Workspace, ranks: range) -> None:
        self.folder, self._disk, self._ranks = space.there / "post/out", space.disk, ranks
        self._seen: set[str] = set()

    def news(self) -> Iterator[tuple[str, str]]:
        """A process's messages come before the word that it has left."""
        left = [name for name in self._unseen() if re.fullmatch(r"left\.[0-9]{1,7}", name)]
        for name in self._unseen():
            if (name == LISTENING or re.fullmatch(NAME, name)) and len(self._seen) < MAX_MESSAGES:
                with suppress(OSError):
                    line = next(self._disk.read(self.folder / name), b"").partition(b"\n")[0]
                    self._seen.add(name)
                    yield name, os.fsdecode(line[:MAX_TEXT_BYTES].replace(b"\0", b""))
        self._seen.update(left)
        yield from ((f"gone.{self._ranks.start + int(name[5:])}", "") for name in left)

    def _unseen(self) -> list[str]:
        with suppress(OSError):
            return [name for name in self._disk.names(self.folder) if name not in self._seen]
        return []


def deliver(link: Link, space: Workspace, *, messages: dict[str, str]) -> None:
    with failing_as(Code.IO, "cannot pass on the job's messages"), suppress(FileNotFoundError):
        for name, text in messages.items():
            line = os.fsencode(text.partition("\n")[0]) + b"\n"
            space.disk.write(space.there / "post" / name.strip(), [line], 0o600)
    link.send(Outcome())
