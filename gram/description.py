"""A request as checked, typed values, with every path made absolute."""

import enum
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from gram.attributes import Attributes, plain_texts
from gram.errors import Code
from gram.locations import CACHE_SCHEME, Kept, Location, Url, is_url, local_path, parse_url
from gram.states import Hold, hold_named
from rsl.errors import quoted
from rsl.tree import Sequence

MAX_DESTINATIONS = 16
LOG_LEVELS = ("FATAL", "ERROR", "WARN", "INFO", "DEBUG", "TRACE")

_DEFAULT_EXPIRATION = 4 * 3600
_NOWHERE = Path(os.devnull)


class JobType(enum.StrEnum):
    SINGLE = "single"
    MULTIPLE = "multiple"
    MPI = "mpi"
    CONDOR = "condor"


@dataclass(frozen=True)
class StageIn:
    source: Path | Url
    destination: Path


@dataclass(frozen=True)
class StageOut:
    source: Path | Kept
    destination: Path | Url


@dataclass(frozen=True, kw_only=True)
class JobDescription:
    executable: Path | Url
    arguments: tuple[str, ...]
    directory: Path
    environment: Mapping[str, str]
    library_path: tuple[str, ...]
    stdin: Path | Url
    stdout: tuple[Location, ...]
    stderr: tuple[Location, ...]

    count: int
    job_type: JobType
    host_count: int | None
    queue: str | None
    project: str | None
    priority: int
    max_seconds: float | None  # wall or CPU time, as the adapter sees fit
    max_wall_seconds: float | None
    max_cpu_seconds: float | None
    min_megabytes: int | None
    max_megabytes: int | None

    stage_in: tuple[StageIn, ...]
    stage_in_shared: tuple[StageIn, ...]
    stage_out: tuple[StageOut, ...]
    clean_up: tuple[Path, ...]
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
    def processes(self) -> int:
        return 1 if self.job_type is JobType.SINGLE else self.count

    @property
    def stages_in(self) -> bool:
        fetched = isinstance(self.executable, Url) or isinstance(self.stdin, Url)
        return fetched or bool(self.stage_in or self.stage_in_shared)


def scratch_directory(base: str, home: Path, job_id: int) -> Path:
    return local_path(base, home, home) / f"gram_scratch_{job_id}"


def describe(given: Attributes, home: Path, job_id: int) -> JobDescription:
    """Raises `GramError`. Looks at no file, so it gives the same result in any process."""
    _check_inert(given)
    files = _Files(given, home, home)
    stdout, stderr = files.stream("stdout"), files.stream("stderr")
    scratch, cache = given.text("scratch_dir"), given.text("gass_cache")
    expiration = given.whole_number("expiration")
    least, most = given.whole_number("min_memory"), given.whole_number("max_memory")
    if least and most and least > most:
        given.refuse("min_memory", f"is more than max_memory; give at most {most}")
    return JobDescription(
        executable=files.executable(),
        arguments=tuple(given.texts("arguments")),
        directory=files.directory,
        environment=_environment(given),
        library_path=tuple(filter(None, given.texts("library_path"))),
        stdin=files.readable("stdin", given.text("stdin") or os.devnull),
        stdout=stdout,
        stderr=stderr,
        count=given.whole_number("count", least=1, code=Code.COUNT_NOT_A_NUMBER) or 1,
        job_type=JobType(given.choice("job_type", *JobType) or JobType.MULTIPLE),
        host_count=given.whole_number("host_count") or None,
        queue=_label(given, "queue"),
        project=_label(given, "project"),
        priority=given.whole_number("priority", least=-(10**9)) or 0,
        max_seconds=given.minutes_as_seconds("max_time"),
        max_wall_seconds=given.minutes_as_seconds("max_wall_time"),
        max_cpu_seconds=given.minutes_as_seconds("max_cpu_time"),
        min_megabytes=least or None,
        max_megabytes=most or None,
        stage_in=files.stage_in("file_stage_in"),
        stage_in_shared=files.stage_in("file_stage_in_shared"),
        stage_out=files.stage_out(streams=stdout + stderr),
        clean_up=tuple(files.path("file_clean_up", name) for name in given.texts("file_clean_up")),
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


def describe_redirection(given: Attributes, home: Path, directory: Path) -> Redirection:
    files = _Files(given, home, directory)
    for name in ("stdout_position", "stderr_position"):
        if given.whole_number(name):
            given.refuse(name, "must be 0; a stream is always sent again from its start")
    streams = (files.stream(name) if name in given else None for name in ("stdout", "stderr"))
    return Redirection(next(streams), next(streams), given.text("remote_io_url"))


def _check_inert(given: Attributes) -> None:
    """Attributes that change nothing in a new job."""
    for name in ("restart", "restart_contacts", "stdout_position", "stderr_position"):
        if name in given:
            given.refuse(name, "has no meaning in a new job; remove it", Code.NOT_FOR_SUBMIT)
    given.flag("save_state")  # every job's state is saved
    given.choice("gram_my_job", "collective", "independent")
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


def _label(given: Attributes, name: str) -> str | None:
    if (text := given.text(name)) and not text.isprintable():
        given.refuse(name, f"has a control character in {quoted(text)}; remove it")
    return text


def _log_levels(given: Attributes) -> frozenset[str]:
    levels = frozenset(re.findall(r"[^|\s]+", " ".join(given.texts("log_level")).upper()))
    for level in sorted(levels.difference(LOG_LEVELS)):
        given.refuse("log_level", f"cannot be {quoted(level)}; use {'|'.join(LOG_LEVELS)}")
    return levels


class _Files:
    """The attributes that name files."""

    def __init__(self, given: Attributes, home: Path, start: Path) -> None:
        self._given, self._home = given, home
        self.directory = start
        self.directory = self.path("directory", given.text("directory") or ".")

    def location(self, name: str, text: str) -> Location:
        if not text:
            self._given.refuse(name, "has an empty file name; give one")
        try:
            return parse_url(text) if is_url(text) else local_path(text, self.directory, self._home)
        except ValueError as error:
            self._given.refuse(name, error)

    def path(self, name: str, text: str) -> Path:
        if not isinstance(location := self.location(name, text), Path):
            self._given.refuse(name, f"needs a path at the site in place of {quoted(text)}")
        return location

    def readable(self, name: str, text: str) -> Path | Url:
        if isinstance(location := self.location(name, text), Kept):
            self._given.refuse(name, f"cannot use {quoted(text)}; give an https or file URL")
        return location

    def executable(self) -> Path | Url:
        if (text := self._given.text("executable")) is None:
            complaint = "is missing; add one such as (executable=/bin/date)"
            self._given.refuse("executable", complaint, Code.EXECUTABLE_NOT_GIVEN)
        return self.readable("executable", text)

    def stream(self, name: str) -> tuple[Location, ...]:
        """`destination`, `x-gass-cache-URL tag`, or several of those in parentheses."""
        values = self._given.values(name)
        groups = [value.values if isinstance(value, Sequence) else values for value in values]
        if len(groups) > MAX_DESTINATIONS:
            self._given.refuse(name, f"has more than {MAX_DESTINATIONS} destinations; use fewer")
        destinations = dict.fromkeys(self._destination(name, plain_texts(each)) for each in groups)
        return tuple(destination for destination in destinations if destination != _NOWHERE)

    def _destination(self, name: str, texts: list[str] | None) -> Location:
        if texts:
            location = self.location(name, texts[0])
            if location == Path("/dev", name):  # at the site that is nobody's, so keep it
                location = Kept(f"{CACHE_SCHEME}://{name}")
            if len(texts) == 1 or (len(texts) == 2 and is_url(texts[0])):
                return location
        self._given.refuse(
            name, f"takes one destination, or several as in ({name}=(one)(two)); quote any blanks"
        )

    def _url(self, name: str, text: str) -> Path | Url:
        if not is_url(text):
            self._given.refuse(
                name,
                f"needs a URL in place of {quoted(text)}; "
                "write $(GLOBUSRUN_GASS_URL)/path for a file of yours, file:/path for the site's",
            )
        return self.readable(name, text)

    def stage_in(self, name: str) -> tuple[StageIn, ...]:
        pairs = self._given.pairs(name, "(URL path)")
        return tuple(StageIn(self._url(name, url), self.path(name, path)) for url, path in pairs)

    def stage_out(self, streams: tuple[Location, ...]) -> tuple[StageOut, ...]:
        name, transfers = "file_stage_out", []
        for path, url in self._given.pairs(name, "(path URL)"):
            source = self.location(name, path)
            if not isinstance(source, Kept) or source not in streams:
                source = self.path(name, path)
            transfers.append(StageOut(source, self._url(name, url)))
        return tuple(transfers)
