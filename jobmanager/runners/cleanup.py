"""Removing what a finished job leaves behind, except its results. Each step can be done again."""

import enum
from contextlib import suppress
from pathlib import Path

from gram.errors import Code
from gram.locations import CacheUrl, matches
from gram.results import Results
from gram.states import State
from jobmanager.model.job import Job
from jobmanager.model.record import Files
from jobmanager.model.reports import Report
from jobmanager.runners.manager_run import Shift
from jobmanager.staging.stage_out import results_of
from jobmanager.staging.streams import is_delivered
from jobmanager.tasks.results import ResultFiles
from jobmanager.workspace.disk import LocalDisk
from jobmanager.workspace.failures import cause
from jobmanager.workspace.job_log import JobLog
from jobmanager.workspace.layout import Stream, Workspace


class _Left(enum.Enum):
    """What stays of the files that a job has made."""

    NOTHING = enum.auto()
    PASSED_OVER = enum.auto()  # until the job expires
    UNFETCHED = enum.auto()  # until the owner fetches them


def clean_up(shift: Shift) -> Report:
    """Keep only what the owner has not received, unless the job is to be discarded."""
    space, job = shift.space, shift.job
    shift.transfers.abandon_unfinished()
    if job.has_unsent_results and not job.control.discard:  # all stays as it is, for another try
        _release_inputs(space)
        with suppress(OSError):  # the disk may be full
            space.kept_for_retry.touch()
        space.disk.remove(space.proxy)
        return _report(space, job, _Left.UNFETCHED if job.may_have_files else _Left.PASSED_OVER)
    left = _Left.NOTHING
    # A host that was never reached has nothing of the job's, and may never answer.
    if not space.is_remote or space.has_remote_folder.exists():
        left = _clean_up_where_it_ran(space, job, shift.log)
    kept = set() if job.control.discard else {each.file for each in _kept_streams(space)}
    if left is not _Left.NOTHING:
        kept |= {space.inputs, space.has_remote_folder}
    here = LocalDisk(writer=job.id)
    if not kept:
        here.remove_tree(space.folder)
        return Report(files=Files.GONE)
    for path in set(space.folder.iterdir()) - kept - {space.folder / "lock"}:
        if path.is_dir() and not path.is_symlink():
            here.remove_tree(path)
        elif not path.name.startswith("sent."):
            path.unlink()
    return _report(space, job, left)


def _report(space: Workspace, job: Job, left: _Left) -> Report:
    results = Results.FILES if left is _Left.UNFETCHED else Results(0)
    for stream in _kept_streams(space):
        if not job.spec.is_helper and not _has_reached_owner(space, job, stream):
            results |= Results[stream.file.name.upper()]  # the two streams may share one file
    return Report(files=Files.KEPT, results=results, keeps_directory=left is not _Left.NOTHING)


def _clean_up_where_it_ran(space: Workspace, job: Job, log: JobLog) -> _Left:
    description = space.description
    # What the owner has asked to have deleted is spared, unless the owner has ended the job.
    is_cut_short = (
        _may_have_run(space, job)
        and job.has_unsent_files
        and job.status.failure_code != Code.USER_CANCELLED
    )
    if not is_cut_short:
        _remove_named_files(space, job, log)
    _release_inputs(space)
    if space.is_remote:
        space.disk.remove_tree(space.there)
    left = _what_stays(space, job, is_cut_short) if job.may_submit else _Left.NOTHING
    if description.is_fresh and left is _Left.NOTHING:
        space.disk.remove_tree(description.directory)
    needs_scratch = left is not _Left.NOTHING and (is_cut_short or description.results)
    if description.scratch and not needs_scratch:
        space.disk.remove_tree(description.scratch)
    return left


def _may_have_run(space: Workspace, job: Job) -> bool:
    """A job from a backup may have left files in its directory, though no start of it is stored."""
    place = space.description.scratch or space.description.directory
    return job.has_run or (job.status.is_restored and bool(space.disk.entry(place)))


def _what_stays(space: Workspace, job: Job, is_cut_short: bool) -> _Left:
    """Decide what stays. Inputs are removed here if only passed-over files are to stay."""
    description = space.description
    keeps_scratch = is_cut_short and description.scratch is not None
    if job.control.discard or not (description.is_fresh or description.results or keeps_scratch):
        return _Left.NOTHING
    files = ResultFiles(space)
    if job.has_collected_files:
        if keeps_scratch:
            return _Left.PASSED_OVER
        if not (description.is_fresh and job.status.has_skipped_files):
            return _Left.NOTHING
        return _Left.NOTHING if files.remove_inputs() else _Left.PASSED_OVER
    if _may_have_run(space, job) and (description.results or keeps_scratch):
        return _Left.UNFETCHED
    if job.state is State.DONE and description.stage_out:
        if not files.count_others(files.select(files.staged_out_names())):
            return _Left.NOTHING
        files.remove_inputs()
        return _Left.PASSED_OVER
    # A disk that lags may hide a file from a listing, but it will not remove that file's folder.
    return _Left.UNFETCHED if any(files.made()) or not files.remove_inputs() else _Left.NOTHING


def _kept_streams(space: Workspace) -> list[Stream]:
    spools = (each for each in space.streams if space.is_spooled(each) and each.file.exists())
    return [
        stream
        for stream in spools
        if stream.file.stat().st_size and (stream.kept or not is_delivered(space, stream))
    ]


def _has_reached_owner(space: Workspace, job: Job, stream: Stream) -> bool:
    """Return True if the stream has been copied or staged out to a place that the owner named."""
    sharing = [each for each in space.streams if each.file == stream.file]
    if any(each.copies and is_delivered(space, each) for each in sharing):
        return True
    sources = (each.source for each in results_of(space) if isinstance(each.source, CacheUrl))
    return job.state is State.DONE and any(space.stream_named(each) in sharing for each in sources)


def _remove_named_files(space: Workspace, job: Job, log: JobLog) -> None:
    """Carry out `file_clean_up`, once: later its names may belong to other files.

    A file that is also named as a result is removed when it has been fetched.
    """
    description, is_fetched = space.description, job.has_collected_files
    is_at_end = job.status.files is Files.IN_USE and space.needs_clean_up.exists()

    def is_due(path: Path) -> bool:
        if job.has_run and _holds_results(space, path):
            return (is_at_end and (is_fetched or job.control.discard)) or job.has_files_to_remove
        return is_at_end

    # A mistyped program must not cost its owner the input.
    staged = {transfer.destination for transfer in description.stage_in}
    for path in filter(is_due, description.clean_up):
        try:
            if job.has_run or path in staged:
                space.disk.remove(path)
        except OSError as error:
            log.write("WARN", f"cannot remove {path}: {cause(error)}")
    for folder in filter(is_due, description.clean_up_folders if job.has_run else ()):
        with suppress(OSError):  # a link on the way may lead anywhere
            parent, directory = map(space.disk.real_path, [folder.parent, description.directory])
            if parent.is_relative_to(directory):
                space.disk.remove_tree(folder)
    space.needs_clean_up.unlink(missing_ok=True)


def _holds_results(space: Workspace, path: Path) -> bool:
    """Return True if the path is one of the named results, lies in one, or contains one."""
    named = (each for each in space.description.results.values() if each != space.own_directory)
    return any(
        result.is_relative_to(path)
        or any(
            step == result or (step.parent == result.parent and matches(step.name, result.name))
            for step in (path, *path.parents)
        )
        for result in named
    )


def _release_inputs(space: Workspace) -> None:
    with suppress(OSError):
        space.cache.release()
