"""The actions that copy messages out of a subjob's folder and into it. See `duroc/peer.sh`."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from duroc.routing import END_OF_MESSAGES, LISTENING, MAX_MESSAGES, MAX_TEXT_BYTES, NAME
from gram.errors import Code, GramError
from jobmanager.link import Link, json_line
from jobmanager.model.protocol import Outcome
from jobmanager.workspace.barrier import world_of
from jobmanager.workspace.disk import Disk
from jobmanager.workspace.failures import failing_as
from jobmanager.workspace.file_watcher import FileWatcher
from jobmanager.workspace.layout import Workspace

_POLL_SECONDS = 0.1  # for files that another host writes, which cause no inotify event
_MAX_BUSY_SHARE = 0.1  # the share of the time that polling may take


def collect(link: Link, workspace: Workspace) -> None:
    """Send all of the job's messages so far, and then each new one until the job has ended.

    If the site has no room for a manager that stays, send only the messages so far.
    """
    if not link.job.control.world:
        raise GramError(Code.NOT_NOW, "the job has no messages until it is released")
    may_stay = link.assignment.may_stay
    link.send(Outcome())
    ranks = world_of(workspace, link.job).ranks[workspace.description.part.index]
    outbox = _Outbox(workspace.disk, workspace.run_folder / "post/out", ranks)
    watcher = FileWatcher([] if workspace.is_remote else [outbox.folder])
    while True:
        is_last, start = link.job.state.is_final, time.time()
        link.send_pieces([b"".join(map(json_line, outbox.new_messages()))])
        if is_last or not may_stay:
            link.send_pieces([json_line([END_OF_MESSAGES, ""])] if is_last else [])
            break
        pause = max(_POLL_SECONDS, (time.time() - start) / _MAX_BUSY_SHARE)
        if link.job.is_batch or pause > _POLL_SECONDS:
            link.wait([], time.time() + pause)
        else:
            watcher.wait(link, [], None)
    link.end_pieces()


class _Outbox:
    """The folder in which a subjob's processes leave their messages."""

    def __init__(self, disk: Disk, folder: Path, ranks: range) -> None:
        self._disk, self.folder, self._ranks = disk, folder, ranks
        self._seen: set[str] = set()

    def new_messages(self) -> Iterator[tuple[str, str]]:
        """Yield each new name and text. A process's messages come before the notice of its exit."""
        exits = [name for name in self._new_names() if re.fullmatch(r"left\.[0-9]{1,7}", name)]
        for name in self._new_names():
            if (name == LISTENING or re.fullmatch(NAME, name)) and len(self._seen) < MAX_MESSAGES:
                with suppress(OSError):
                    line = self._disk.first_chunk(self.folder / name).partition(b"\n")[0]
                    self._seen.add(name)
                    yield name, os.fsdecode(line[:MAX_TEXT_BYTES].replace(b"\0", b""))
        self._seen.update(exits)
        yield from ((f"gone.{self._ranks.start + int(name[5:])}", "") for name in exits)

    def _new_names(self) -> list[str]:
        return [name for name in self._disk.names_if_any(self.folder) if name not in self._seen]


def deliver(link: Link, workspace: Workspace, *, messages: dict[str, str]) -> None:
    with failing_as(Code.IO, "cannot pass on the job's messages"), suppress(FileNotFoundError):
        for name, text in messages.items():
            line = os.fsencode(text.partition("\n")[0]) + b"\n"
            workspace.disk.write(workspace.run_folder / "post" / name.strip(), [line], 0o600)
    link.send(Outcome())
