"""The checks that find errors before a job starts. They change no file."""

import os
import re
from contextlib import suppress
from pathlib import Path

from gass.files import can_make_files_in
from gram.arrays import has_placeholder
from gram.directive_lines import PREFIXES, system_named_by, systems_in
from gram.errors import Code, GramError
from jobmanager.workspace.disk import Disk
from jobmanager.workspace.layout import Workspace

STREAM_CODES = {"stdout": Code.OPENING_STDOUT, "stderr": Code.OPENING_STDERR}

_USUAL_PATH = ("/bin", "/usr/bin", "/usr/local/bin")
_SCRIPT_SUFFIXES = (".sh", ".py", ".R", ".pl", ".job")


def check_before_start(workspace: Workspace) -> None:
    if are_due(workspace, at_start=True):
        with workspace.disk.cached():
            check_directory(workspace)
            check_files(workspace)


def are_due(workspace: Workspace, *, at_start: bool = False) -> bool:
    """True if the job's files are to be checked now: at its stage-in, or else at its start.

    A job with dependencies is checked at its start, since earlier jobs may make its files. There is
    no check if those jobs have not ended by then, if PBS stages the files, or if the service says
    that only its nodes have them.
    """
    has_dependencies = bool(workspace.description.depends_on or workspace.description.runs_after)
    can_check = "pbs_stagein" not in workspace.resources.attributes
    can_check &= not workspace.assignment.parents
    return workspace.host.service.check_files and can_check and has_dependencies == at_start


def check_dry_run(workspace: Workspace) -> None:
    """Check all that can be known without making the scratch directory or staging a file."""
    description, scratch = workspace.description, workspace.description.scratch
    if scratch and not workspace.disk.can_access(scratch.parent, os.W_OK | os.X_OK):
        message = f"cannot make a folder in {scratch.parent}; name another scratch_dir"
        raise GramError(Code.NO_SCRATCH_DIRECTORY, message)
    # The cache is always on this host.
    if workspace.needs_named_cache and not can_make_files_in(workspace.cache_root):
        raise unusable_cache(workspace, "the account cannot write to that folder or make it")
    if not are_due(workspace):
        return
    staged = {pair.destination for pair in description.stage_in + description.stage_in_shared}

    def must_exist(path: object) -> bool:
        return isinstance(path, Path) and path != scratch and not {path, *path.parents} & staged

    is_to_be_made = description.is_fresh or description.creates_directory
    if must_exist(description.directory) and not is_to_be_made:
        check_directory(workspace)
    _check_streams(workspace, future_folder=description.directory if is_to_be_made else scratch)
    if must_exist(description.executable):
        _check_program(workspace)
    if must_exist(description.stdin) and not _has_stdin_for_each_task(workspace):
        _check_stdin(workspace.disk, workspace.stdin)


def check_files(workspace: Workspace) -> None:
    """Check in Globus's order, so that a request with two errors gets the same error."""
    _check_streams(workspace, future_folder=None)
    _check_program(workspace)
    if not _has_stdin_for_each_task(workspace):
        _check_stdin(workspace.disk, workspace.stdin)


def _has_stdin_for_each_task(workspace: Workspace) -> bool:
    return bool(workspace.description.array) and has_placeholder(str(workspace.stdin))


def unusable_cache(workspace: Workspace, cause: str) -> GramError:
    """Return the error for a cache that cannot be used, with a hint for whoever chose it."""
    message = f"cannot use the cache {workspace.cache_root}: {cause}"
    if workspace.description.cache:
        return GramError(Code.GASS_CACHE_UNUSABLE, f"{message}; name another gass_cache")
    return GramError(Code.CACHE_UNUSABLE, f"{message}; check its permissions and your quota")


def check_directory(workspace: Workspace) -> None:
    directory = workspace.description.directory
    if not _is_folder(workspace.disk, directory):
        message = f"the directory {directory} was not found at the site; make it or name another"
        raise GramError(Code.NO_DIRECTORY, message)
    if not workspace.disk.can_access(directory, os.X_OK):
        raise GramError(Code.NO_DIRECTORY, f"permission denied for {directory}; name another")


def _check_program(workspace: Workspace) -> None:
    """Check the job's program. Only the job itself can search its PATH for a bare name."""
    disk, description = workspace.disk, workspace.description
    if description.image:
        _check_in_container(workspace)
        return
    if description.script:
        _check_interpreter(disk, description.executable.name, os.fsencode(description.script))
        return
    entry = disk.entry(workspace.executable)
    if description.is_bare_name and not (entry and entry.is_file):
        if workspace.host.service.uses_own_login:
            _check_script_name(workspace)
        return
    if workspace.host.service.uses_own_login and entry and not description.ignores_directives:
        _check_no_directives(disk, workspace.executable)
    _check_executable(disk, workspace.executable)


def _check_in_container(workspace: Workspace) -> None:
    """Check the image. The program and its interpreter may exist only inside that."""
    if isinstance(image := workspace.description.image, Path) and not workspace.disk.entry(image):
        raise GramError(
            Code.NO_EXECUTABLE,
            f"the image {image} was not found at the site; correct its path, or if it is on your "
            "machine, write --container ./NAME, or in Python gramway.local(NAME)",
        )
    if workspace.is_fetched(workspace.description.executable):
        _check_line_ends(
            workspace.executable.name, workspace.disk.first_chunk(workspace.executable)
        )


def _check_script_name(workspace: Workspace) -> None:
    """Refuse a script that the job cannot find, since its user may be away when the job starts.

    Other programs, such as `nvidia-smi`, may be installed only on the nodes.
    """
    description, name = workspace.description, workspace.executable.name
    changes_path = (
        description.modules or description.setup or "PATH" in dict(description.environment)
    )
    if not system_named_by(name):
        if changes_path or not name.endswith(_SCRIPT_SUFFIXES):
            return
        if workspace.disk.run('command -v "$0" || true', name):
            return
    raise GramError(
        Code.NO_EXECUTABLE,
        f"the script {name} was not found at the site; correct its name, or if it is on your "
        f"machine, write ./{name}",
    )


def _check_no_directives(disk: Disk, path: Path) -> None:
    """Refuse a batch script that is only at the site, since the job would lack what it asks for."""
    with suppress(OSError):
        if systems := systems_in(os.fsdecode(disk.first_chunk(path))):
            raise GramError(
                Code.COULD_NOT_RUN,
                f"{path} has {PREFIXES[systems[0]]} lines, which are not read from an executable; "
                "give a local copy to gramway submit or gramway.batch_script, "
                "or add --ignore-directives",
            )


def _check_executable(disk: Disk, path: Path) -> None:
    if not (entry := disk.entry(path)):
        usual = (Path(folder, path.name) for folder in _USUAL_PATH)
        on_path = next((other for other in usual if _is_program(disk, other)), None)
        hint = "correct the path, or stage the program from your machine (gramway run ./NAME)"
        if on_path:
            hint = f"did you mean {on_path}?"
        raise GramError(Code.NO_EXECUTABLE, f"the executable {path} was not found; {hint}")
    if not entry.is_file:
        raise GramError(Code.NOT_EXECUTABLE, f"{path} is not a file; name the program itself")
    if not disk.can_access(path, os.X_OK):
        raise GramError(Code.NOT_EXECUTABLE, f"{path} is not executable; run chmod +x on it")
    with suppress(PermissionError):
        _check_interpreter(disk, path.name, disk.first_chunk(path))


def _check_line_ends(name: str, start: bytes) -> None:
    if re.match(rb"\xef\xbb\xbf#![ \t]*/|#![ \t]*/[^\n]*\r\n", start[:256]):
        raise GramError(
            Code.COULD_NOT_RUN,
            f"the script {name} was saved for Windows (CRLF line ends or a byte order mark); "
            "convert it with dos2unix",
        )


def _check_interpreter(disk: Disk, name: str, start: bytes) -> None:
    _check_line_ends(name, start)
    shebang = re.match(rb"#![ \t]*(/\S+)", start[:256])
    if shebang and not _is_program(disk, Path(os.fsdecode(shebang[1].replace(b"\0", b"")))):
        raise GramError(
            Code.NO_EXECUTABLE,
            f"the script {name} needs {os.fsdecode(shebang[1])}, which cannot run here; "
            "correct its first line",
        )


def _check_stdin(disk: Disk, path: Path) -> None:
    if path == Path(os.devnull):
        return
    if _is_folder(disk, path) or not disk.can_access(path, os.R_OK):
        raise GramError(Code.NO_STDIN, f"stdin {path} not found or unreadable; name another file")


def _check_streams(workspace: Workspace, future_folder: Path | None) -> None:
    for stream in workspace.streams:
        destinations = stream.copies if workspace.is_spooled(stream) else [stream.file]
        for path in (place for place in destinations if isinstance(place, Path)):
            if path.parent != future_folder and not _is_writable(workspace.disk, path):
                message = f"cannot write {stream.name} to {path}; check its folder and permissions"
                raise GramError(STREAM_CODES[stream.name], message)


def _is_writable(disk: Disk, path: Path) -> bool:
    if entry := disk.entry(path):
        return not entry.is_folder and disk.can_access(path, os.W_OK)
    return _is_folder(disk, path.parent) and disk.can_access(path.parent, os.W_OK | os.X_OK)


def _is_folder(disk: Disk, path: Path) -> bool:
    return bool((entry := disk.entry(path)) and entry.is_folder)


def _is_program(disk: Disk, path: Path) -> bool:
    return bool((entry := disk.entry(path)) and entry.is_file and disk.can_access(path, os.X_OK))
