"""The fetching of an ended job's results, and the confirmation to its site."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from clients.jobs.https_job import HttpsJob, results_in, status_in
from clients.jobs.requests import STREAMS
from clients.results import pending
from clients.results.download import ResultEntry, ResultsResponse
from clients.results.plan import OutputPlan
from clients.results.user_log import log_end
from clients.results.writer import FetchJournal, ResultWriter
from clients.transport.retry import is_temporary, with_retries
from gram.attempts import attempts_in, output_that_counts
from gram.errors import Code, GramError
from gram.moved import Moved
from gram.tasks import TaskStatus
from rsl.errors import printable, quoted

_MAX_NAMED = 5


@dataclass(frozen=True, kw_only=True)
class FetchOptions:
    plan: OutputPlan | None = None  # for a job that has none among the user's pending outputs
    to: str | None = None  # a folder to use instead of the plan's
    with_files: bool = True  # if not, only a submit file's streams and log are written
    is_explicit: bool = False  # true for `fetch`, which downloads more than `wait` does
    is_attached: bool = False  # true for `run`, whose user wants only what the plan names
    on_progress: Callable[[Moved], object] = field(default=lambda _: None)
    is_protected: Callable[[Path], bool] = field(default=lambda _: False)
    on_arrival: Callable[[Path], object] = field(default=lambda _: None)

    # These are for an array.
    after: int = 0  # the cursor of an earlier fetch, whose tasks are left out
    is_early: bool = False  # true if another fetch follows at the job's end
    on_task: Callable[[TaskStatus], object] | None = None  # called once its results have arrived


@dataclass(frozen=True)
class FetchOutcome:
    places: dict[Path, Path] = field(default_factory=dict)  # each file, by its planned path
    notices: list[str] = field(default_factory=list)  # about files saved under other names
    error: GramError | None = None  # why some results were not fetched
    cursor: int = 0

    @property
    def files(self) -> list[Path]:
        return list(self.places.values())


class JobFetcher:
    """One fetch of one job's results."""

    def __init__(self, job: HttpsJob, journal: FetchJournal, options: FetchOptions) -> None:
        self._job, self._journal, self._options = job, journal, options
        self._status = status_in(job.fields)
        self._results = results = results_in(job.fields)
        self._plan = plan = self._choose_plan()
        self._writer = ResultWriter(
            journal=journal,
            top=Path(plan.directory),
            submitted_at=plan.submitted_at,
            suffix=f"{plan.cluster}.{plan.process}" if plan.cluster else job.fields["id"][:8],
            # An equal file may be from an earlier fetch, or the job may have run in this folder.
            drops_copies=not (results.has_files and results.expects_fetch and results.directory),
            is_protected=options.is_protected,
            on_arrival=options.on_arrival,
        )
        self._errors: list[str] = []
        self._missing: list[str] = []
        self._moved, self._has_others = Moved(), True
        self._cannot_write = False

    def _choose_plan(self) -> OutputPlan:
        if not (plan := pending.plan_of(self._job.contact)):
            plan = self._options.plan or OutputPlan.for_unknown_job()
            plan = replace(plan, stdout=None, stderr=None, log=None)  # These are already written.
        if self._options.is_explicit:
            names = None if self._results.has_unsent_files else plan.names
            plan = replace(plan, names=names, folders=True)
        return plan.moved_to(os.path.abspath(self._options.to)) if self._options.to else plan

    def run(self) -> FetchOutcome:
        results, options = self._results, self._options
        if results.is_cleaned:
            return self._without_results()
        has_more = options.is_explicit and (results.has_other_files or results.has_unsent_files)
        takes_files = options.with_files and (results.has_files or has_more)
        arrived = len(self._journal)
        if error := self._make_destination():
            return FetchOutcome(error=error)
        self._write_streams()
        self._write_log()
        if takes_files and self._plan.names != []:
            self._write_files(skip=arrived)
        with self._collecting_errors():
            self._writer.sync()
        self._confirm_if_whole(takes_files)
        return self._outcome()

    def _make_destination(self) -> GramError | None:
        try:
            if self._options.to:
                os.makedirs(self._options.to, exist_ok=True)
        except OSError as error:
            message = f"cannot create the folder {self._options.to}: {error.strerror}; name another"
            return GramError(Code.STAGING_OUT, printable(message))
        return None

    def _confirm_if_whole(self, has_files: bool) -> None:
        # If a name is missing, it may be misspelt, and the other files may be what was meant.
        if not self._errors and not (self._missing and self._has_others):
            self._confirm(has_files)
        elif not self._errors:
            pending.mark(self._job.contact, pending.Mark.LACKS_RESULTS)

    def _outcome(self) -> FetchOutcome:
        return FetchOutcome(self._writer.places, self._notices(), self._error())

    def _without_results(self) -> FetchOutcome:
        """Finish with a job that has been cleaned, by its owner or at the site's limit."""
        if not self._job.has_tasks:
            self._write_log()
        removed = self._results.removed
        if removed:
            with_retries(lambda: self._job.collect(removed))
        pending.finish(self._job.contact)
        return FetchOutcome(
            error=GramError(Code.OUTPUT_NOT_KEPT, self._results.removal_message)
            if removed
            else None
        )

    def _confirm(self, has_files: bool) -> None:
        """Tell the site what was fetched. It keeps what the user neither received nor declined."""
        options, plan = self._options, self._plan
        has_rest = (self._results.has_unsent_files and not options.is_explicit) or (
            self._has_others and not (plan.folders or options.is_attached)
        )
        streams = [
            name
            for name in STREAMS
            if options.is_attached or (getattr(plan, name) and self._status.has_run)
        ]
        kinds = ["files", *streams] if has_files and not has_rest else streams
        with_retries(
            lambda: self._job.collect(
                kinds, self._moved, keep_others=self._has_others, some_files=has_files and has_rest
            )
        )
        if has_files or not results_in(self._job.fields).has_files:
            is_in_place = not (options.to or self._writer.rename_notices)
            pending.finish(self._job.contact, is_in_place=is_in_place)

    def _write_streams(self) -> None:
        paths = dict.fromkeys([self._plan.stdout, self._plan.stderr])
        for path in filter(None, paths if self._status.has_run else ()):
            if not self._writer.has("stream", Path(path), []):
                with self._collecting_errors(Path(path)):
                    with_retries(partial(self._write_stream, path))

    def _write_stream(self, path: str) -> None:
        """Write stdout, stderr or both to `path`, as the plan says."""
        sizes = dict(zip(STREAMS, self._status.stream_sizes or (0, 0), strict=True))
        names = [name for name in STREAMS if getattr(self._plan, name) == path and sizes[name]]
        is_streamed = any(getattr(self._plan, name) == path for name in self._plan.streamed)
        # The stream that has begun to arrive comes first, so that the file only grows.
        names.sort(key=lambda name: name not in self._plan.streamed)
        attempts = [] if is_streamed else attempts_in(self._job.fields)
        chunks = (
            chunk
            for name in names
            for start, end in output_that_counts(attempts, name)
            for chunk in self._job.peek_part(name, start, end)
        )
        self._writer.save(
            "stream", Path(path), [], chunks, is_expendable=not names, may_extend=is_streamed
        )

    def _write_log(self) -> None:
        if self._plan.log and not self._journal.place_of("log"):
            with self._collecting_errors():
                log_end(self._plan, self._job)
                self._journal.record("log", Path(self._plan.log))

    def _write_files(self, skip: int) -> None:
        """Download the files. `skip` estimates how many entries an earlier fetch has saved."""
        earlier_errors = len(self._errors)

        def try_once() -> int | None:
            del self._errors[earlier_errors:], self._missing[:]
            return self._download(skip)

        with self._collecting_errors():
            while (first_missing := with_retries(try_once)) is not None:
                skip = first_missing

    def _download(self, skip: int) -> int | None:
        """Download once. Return the number of the first skipped entry that is needed, if any."""
        plan = self._plan
        with closing(self._job.results(plan.names, folders=plan.folders, skip=skip)) as chunks:
            download = ResultsResponse(chunks)
            self._moved = Moved(0, download.bytes, 0, download.files)
            self._has_others = download.others > 0
            for number, entry in enumerate(download.entries()):
                if not self._save_entry(entry, download) and number < skip:
                    return number
        return None

    def _save_entry(self, entry: ResultEntry, download: ResultsResponse) -> bool:
        """Save one entry. Return False if the site skipped content that is needed."""
        label, key = self._label_of(entry), self._key_of(entry)
        if entry.kind == "missing":
            if self._misses_results:
                self._missing.append(f"{label}: {entry.error}")
            return True
        try:
            if entry.kind not in ("file", "folder", "skipped"):
                raise ValueError(entry.error)
            chosen, parts = self._place_of(entry)
        except (ValueError, OSError) as error:
            self._errors.append(f"{label}: {error}")
            return True
        with self._collecting_errors(chosen.joinpath(*parts)):
            if entry.kind == "folder":
                self._writer.make_folder(chosen, parts)
            elif self._writer.has(key, chosen, parts):
                self._count(entry.size, files=1)
            elif entry.kind == "skipped":
                self._errors.append(f"{label}: the site did not send it")
                return False
            else:
                self._writer.save(
                    *(key, chosen, parts, self._counted(download.content())),
                    is_program=entry.is_program,
                    is_expendable=entry.is_input,
                )
                self._count(0, files=1)
        return True

    @property
    def _misses_results(self) -> bool:
        """True if a result that does not exist is an error."""
        return self._status.has_run

    def _label_of(self, entry: ResultEntry) -> str:
        return quoted(entry.path if entry.kind != "missing" and entry.path else entry.name)

    def _key_of(self, entry: ResultEntry) -> str:
        return entry.name

    def _place_of(self, entry: ResultEntry) -> tuple[Path, list[str]]:
        return self._plan.place_of(entry.name, entry.path, is_folder=entry.kind == "folder")

    def _counted(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            self._count(len(chunk))
            yield chunk

    def _count(self, size: int, files: int = 0) -> None:
        moved = self._moved
        self._moved = replace(moved, bytes=moved.bytes + size, files=moved.files + files)
        self._options.on_progress(self._moved)

    @contextmanager
    def _collecting_errors(self, place: Path | None = None) -> Iterator[None]:
        """Record an error and go on with other results, but raise a temporary network error."""
        try:
            yield
        except GramError as error:
            if is_temporary(error):
                raise
            self._errors.append(str(error))
        except OSError as error:
            name, self._cannot_write = place or error.filename or self._plan.directory, True
            self._errors.append(f"cannot write {name}: {error.strerror or error}")

    def _notices(self) -> list[str]:
        notices = list(map(printable, self._writer.rename_notices))
        if more := len(notices[_MAX_NAMED:]):
            suffix = self._writer.suffix
            notices[_MAX_NAMED:] = [f"{more:,} more results are saved with the suffix .{suffix}"]
        return notices

    def _error(self) -> GramError | None:
        if not (problems := [*self._errors, *self._missing]):
            return None
        named = "; ".join(problems[:_MAX_NAMED])
        more = f"; and {len(problems) - _MAX_NAMED:,} more" if problems[_MAX_NAMED:] else ""
        hint = "; fix that, or use gramway fetch --to FOLDER" if self._cannot_write else ""
        message = printable(f"not all of the job's results could be fetched: {named}{more}{hint}")
        return GramError(Code.STAGING_OUT, message)
