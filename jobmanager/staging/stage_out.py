"""The stage-out of a job's files: of its results at its end, and of synced files as they change."""

import json
import math
import stat
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from adapters.errors import Unavailable
from gass.batch import Batch
from gass.copier import Copier, Transfer
from gass.meter import ProgressMeter
from gram.errors import GramError
from gram.file_attributes import StageOut
from gram.locations import Url, child_of, file_url, matches, parent_of, unmasked_text
from jobmanager.staging.transfers import GATEWAY_SCHEME, Transfers, gateway_url
from jobmanager.workspace.disk import DiskEntry
from jobmanager.workspace.failures import stage_out_failure
from jobmanager.workspace.layout import Workspace
from jobmanager.workspace.ledger import open_ledger

_SETTLE_SECONDS = 1.0  # A file that has not changed for this long counts as complete.


def stage_out(transfers: Transfers, meter: ProgressMeter) -> None:
    """Send every file that can be sent, and then raise `GramError` for the first that could not.

    A file that has been sent before is not sent again.
    """
    if not transfers.workspace.stage_out:
        return
    with transfers.copier(meter) as copier:

        def copy(transfer: Transfer) -> None:
            if transfer.destination.scheme == GATEWAY_SCHEME:
                Path(transfer.destination.path).parent.mkdir(0o700, parents=True, exist_ok=True)
            copier.copy(transfer)

        planned = (_transfer(transfers, pair) for pair in _pairs(transfers.workspace))
        failures = Batch(copier, copy, keeps_going=True).run(planned)
    if failures:
        raise stage_out_failure("filestageout", failures)


def _pairs(workspace: Workspace) -> list[StageOut]:
    """Return the job's transfers. A task that has failed sends only the files that it has made."""
    if not workspace.description.array:
        return workspace.stage_out
    pairs = workspace.stage_out[len(workspace.description.stage_out) :]
    with open_ledger(workspace) as ledger:
        for outcome in ledger.outcomes() if workspace.description.stage_out else ():
            for pair in workspace.for_task(outcome.index).description.stage_out:
                if outcome.exit_code == 0 or workspace.disk.entry(Path(str(pair.source))):
                    pairs.append(pair)
    return pairs


def _transfer(transfers: Transfers, pair: StageOut) -> Transfer:
    transfer, stream = transfers.transfer_for(pair), transfers.workspace.stream_named(pair.source)
    return replace(transfer, source=gateway_url(stream.file)) if stream else transfer


class FileSync:
    """A thread that sends each new version of the files that match `file_sync_out`."""

    def __init__(self, transfers: Transfers) -> None:
        self._workspace, self._transfers = transfers.workspace, transfers
        self._record = transfers.workspace.folder / "synced"
        self._sent: dict[str, list[float]] = {}
        with suppress(OSError):
            for line in self._record.read_text().splitlines():
                with suppress(ValueError, TypeError):
                    self._sent |= json.loads(line)
        self._folders: set[Url] = set()  # the destination folders that have been made
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def start(self) -> None:
        if self._thread.ident is None and self._workspace.description.sync_out:
            self._thread.start()

    def stop(self) -> None:
        self._stop.set()

    def finish(self, *, killed_at: float | None) -> None:
        """Send the remaining changes. Raises `GramError`.

        A file that a kill may have left incomplete must not replace the last good one.
        """
        self.stop()
        if not self._workspace.description.sync_out:
            return
        if self._thread.ident is not None:
            self._thread.join()
        not_after = min(killed_at, self._ended_at()) - _SETTLE_SECONDS if killed_at else math.inf
        failures = []
        with self._transfers.copier() as copier:
            for transfer, entry in self._changed():
                try:
                    if entry.modified <= not_after:
                        self._send(copier, transfer, entry)
                except OSError as error:
                    failures.append((transfer, error))
        if failures:
            raise stage_out_failure("filesyncout", failures)

    def finish_after_kill(self, killed_at: float, seconds: float | None) -> None:
        def finish() -> None:
            with suppress(GramError, Unavailable):
                self.finish(killed_at=killed_at)

        worker = threading.Thread(target=finish, daemon=True)
        worker.start()
        worker.join(seconds)

    def _ended_at(self) -> float:
        """Return when the job ended, or infinity. A scheduler may report the end much later."""
        record = self._workspace.disk.entry(self._workspace.run_folder / "exit")
        return record.modified if record else math.inf

    def _run(self) -> None:
        previous: dict[Transfer, DiskEntry] = {}
        while not self._stop.wait(_SETTLE_SECONDS):
            with suppress(Unavailable), self._transfers.copier(seconds=0) as copier:
                current = dict(self._changed()) if self._ended_at() == math.inf else {}
                for transfer in (file for file in current if current[file] == previous.get(file)):
                    with suppress(OSError):  # It is retried, and reported at the end.
                        self._send(copier, transfer, current[transfer])
                previous = current

    def _changed(self) -> Iterator[tuple[Transfer, DiskEntry]]:
        for pair in self._workspace.description.sync_out:
            pattern, entries = Path(str(pair.source)), {}
            folder = self._transfers.url(pair.destination)
            with suppress(OSError):
                entries = self._workspace.disk.entries(pattern.parent)
            for name, entry in sorted(entries.items()):
                if entry.is_file and matches(name, pattern.name):
                    transfer = Transfer(file_url(pattern.parent / name), child_of(folder, name))
                    if self._sent.get(_key(transfer)) != [entry.size, entry.modified]:
                        yield transfer, entry

    def _send(self, copier: Copier, transfer: Transfer, entry: DiskEntry) -> None:
        """Send a file from a local copy, so that it cannot change during a slow transfer."""
        disk, source = self._workspace.disk, Path(transfer.source.path)
        copy = self._workspace.folder / "sync.part"
        copy.unlink(missing_ok=True)
        try:
            with copy.open("wb") as file:
                file.writelines(disk.read(source))
            if disk.entry(source) != entry:
                return
            if (folder := parent_of(transfer.destination)) not in self._folders:
                copier.make_folder(folder)
                self._folders.add(folder)
            is_program = bool(entry.mode & stat.S_IXUSR)
            copier.copy(Transfer(gateway_url(copy), transfer.destination, is_executable=is_program))
        finally:
            copy.unlink(missing_ok=True)
        self._sent[_key(transfer)] = [entry.size, entry.modified]
        with self._record.open("a") as record:
            record.write(f"\n{json.dumps({_key(transfer): self._sent[_key(transfer)]})}")


def _key(transfer: Transfer) -> str:
    return f"{transfer.source} {unmasked_text(transfer.destination)}"
