"""Finding out, before a job starts, what would stop it. Nothing here changes a file."""

import os
import re
import shutil
from pathlib import Path

from gram.errors import Code, GramError
from jobmanager.workspace import Workspace

STREAM_CODES = {"stdout": Code.OPENING_STDOUT, "stderr": Code.OPENING_STDERR}


def check_directory(space: Workspace) -> None:
    directory = space.description.directory
    if not os.path.isdir(directory):
        message = f"the directory {directory} does not exist at the site; make it or name another"
        raise GramError(Code.NO_DIRECTORY, message)
    if not os.access(directory, os.X_OK):
        raise GramError(Code.NO_DIRECTORY, f"the account may not enter {directory}; name another")


def check_staged(space: Workspace) -> None:
    _check_executable(space.executable)
    _check_stdin(space.stdin)
    _check_streams(space, unmade=None)


def check_dry_run(space: Workspace) -> None:
    """All that can be known without making the scratch directory or staging a file."""
    description, scratch = space.description, space.description.scratch
    if scratch and not os.access(scratch.parent, os.W_OK | os.X_OK):
        message = f"cannot make a folder in {scratch.parent}; name another scratch_dir"
        raise GramError(Code.NO_SCRATCH_DIRECTORY, message)
    staged = {each.destination for each in description.stage_in + description.stage_in_shared}

    def is_due_now(path: object) -> bool:
        return isinstance(path, Path) and path not in staged and path != scratch

    if is_due_now(description.directory):
        check_directory(space)
    if is_due_now(description.executable):
        _check_executable(space.executable)
    if is_due_now(description.stdin):
        _check_stdin(space.stdin)
    _check_streams(space, unmade=scratch)


def _check_executable(path: Path) -> None:
    if not os.path.exists(path):
        on_path = shutil.which(path.name, path=os.defpath + ":/usr/local/bin")
        cure = (
            f"PATH is not searched; did you mean {on_path}?"
            if on_path
            else "correct the path, or stage the program from your machine"
        )
        raise GramError(Code.NO_EXECUTABLE, f"the executable {path} does not exist; {cure}")
    if not os.path.isfile(path):
        raise GramError(Code.NOT_EXECUTABLE, f"{path} is not a file; name the program itself")
    if not os.access(path, os.X_OK):
        raise GramError(Code.NOT_EXECUTABLE, f"{path} is not executable; run chmod +x on it")
    if os.access(path, os.R_OK):
        _check_interpreter(path)


def _check_interpreter(path: Path) -> None:
    with path.open("rb") as file:
        first_line = file.readline(256)
    if not (found := re.match(rb"(\xef\xbb\xbf)?#![ \t]*(/\S+)", first_line)):
        return
    if found[1] or first_line.endswith(b"\r\n"):
        raise GramError(
            Code.COULD_NOT_RUN,
            f"the script {path.name} was saved for Windows (CRLF line ends or a byte order mark); "
            "convert it with dos2unix",
        )
    interpreter = found[2].replace(b"\0", b"")
    if not os.path.isfile(interpreter) or not os.access(interpreter, os.X_OK):
        raise GramError(
            Code.NO_EXECUTABLE,
            f"the script {path.name} needs {os.fsdecode(found[2])}, which cannot run here; "
            "correct its first line",
        )


def _check_stdin(path: Path) -> None:
    if os.path.isdir(path) or not os.access(path, os.R_OK):
        raise GramError(Code.NO_STDIN, f"there is no file {path} to read as stdin; name another")


def _check_streams(space: Workspace, unmade: Path | None) -> None:
    for stream in space.streams:
        for path in stream.copies if space.is_spooled(stream) else [stream.file]:
            if isinstance(path, Path) and path.parent != unmade and not _is_writable(path):
                message = f"cannot write {stream.name} to {path}; check its folder and permissions"
                raise GramError(STREAM_CODES[stream.name], message)


def _is_writable(path: Path) -> bool:
    if os.path.exists(path):
        return os.access(path, os.W_OK) and not os.path.isdir(path)
    return os.path.isdir(path.parent) and os.access(path.parent, os.W_OK | os.X_OK)
