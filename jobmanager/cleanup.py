"""Removing what a finished job leaves behind. Each step can be done again."""

from contextlib import suppress
from pathlib import Path

from gram.errors import Code
from jobmanager.disk import LocalDisk
from jobmanager.failures import cause
from jobmanager.job import Files, Job
from jobmanager.joblog import JobLog
from jobmanager.shift import Shift
from jobmanager.streams import is_delivered
from jobmanager.workspace import Workspace


def clean_up(shift: Shift) -> Files:
    """Keep only what the owner has not received, unless the job is to be discarded."""
    space, job, log = shift.space, shift.job, shift.log
    shift.transfers.abandon_unfinished()
    if job.has_unsent_results and not job.discard:  # all stays as it is, for another try
        _release_inputs(space)
        space.disk.remove(space.proxy)
        return Files.KEPT
    has_run = job.started_at is not None
    unsent = has_run and job.stages_out and job.failure_code not in (0, Code.USER_CANCELLED)
    # A confined owner has no other place for results.
    keeps_scratch = not job.discard and (unsent or (has_run and job.is_confined))
    # A host that was never reached has nothing of the job's, and may never answer.
    if not space.is_remote or space.has_remote_folder.exists():
        _clean_up_where_it_ran(space, job, log, has_run, unsent)
        if space.description.scratch and not keeps_scratch:
            space.disk.remove_tree(space.description.scratch)
    kept = set() if job.discard else _wanted_streams(space)
    if space.is_remote and keeps_scratch:
        kept.add(space.has_remote_folder)
    here = LocalDisk(writer=job.id)
    if not kept:
        here.remove_tree(space.folder)
        return Files.KEPT if keeps_scratch else Files.GONE
    for path in set(space.folder.iterdir()) - kept - {space.folder / "lock"}:
        if path.is_dir() and not path.is_symlink():
            here.remove_tree(path)
        elif not path.name.startswith("sent."):
            path.unlink()
    return Files.KEPT


def _clean_up_where_it_ran(
    space: Workspace, job: Job, log: JobLog, has_run: bool, unsent: bool
) -> None:
    # `file_clean_up` acts at the job's end or never: later its names may be other files.
    if job.files is Files.IN_USE and not unsent:
        _remove_named_files(space, has_run, log)
    _release_inputs(space)
    if space.is_remote:
        space.disk.remove_tree(space.there)


def _wanted_streams(space: Workspace) -> set[Path]:
    spools = (each for each in space.streams if space.is_spooled(each) and each.file.exists())
    return {
        stream.file
        for stream in spools
        if stream.file.stat().st_size and (stream.kept or not is_delivered(space, stream))
    }


def _remove_named_files(space: Workspace, has_run: bool, log: JobLog) -> None:
    if not space.needs_clean_up.exists():
        return  # the job never began, or this has been done
    # A mistyped program must not cost its owner the input.
    staged = {transfer.destination for transfer in space.description.stage_in}
    directory = space.description.directory
    for path in space.description.clean_up:
        try:
            if has_run or path in staged:
                space.disk.remove(path)
        except OSError as error:
            log.write("WARN", f"cannot remove {path}: {cause(error)}")
    for folder in space.description.clean_up_folders * has_run:
        with suppress(OSError):  # a link on the way may lead anywhere
            if space.disk.real_path(folder.parent).is_relative_to(space.disk.real_path(directory)):
                space.disk.remove_tree(folder)
    space.needs_clean_up.unlink()


def _release_inputs(space: Workspace) -> None:
    with suppress(OSError):
        space.cache.release()
