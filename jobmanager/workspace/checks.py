"""Finding out, before a job starts, what would stop it. Nothing here changes a file."""

import os
import re
from contextlib import suppress
from pathlib import Path

from gass.files import can_make_files_in
from gram.errors import Code, GramError
from jobmanager.workspace.disk import Disk
from jobmanager.workspace.layout import Workspace

STREAM_CODES = {"stdout": Code.OPENING_STDOUT, "stderr": Code.OPENING_STDERR}

_USUAL_PATH = ("/bin", "/usr/bin", "/usr/local/bin")


def check_directory(space: Workspace) -> None:
    if _are_due(space, after_others=False):
        _check_directory(space)


def check_staged(space: Workspace) -> None:
    if _are_due(space, after_others=False):
        _check_files(space)


def check_before_start(space: Workspace) -> None:
    if _are_due(space, after_others=True):
        _check_directory(space)
        _check_files(space)


def _are_due(space: Workspace, *, after_others: bool) -> bool:
    """Jobs that come first may make the files, and so may PBS; or only nodes may have them."""
    description = space.description
    comes_later = bool(description.depends_on or description.runs_after)
    is_ours = "pbs_stagein" not in description.resources.attributes
    return space.host.service.check_files and is_ours and comes_later == after_others


def check_dry_run(space: Workspace) -> None:
    """All that can be known without making the scratch directory or staging a file."""
    description, scratch = space.description, space.description.scratch
    if scratch and not space.disk.may(scratch.parent, os.W_OK | os.X_OK):
        message = f"cannot make a folder in {scratch.parent}; name another scratch_dir"
        raise GramError(Code.NO_SCRATCH_DIRECTORY, message)
    if space.needs_named_cache and not can_make_files_in(space.cache_root):  # it is on this host
        raise unusable_cache(space, "it is not a folder that the account may write or make")
    if not _are_due(space, after_others=False):
        return
    staged = {each.destination for each in description.stage_in + description.stage_in_shared}

    def is_due_now(path: object) -> bool:
        return (
            isinstance(path, Path) and staged.isdisjoint([path, *path.parents]) and path != scratch
        )

    is_to_be_made = description.is_fresh or description.creates_directory
    if is_due_now(description.directory) and not is_to_be_made:
        _check_directory(space)
    _check_streams(space, unmade=description.directory if is_to_be_made else scratch)
    if is_due_now(description.executable):
        _check_executable(space.disk, space.executable)
    if is_due_now(description.stdin):
        _check_stdin(space.disk, space.stdin)


def _check_files(space: Workspace) -> None:
    """Check in Globus's order, so that a request with two faults gets the same error."""
    _check_streams(space, unmade=None)
    _check_executable(space.disk, space.executable)
    _check_stdin(space.disk, space.stdin)


def unusable_cache(space: Workspace, cause: str) -> GramError:
    """Return the error for a cache that cannot be used, with a cure for whoever chose it."""
    message = f"cannot use the cache {space.cache_root}: {cause}"
    if space.description.cache:
        return GramError(Code.GASS_CACHE_UNUSABLE, f"{message}; name another gass_cache")
    return GramError(Code.CACHE_UNUSABLE, f"{message}; check its permissions and your quota")


def _check_directory(space: Workspace) -> None:
    directory = space.description.directory
    if not _is_folder(space.disk, directory):
        message = f"the directory {directory} does not exist at the site; make it or name another"
        raise GramError(Code.NO_DIRECTORY, message)
    if not space.disk.may(directory, os.X_OK):
        raise GramError(Code.NO_DIRECTORY, f"the account may not enter {directory}; name another")


def _check_executable(disk: Disk, path: Path) -> None:
    if not (entry := disk.entry(path)):
        usual = (Path(folder, path.name) for folder in _USUAL_PATH)
        on_path = next((each for each in usual if _is_program(disk, each)), None)
        cure = (
            f"PATH is not searched; did you mean {on_path}?"
            if on_path
            else "correct the path, or stage the program from your machine (gramway run ./NAME)"
        )
        raise GramError(Code.NO_EXECUTABLE, f"the executable {path} does not exist; {cure}")
    if not entry.is_file:
        raise GramError(Code.NOT_EXECUTABLE, f"{path} is not a file; name the program itself")
    if not disk.may(path, os.X_OK):
        raise GramError(Code.NOT_EXECUTABLE, f"{path} is not executable; run chmod +x on it")
    with suppress(PermissionError):
        _check_interpreter(disk, path)


def _check_interpreter(disk: Disk, path: Path) -> None:
    first_line = b"".join(next(disk.read(path), b"")[:256].partition(b"\n")[:2])
    if not (found := re.match(rb"(\xef\xbb\xbf)?#![ \t]*(/\S+)", first_line)):
        return
    if found[1] or first_line.endswith(b"\r\n"):
        raise GramError(
            Code.COULD_NOT_RUN,
            f"the script {path.name} was saved for Windows (CRLF line ends or a byte order mark); "
            "convert it with dos2unix",
        )
    if not _is_program(disk, Path(os.fsdecode(found[2].replace(b"\0", b"")))):
        raise GramError(
            Code.NO_EXECUTABLE,
            f"the script {path.name} needs {os.fsdecode(found[2])}, which cannot run here; "
            "correct its first line",
        )


def _check_stdin(disk: Disk, path: Path) -> None:
    if _is_folder(disk, path) or not disk.may(path, os.R_OK):
        raise GramError(Code.NO_STDIN, f"there is no file {path} to read as stdin; name another")


def _check_streams(space: Workspace, unmade: Path | None) -> None:
    for stream in space.streams:
        for path in stream.copies if space.is_spooled(stream) else [stream.file]:
            if (
                isinstance(path, Path)
                and path.parent != unmade
                and not _is_writable(space.disk, path)
            ):
                message = f"cannot write {stream.name} to {path}; check its folder and permissions"
                raise GramError(STREAM_CODES[stream.name], message)


def _is_writable(disk: Disk, path: Path) -> bool:
    if entry := disk.entry(path):
        return not entry.is_folder and disk.may(path, os.W_OK)
    return _is_folder(disk, path.parent) and disk.may(path.parent, os.W_OK | os.X_OK)


def _is_folder(disk: Disk, path: Path) -> bool:
    return bool((entry := disk.entry(path)) and entry.is_folder)


def _is_program(disk: Disk, path: Path) -> bool:
    return bool((entry := disk.entry(path)) and entry.is_file and disk.may(path, os.X_OK))
