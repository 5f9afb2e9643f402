"""The mirror: a copy of a user's folder on an SSH host, so that only changes need to be sent.

Each job gets its own copy from the mirror. The record on this host lists what the mirror holds.
An entry leaves the record before its file is touched, so the record is right after any crash.
"""

import fcntl
import hashlib
import io
import json
import os
import stat
import tarfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from adapters.units import batches
from gass.batch import list_tree
from gass.copier import Copier, Transfer
from gass.journal import TransferJournal
from gass.meter import ProgressMeter
from gass.relay import is_relayed
from gass.snapshots import split_target
from gass.storage import Entry, Storage
from gram.locations import Url, child_of, file_url, is_folder
from jobmanager.staging.transfers import gateway_url
from jobmanager.workspace.disk import COPY_SECONDS, DiskEntry
from jobmanager.workspace.input_record import COARSE_STEP_SECONDS
from jobmanager.workspace.layout import Workspace

FORMAT = 1
KEEP_DAYS = 7  # A mirror that has not been used for this long is deleted.

_SMALL_FILE_BYTES = 4 << 20  # Small files travel in archives, which saves ten round trips each.
_ARCHIVE_BYTES = 32 << 20
_IS_WHOLE = "whole"
_KEY_DIGITS = 16

# In each script, $0 is the mirror's folder, and `files` in it is the copy.
_PREPARE = 'umask 077; mkdir -p -- "$0/files" && cd -- "$0/files" && rm -rf -- "$@" && date +%s'
_UNPACK = 'cd -- "$0/files" && tar -xf ../new.tar && rm ../new.tar'
# A scratch disk's purge deletes single files, so they are counted before and after the copy.
_COPY = f"""\
is_whole() {{ [ "$(find ././. ! -name . | grep -c '^\\./\\./\\./')" = "$1" ]; }}
cd -- "$0/files" 2>/dev/null && touch .. || exit 0
find ../.. -mindepth 1 -maxdepth 1 -name '{"[0-9a-f]" * _KEY_DIGITS}' -mtime +{KEEP_DAYS} \\
  -exec rm -rf {{}} + 2>/dev/null
find . -name '.gramway-*.part' -exec rm -f {{}} +
is_whole "$1" || exit 0
mkdir -p -- "$2" && cp "$3" . "$2" || exit
! is_whole "$1" || echo {_IS_WHOLE}"""
# This moves the files in $0 into the folder $1. Unlike `cp`, it never writes into an existing file,
# which may be a link, or be open in another job. `{""}` is hidden from the outer `find`.
_MERGE = """\
cd -- "$0" && find . -type d -exec sh -c 'for folder; do mkdir -p "$0/$folder" &&
  find "$folder" -maxdepth 1 ! -type d -exec sh -c "mv -f \\"\\$@\\" \\"\\$0\\"" \\
    "$0/$folder/" {""} + || exit; done' "$1" {} +"""


class _Mirrored(NamedTuple):
    """A file in the mirror. A folder has the version `_FOLDER`, and no size or time."""

    version: str
    size: int = 0
    modified: int = 0


_FOLDER = "folder"


def can_mirror(workspace: Workspace, transfer: Transfer) -> bool:
    """True for a folder on the user's machine that goes to a job at an `ssh://` site."""
    is_users_folder = is_relayed(transfer.source) and is_folder(transfer.source)
    return is_users_folder and workspace.host.service.uses_own_login


class Mirror:
    """The mirror of one folder. Its methods raise `OSError`."""

    def __init__(self, workspace: Workspace, copier: Copier, transfer: Transfer) -> None:
        self._workspace, self._copier = workspace, copier
        self._disk = workspace.disk
        self._source, self._destination = transfer.source, Path(transfer.destination.path)
        names = workspace.job.spec.identity, workspace.run_folder.parent
        key = hashlib.sha256(repr([*names, split_target(self._source.target)[1]]).encode())
        self._folder = workspace.run_folder.parent / "mirrors" / key.hexdigest()[:_KEY_DIGITS]
        self._record = workspace.folder.parent / "mirrors" / f"{self._folder.name}.json"
        self._files: dict[str, _Mirrored] = {}

    def copy_to_job(self) -> dict[Path, DiskEntry]:
        """Bring the mirror up to date, and copy it. Return the files that the job then has."""
        wanted = list_tree(self._copier, self._source, self._workspace.description.excluded)
        with suppress(ValueError, KeyError):
            name = str(self._workspace.executable.relative_to(self._destination))
            wanted[name] = replace(wanted[name], is_executable=True)
        self._record.parent.mkdir(0o700, exist_ok=True)
        with self._record.with_suffix(".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            self._load()
            if not (self._files and self._update_and_copy(wanted)):
                self._files = {}
                self._save()
                self._disk.run(
                    'rm -rf -- "$0" && umask 077 && mkdir -p -- "$0/files"', self._folder
                )
                if not self._update_and_copy(wanted):
                    raise OSError(f"files keep vanishing from {self._folder}")
        return {
            self._destination / name: DiskEntry(stat.S_IFREG, file.size, file.modified)
            for name, file in self._files.items()
            if file.version != _FOLDER
        }

    def _update_and_copy(self, wanted: dict[str, Entry]) -> bool:
        """Return False if the mirror does not hold what its record says."""
        unchanged = {
            name: file
            for name, file in self._files.items()
            if file.version and name in wanted and file.version == _version_of(wanted[name])
        }
        outdated = [name for name in self._files if name not in unchanged]
        missing = {name: entry for name, entry in wanted.items() if name not in unchanged}
        if outdated or missing:
            self._files = unchanged
            self._save()
            for names in list(batches(outdated, 500)) or [[]]:
                now = int(self._disk.run(_PREPARE, self._folder, *names))
            self._send(missing, _FreeTimes(now, self._files))
        if self._workspace.own_directory:
            return self._copy(self._destination, "-Rfp")
        # In a folder that has earlier results, `make` must see each input as new.
        part = self._destination / f".gramway-{self._workspace.job.id}.part"
        self._disk.remove_tree(part)
        try:
            if is_whole := self._copy(part, "-Rf"):
                self._disk.run(_MERGE, part, self._destination, seconds=COPY_SECONDS)
            return is_whole
        finally:
            self._disk.remove_tree(part)

    def _copy(self, destination: Path, options: str) -> bool:
        arguments = self._folder, str(len(self._files)), destination, options
        return _IS_WHOLE in self._disk.run(_COPY, *arguments, seconds=COPY_SECONDS)

    def _send(self, entries: dict[str, Entry], times: "_FreeTimes") -> None:
        large, meter = [], self._copier.meter
        for name, entry in entries.items():
            if not entry.is_folder:
                meter.update(self._url_in_mirror(name), 0, entry.size)
            if (entry.size or 0) > _SMALL_FILE_BYTES:
                large.append(name)
        for names in _archive_contents({name: entries[name] for name in entries.keys() - large}):
            self._send_archive({name: entries[name] for name in names}, times)
        for name in large:
            source, target = child_of(self._source, name), self._url_in_mirror(name)
            size = self._copier.copy(
                Transfer(source, target, None, entries[name].is_executable)
            ).size
            file = _Mirrored(_version_of(entries[name]), size or 0, times.take(size or 0))
            self._disk.set_modified(Path(target.path), file.modified)
            self._files[name] = file
            self._save()

    def _send_archive(self, entries: dict[str, Entry], times: "_FreeTimes") -> None:
        path, sent = self._workspace.folder / "inputs.tar", {}
        with tarfile.open(path, "w", format=tarfile.GNU_FORMAT) as archive:
            for name, entry in entries.items():
                data = b"" if entry.is_folder else self._download(child_of(self._source, name))
                member = tarfile.TarInfo(f"./{name}")
                member.type = tarfile.DIRTYPE if entry.is_folder else tarfile.REGTYPE
                member.mode = 0o755 if entry.is_folder or entry.is_executable else 0o644
                member.size, member.mtime = len(data), (modified := times.take(len(data)))
                archive.addfile(member, io.BytesIO(data))
                sent[name] = _Mirrored(_version_of(entry), len(data), modified)
        uncounted = replace(self._copier, journal=TransferJournal(), meter=ProgressMeter())
        uncounted.copy(Transfer(gateway_url(path), file_url(self._folder / "new.tar")))
        path.unlink()
        self._disk.run(_UNPACK, self._folder)
        self._files |= sent
        self._save()
        for name in (name for name, entry in entries.items() if not entry.is_folder):
            self._copier.meter.update(
                self._url_in_mirror(name), sent[name].size, None, is_done=True
            )

    def _download(self, url: Url) -> bytes:
        def read(storage: Storage) -> bytes:
            with storage._download(url) as download:
                return b"".join(download.chunks)

        try:
            return self._copier.call(url, read)
        except OSError as error:
            raise OSError(f"cannot read {url}: {error.strerror or error}") from None

    def _url_in_mirror(self, name: str) -> Url:
        return file_url(self._folder / "files" / name)

    def _load(self) -> None:
        """Read the record. If it is missing or unknown, the whole folder is sent again."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            record = json.loads(self._record.read_bytes())
            if record["format"] == FORMAT:
                self._files = {name: _Mirrored(*file) for name, file in record["files"].items()}

    def _save(self) -> None:
        record = json.dumps({"format": FORMAT, "files": self._files})
        self._workspace.local_disk.write(self._record, [os.fsencode(record)], 0o600)


class _FreeTimes:
    """A source of recent file times, each of which no other file of the same size has.

    A job's inputs need such times; see `jobmanager.workspace.input_record`.
    """

    def __init__(self, now: int, files: dict[str, _Mirrored]) -> None:
        self._step, self._now = int(COARSE_STEP_SECONDS), now - now % int(COARSE_STEP_SECONDS)
        self._taken = {(file.size, file.modified) for file in files.values()}
        self._earliest: dict[int, int] = {}

    def take(self, size: int) -> int:
        time = self._earliest.get(size, self._now) - self._step
        while (size, time) in self._taken:
            time -= self._step
        self._earliest[size] = time
        return time


def _version_of(entry: Entry) -> str:
    """Return a text that differs after each change, or "" if the server cannot promise that."""
    if entry.is_folder:
        return _FOLDER
    return entry.version and f"{entry.version} {entry.is_executable:d}"


def _archive_contents(entries: dict[str, Entry]) -> Iterator[list[str]]:
    """Divide the names into groups that each fit in one archive. Folders precede their files."""
    names, size = list[str](), 0
    for name in sorted(entries):
        names.append(name)
        size += (entries[name].size or 0) + tarfile.BLOCKSIZE
        if size > _ARCHIVE_BYTES:
            yield names
            names, size = [], 0
    if names:
        yield names
