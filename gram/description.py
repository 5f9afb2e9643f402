"""The job description: a request as checked, typed values, with every path made absolute."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from gram.arrays import Array, read_array
from gram.attributes import Attributes
from gram.batch_script import NO_SYSTEM
from gram.checksums import Checksum
from gram.contacts import HOST, JobContact
from gram.containers import Image, read_image
from gram.errors import Code, GramError
from gram.file_attributes import FileAttributes, StageIn, StageOut
from gram.locations import (
    Location,
    Url,
    is_fresh_directory,
    local_path,
    scratch_directory,
)
from gram.resources import Resources, read_resources
from gram.restarts import RestartPolicy, read_restart_policy
from gram.states import Hold, hold_named
from gram.subjob import SubjobRole, read_role
from rsl.errors import quoted

MAX_DEPENDENCIES = 1000
LOG_LEVELS = ("FATAL", "ERROR", "WARN", "INFO", "DEBUG", "TRACE")

MAX_EXCLUSIONS = 200
_DEFAULT_EXPIRATION = 4 * 3600
_MODULE = r"\w[!-~]*"
_BARE_NAME = r"\w[^/=]*"


@dataclass(frozen=True, kw_only=True)
class JobDescription:
    executable: Location
    executable_checksum: Checksum | None
    script: str | None  # the program's text; `executable` then only gives it a name
    is_bare_name: bool  # the executable has no folder, so it may be on the job's PATH
    ignores_directives: bool
    image: Image | None  # of the container in which the program runs
    modules: tuple[str, ...]
    setup: tuple[str, ...]  # shell commands that run before the program
    has_login_environment: bool  # at an `ssh://` site, the job gets the variables of the login
    arguments: tuple[str, ...]
    directory: Path
    is_fresh: bool  # the directory was made for this job, and is kept while it has results
    creates_directory: bool
    environment: Mapping[str, str]
    library_path: tuple[str, ...]
    stdin: Location
    stdin_checksum: Checksum | None
    is_interactive: bool  # stdin is sent while the job runs
    stdout: tuple[Location, ...]
    stderr: tuple[Location, ...]

    resources: Resources  # in an array, those of each task
    array: Array | None
    restarts: RestartPolicy
    part: SubjobRole
    depends_on: tuple[str, ...]  # the ids, or id prefixes, of jobs that must succeed first
    runs_after: tuple[str, ...]  # the same for jobs that must end first, with any result
    requires_queue: bool  # a service that has no queues must refuse `queue`

    stage_in: tuple[StageIn, ...]
    stage_in_shared: tuple[StageIn, ...]
    excluded: tuple[str, ...]  # patterns for what is left out of the folders that are staged in
    stage_out: tuple[StageOut, ...]
    sync_out: tuple[StageOut, ...]  # each copies the files that match a pattern to a folder
    results: Mapping[str, Path]  # the names that the owner will fetch, each with its path
    stages_with_proxy: bool
    storage_hosts: tuple[str, ...]  # the servers that may see the job's storage token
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
        """The files that are to be staged out or fetched."""
        return [*(transfer.source for transfer in self.stage_out), *self.results.values()]

    @property
    def stages_in(self) -> bool:
        fetched = not (isinstance(self.executable, Path) and isinstance(self.stdin, Path))
        return fetched or isinstance(self.image, Url) or bool(self.stage_in or self.stage_in_shared)

    @property
    def may_be_requeued(self) -> bool:
        """True if the scheduler may run the job script again."""
        return self.resources.requeue or self.restarts.checkpoint_code is not None


def describe(attributes: Attributes, home: Path, job_id: int) -> JobDescription:
    """Return the description of a job, or raise `GramError`.

    No file is read, so the result is the same in any process.
    """
    _check_ignored(attributes)
    files = FileAttributes(attributes, home, home)
    stdout, stderr = files.stream("stdout"), files.stream("stderr")
    scratch, cache = attributes.text("scratch_dir"), attributes.text("gass_cache")
    if attributes.flag("interactive") and "stdin" in attributes:
        attributes.refuse("interactive", "cannot be combined with stdin; remove one of them")
    expiration = attributes.whole_number("expiration")
    executable = files.executable()
    stdin = files.one_file("stdin", attributes.text("stdin") or os.devnull)
    script = attributes.text("script")
    if script and not isinstance(executable, Path):
        attributes.refuse("script", "is the program's text, so executable must be a plain name")
    for name in (name for name in attributes.texts("modules") if not re.fullmatch(_MODULE, name)):
        attributes.refuse("modules", f"cannot hold {quoted(name)}; name each module separately")
    scratch_folder = scratch_directory(scratch, home, job_id) if scratch else None
    is_fresh = is_fresh_directory(files.directory, job_id)
    has_own_directory = is_fresh or files.directory == scratch_folder
    return JobDescription(
        script=script,
        image=read_image(files),
        restarts=read_restart_policy(attributes, has_own_directory=has_own_directory),
        is_bare_name=not script
        and bool(re.fullmatch(_BARE_NAME, attributes.texts("executable")[0])),
        ignores_directives=(attributes.text("batch_system") or "").strip().lower() == NO_SYSTEM,
        modules=tuple(attributes.texts("modules")),
        setup=tuple(attributes.texts("setup")),
        has_login_environment="login_environment" not in attributes
        or attributes.flag("login_environment"),
        excluded=_excluded(attributes),
        executable=executable,
        executable_checksum=files.checksum_of("executable", executable),
        arguments=tuple(attributes.texts("arguments")),
        directory=files.directory,
        is_fresh=is_fresh,
        creates_directory=attributes.flag("create_directory"),
        environment=_environment(attributes),
        library_path=tuple(filter(None, attributes.texts("library_path"))),
        stdin=stdin,
        stdin_checksum=files.checksum_of("stdin", stdin),
        is_interactive=attributes.flag("interactive"),
        stdout=stdout,
        stderr=stderr,
        resources=read_resources(attributes),
        array=read_array(attributes),
        part=read_role(attributes),
        depends_on=_job_ids(attributes, "depends_on"),
        runs_after=_job_ids(attributes, "runs_after"),
        requires_queue=attributes.flag("require_queue"),
        stage_in=files.stage_in("file_stage_in"),
        stage_in_shared=files.stage_in("file_stage_in_shared"),
        stage_out=files.stage_out(),
        sync_out=files.sync_out(),
        results=files.results(),
        stages_with_proxy="stage_with_proxy" not in attributes
        or attributes.flag("stage_with_proxy"),
        storage_hosts=_storage_hosts(attributes),
        clean_up=files.clean_up(),
        clean_up_folders=files.clean_up_folders(),
        scratch=scratch_folder,
        cache=local_path(cache, home, home) if cache else None,
        remote_io_url=attributes.text("remote_io_url"),
        dry_run=attributes.flag("dry_run"),
        holds=_holds(attributes),
        commit_seconds=attributes.whole_number("two_phase") or 0,
        expiration_seconds=_DEFAULT_EXPIRATION if expiration is None else expiration,
        username=attributes.text("username"),
        save_description=attributes.flag("save_job_description"),
        log_pattern=attributes.text("log_pattern"),
        log_levels=_log_levels(attributes),
    )


@dataclass(frozen=True)
class Redirection:
    """The changes that a restart or a stream update makes. None means no change."""

    stdout: tuple[Location, ...] | None = None
    stderr: tuple[Location, ...] | None = None
    remote_io_url: str | None = None
    stage_out: tuple[StageOut, ...] = ()  # in addition to those of the request


def describe_redirection(attributes: Attributes, home: Path, directory: Path) -> Redirection:
    files = FileAttributes(attributes, home, directory)
    for name in ("stdout_position", "stderr_position"):
        if attributes.whole_number(name):
            attributes.refuse(name, "must be 0; a stream is always sent again from its start")
    stdout = files.stream("stdout") if "stdout" in attributes else None
    stderr = files.stream("stderr") if "stderr" in attributes else None
    return Redirection(stdout, stderr, attributes.text("remote_io_url"), files.stage_out())


def _check_ignored(attributes: Attributes) -> None:
    """Check the attributes that have no effect on a new job."""
    for name in ("restart", "restart_contacts", "stdout_position", "stderr_position"):
        if name in attributes:
            attributes.refuse(name, "has no meaning in a new job; remove it", Code.NOT_FOR_SUBMIT)
    attributes.flag("save_state")  # Every job's state is saved.
    attributes.whole_number("proxy_timeout")  # A job keeps running after its proxy expires.


def _storage_hosts(attributes: Attributes) -> tuple[str, ...]:
    hosts = tuple(host.strip() for host in attributes.texts("storage_hosts"))
    for host in hosts:
        if not re.fullmatch(rf"(?:\*\.)?{HOST}(?::[0-9]{{1,5}})?", host):
            problem = f"cannot hold {quoted(host)}; write HOST, HOST:PORT or *.DOMAIN"
            attributes.refuse("storage_hosts", problem)
    return hosts


def _environment(attributes: Attributes) -> dict[str, str]:
    environment = dict(attributes.pairs("environment", '(NAME value)(EMPTY "")'))
    for name in environment:
        if not name or "=" in name:
            attributes.refuse(
                "environment", f"cannot hold the name {quoted(name)}; write (NAME value)"
            )
    return environment


def _excluded(attributes: Attributes) -> tuple[str, ...]:
    if len(patterns := attributes.texts("stage_in_exclude")) > MAX_EXCLUSIONS:
        attributes.refuse("stage_in_exclude", f"has more than {MAX_EXCLUSIONS} patterns; use fewer")
    return tuple(patterns)


def _holds(attributes: Attributes) -> Hold:
    holds = Hold(0)
    for word in attributes.texts("hold_state"):
        if (step := hold_named(word)) is None:
            choices = ", ".join(hold.word for hold in Hold)
            attributes.refuse("hold_state", f"cannot be {quoted(word)}; choose from {choices}")
        holds |= step
    return holds


def _job_ids(attributes: Attributes, name: str) -> tuple[str, ...]:
    texts = attributes.texts(name)
    if len(texts) > MAX_DEPENDENCIES:
        attributes.refuse(name, f"names more than {MAX_DEPENDENCIES} jobs; add an intermediate job")
    try:
        return tuple(map(_job_id, texts))
    except GramError as error:
        attributes.refuse(
            name, f"takes the contacts of jobs, or 4 to 15 digits of their ids: {error}"
        )


def _job_id(text: str) -> str:
    if re.fullmatch("[0-9]{4,15}", text.strip()):
        return text.strip()
    # Pad the id, so that a short id is not taken for a prefix.
    if (contact := JobContact.parse(text)).task is not None:
        raise GramError(Code.BAD_JOB_CONTACT, "a job cannot wait for one task; name the array")
    return f"{contact.job_id:015}"


def _log_levels(attributes: Attributes) -> frozenset[str]:
    levels = frozenset(re.findall(r"[^|\s]+", " ".join(attributes.texts("log_level")).upper()))
    for level in sorted(levels.difference(LOG_LEVELS)):
        attributes.refuse("log_level", f"cannot be {quoted(level)}; use {'|'.join(LOG_LEVELS)}")
    return levels
