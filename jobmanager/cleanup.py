"""Removing what a finished job leaves behind. Each step can be done again."""

import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path

from gass.files import partial_name
from gram.errors import Code
from jobmanager.job import Files, Job
from jobmanager.joblog import JobLog
from jobmanager.staging import cause
from jobmanager.streams import is_delivered
from jobmanager.workspace import Workspace


def clean_up(space: Workspace, job: Job, log: JobLog) -> Files:
    """Keep only what the owner has not received, unless the job is to be discarded."""
    has_run = job.scheduler_id is not None
    unsent = has_run and job.stages_out and job.failure_code not in (0, Code.USER_CANCELLED)
    # `file_clean_up` acts at the job's end or never: later its names may be other files.
    if job.files is Files.IN_USE and not unsent:
        _remove_named_files(space, has_run, log)
    _release_inputs(space)
    if space.description.scratch and (job.discard or not unsent):
        _remove_tree(space.description.scratch)
    kept = set() if job.discard else _wanted_streams(space)
    if not kept:
        _remove_tree(space.folder)
        return Files.KEPT if unsent and not job.discard else Files.GONE
    for path in set(space.folder.iterdir()) - kept - {space.folder / "lock"}:
        if path.is_dir() and not path.is_symlink():
            _remove_tree(path)
        elif not path.name.startswith("sent."):
            path.unlink()
    return Files.KEPT


def _wanted_streams(space: Workspace) -> set[Path]:
    return {
        stream.file
        for stream, size in zip(space.streams, space.stream_sizes(), strict=True)
        if size and space.is_spooled(stream) and (stream.kept or not is_delivered(space, stream))
    }


def _remove_named_files(space: Workspace, has_run: bool, log: JobLog) -> None:
    if not space.needs_clean_up.exists():
        return  # the job never began, or this has been done
    # A mistyped program must not cost its owner the input.
    staged = {transfer.destination for transfer in space.description.stage_in}
    for path in space.description.clean_up:
        try:
            if has_run or path in staged:
                path.unlink(missing_ok=True)
        except OSError as error:
            log.write("WARN", f"cannot remove {path}: {cause(error)}")
    space.needs_clean_up.unlink()


def _release_inputs(space: Workspace) -> None:
    for transfer in space.description.stage_in:
        with suppress(OSError):
            partial_name(transfer.destination, space.job_id).unlink()
    with suppress(OSError):
        space.cache.release(each.destination for each in space.description.stage_in_shared)


def _remove_tree(top: Path) -> None:
    with suppress(OSError):
        if top.is_symlink() or top.lstat().st_uid != os.getuid():
            return
        shutil.rmtree(top, ignore_errors=True)
        if top.exists():  # the job has made some folders read-only
            top.chmod(stat.S_IRWXU)
            for parent, folders, _ in os.walk(top):
                for folder in (Path(parent, name) for name in folders):
                    if not folder.is_symlink():
                        folder.chmod(stat.S_IRWXU)
            shutil.rmtree(top, ignore_errors=True)
