"""A request as checked, typed values, with every path made absolute."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from gram.attributes import Attributes
from gram.checksums import Checksum
from gram.contacts import JobContact
from gram.errors import Code, GramError
from gram.file_attributes import FileAttributes, StageIn, StageOut
from gram.locations import Location, fresh_directory, local_path, scratch_directory
from gram.resources import Resources, read_resources
from gram.states import Hold, hold_named
from gram.subjob import Part, read_part
from rsl.errors import quoted

MAX_AWAITED = 1000
LOG_LEVELS = ("FATAL", "ERROR", "WARN", "INFO", "DEBUG", "TRACE")

_DEFAULT_EXPIRATION = 4 * 3600


@dataclass(frozen=True, kw_only=True)
class JobDescription:
    executable: Location
    executable_checksum: Checksum | None
    arguments: tuple[str, ...]
    directory: Path
    is_fresh: bool  # the directory is the job's own, and stays while it holds results
    creates_directory: bool
    environment: Mapping[str, str]
    library_path: tuple[str, ...]
    stdin: Location
    stdin_checksum: Checksum | None
    is_interactive: bool  # its stdin comes as it runs
    stdout: tuple[Location, ...]
    stderr: tuple[Location, ...]

    resources: Resources
    part: Part
    depends_on: tuple[str, ...]  # the ids, or their first digits, of jobs that must succeed first
    runs_after: tuple[str, ...]  # and of jobs that must end first
    requires_queue: bool  # a service that has no queues must refuse `queue`

    stage_in: tuple[StageIn, ...]
    stage_in_shared: tuple[StageIn, ...]
    stage_out: tuple[StageOut, ...]
    sync_out: tuple[StageOut, ...]  # each from a pattern to a folder
    results: Mapping[str, Path]  # the names that the owner will fetch, each with its path
    stages_with_proxy: bool
    clean_up: tuple[Path, ...]
    clean_up_folders: tuple[Path, ...]
    scratch: Path | None
    cache: Path | None
    remote_io_url: str | None

    dry_run: bool
    holds: Hold
    commit_seconds: int  # 0 without two-phase commit
    expiration_seconds: int
    username: str | None
    save_description: bool
    log_pattern: str | None
    log_levels: frozenset[str]

    @property
    def outputs(self) -> list[Location]:
        """Return each file that is to be staged out or fetched."""
        return [*(each.source for each in self.stage_out), *self.results.values()]

    @property
    def stages_in(self) -> bool:
        fetched = not (isinstance(self.executable, Path) and isinstance(self.stdin, Path))
        return fetched or bool(self.stage_in or self.stage_in_shared)


def describe(given: Attributes, home: Path, job_id: int) -> JobDescription:
    """Raises `GramError`. Looks at no file, so it gives the same result in any process."""
    _check_inert(given)
    files = FileAttributes(given, home, home)
    stdout, stderr = files.stream("stdout"), files.stream("stderr")
    scratch, cache = given.text("scratch_dir"), given.text("gass_cache")
    if given.flag("interactive") and "stdin" in given:
        given.refuse("interactive", "and stdin are two sources of input; remove one")
    expiration = given.whole_number("expiration")
    executable, stdin = (
        files.executable(),
        files.one_file("stdin", given.text("stdin") or os.devnull),
    )
    return JobDescription(
        executable=executable,
        executable_checksum=files.checksum_of("executable", executable),
        arguments=tuple(given.texts("arguments")),
        directory=files.directory,
        is_fresh=files.directory == fresh_directory(home, job_id),
        creates_directory=given.flag("create_directory"),
        environment=_environment(given),
        library_path=tuple(filter(None, given.texts("library_path"))),
        stdin=stdin,
        stdin_checksum=files.checksum_of("stdin", stdin),
        is_interactive=given.flag("interactive"),
        stdout=stdout,
        stderr=stderr,
        resources=read_resources(given),
        part=read_part(given),
        depends_on=_job_ids(given, "depends_on"),
        runs_after=_job_ids(given, "runs_after"),
        requires_queue=given.flag("require_queue"),
        stage_in=files.stage_in("file_stage_in"),
        stage_in_shared=files.stage_in("file_stage_in_shared"),
        stage_out=files.stage_out(),
        sync_out=files.sync_out(),
        results=files.results(),
        stages_with_proxy="stage_with_proxy" not in given or given.flag("stage_with_proxy"),
        clean_up=files.clean_up(),
        clean_up_folders=files.clean_up_folders(),
        scratch=scratch_directory(scratch, home, job_id) if scratch else None,
        cache=local_path(cache, home, home) if cache else None,
        remote_io_url=given.text("remote_io_url"),
        dry_run=given.flag("dry_run"),
        holds=_holds(given),
        commit_seconds=given.whole_number("two_phase") or 0,
        expiration_seconds=_DEFAULT_EXPIRATION if expiration is None else expiration,
        username=given.text("username"),
        save_description=given.flag("save_job_description"),
        log_pattern=given.text("log_pattern"),
        log_levels=_log_levels(given),
    )


@dataclass(frozen=True)
class Redirection:
    """What a restart or an update of the streams changes. None leaves a thing as it is."""

    stdout: tuple[Location, ...] | None = None
    stderr: tuple[Location, ...] | None = None
    remote_io_url: str | None = None
    stage_out: tuple[StageOut, ...] = ()  # besides those of the request


def describe_redirection(given: Attributes, home: Path, directory: Path) -> Redirection:
    files = FileAttributes(given, home, directory)
    for name in ("stdout_position", "stderr_position"):
        if given.whole_number(name):
            given.refuse(name, "must be 0; a stream is always sent again from its start")
    streams = (files.stream(name) if name in given else None for name in ("stdout", "stderr"))
    stdout, stderr = streams
    return Redirection(stdout, stderr, given.text("remote_io_url"), files.stage_out())


def _check_inert(given: Attributes) -> None:
    """Attributes that change nothing in a new job."""
    for name in ("restart", "restart_contacts", "stdout_position", "stderr_position"):
        if name in given:
            given.refuse(name, "has no meaning in a new job; remove it", Code.NOT_FOR_SUBMIT)
    given.flag("save_state")  # every job's state is saved
    given.whole_number("proxy_timeout")  # a job outlives its proxy


def _environment(given: Attributes) -> dict[str, str]:
    environment = dict(given.pairs("environment", '(NAME value)(EMPTY "")'))
    for name in environment:
        if not name or "=" in name:
            given.refuse("environment", f"cannot hold the name {quoted(name)}; write (NAME value)")
    return environment


def _holds(given: Attributes) -> Hold:
    holds = Hold(0)
    for word in given.texts("hold_state"):
        if (step := hold_named(word)) is None:
            choices = ", ".join(each.word for each in Hold)
            given.refuse("hold_state", f"cannot be {quoted(word)}; choose from {choices}")
        holds |= step
    return holds


def _job_ids(given: Attributes, name: str) -> tuple[str, ...]:
    if len(texts := given.texts(name)) > MAX_AWAITED:
        given.refuse(name, f"names more than {MAX_AWAITED} jobs; put a job between")
    try:
        return tuple(map(_job_id, texts))
    except GramError as error:
        given.refuse(name, f"takes the contacts of jobs, or 4 to 15 digits of their ids: {error}")


def _job_id(text: str) -> str:
    if re.fullmatch("[0-9]{4,15}", text.strip()):
        return text.strip()
    return f"{JobContact.parse(text).second:015}"  # so that a short id does not pass for a prefix


def _log_levels(given: Attributes) -> frozenset[str]:
    levels = frozenset(re.findall(r"[^|\s]+", " ".join(given.texts("log_level")).upper()))
    for level in sorted(levels.difference(LOG_LEVELS)):
        given.refuse("log_level", f"cannot be {quoted(level)}; use {'|'.join(LOG_LEVELS)}")
    return levels
