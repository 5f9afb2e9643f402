"""The library's `connect` and `Site`, with which a program submits and lists jobs."""

import os
import queue
import re
import time
import warnings
from collections import defaultdict
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from datetime import datetime
from functools import lru_cache
from pathlib import Path

from clients.jobs import requests
from clients.jobs.defaults import with_defaults
from clients.jobs.events import changes_at, events_at, is_job_name, job_named, jobs_at, listen
from clients.jobs.file_grants import named_files, sources_of
from clients.jobs.handover import await_handover
from clients.jobs.https_job import HttpsJob
from clients.results.plan import OutputPlan
from clients.settings import default_site
from clients.transport.https_client import HttpsClient
from clients.transport.index import contact_named
from clients.transport.user import User
from gram.arrays import Indices
from gram.contacts import JobContact, ServiceContact, is_ssh
from gram.errors import Code, GramError
from gram.job_json import Json
from gram.request_text import parse_request
from gramway._job import AnyPath, Job, State, Status
from gramway._sender import JobSender, PreparedJob
from gsi.credential import read_proxy
from gsi.errors import GsiError
from rsl.errors import RslError
from rsl.source import SourceText
from rsl.tree import Boolean, Concatenation, Literal, Request, Value, Variable, assignment, sequence

Description = str | Request | Mapping[str, object]
_Paths = tuple[str | None, ...]  # the paths of the proxy, the trusted CAs and the token
_Names = tuple[tuple[str, ...], tuple[str, ...]]  # the site's services and its applications


def connect(
    site: str | None = None,
    *,
    proxy: AnyPath | None = None,
    token: AnyPath | None = None,
    trust: AnyPath | None = None,
) -> "Site":
    """Connect to a site, and return a `Site`.

    `site` is `host[:port][/service]` or `ssh://[user@]host[:port][/scheduler]`. `proxy` is the
    proxy file, or else `token` is a file with a token, which is read for each request. `trust` is
    the folder of trusted CAs. All have the commands' defaults.
    """
    if not (text := site or default_site()):
        raise GramError(Code.BAD_SERVICE_CONTACT, "name a site, or set GRAMWAY_SITE")
    if proxy and token:
        raise GramError(Code.NOT_AUTHORIZED, "give a proxy or a token, not both")
    paths = tuple(os.path.abspath(path) if path else None for path in (proxy, trust, token))
    contact = contact_named(text)
    return Site(HttpsClient(user_with([contact], *paths), contact), paths)


@lru_cache(maxsize=16)
def _unpickled(contact: ServiceContact, paths: _Paths, names: _Names) -> "Site":
    """Create a `Site` in another process. It connects when it is first used."""
    return Site(HttpsClient(user_with([contact], *paths), contact), paths, names)


def user_with(
    sites: list[ServiceContact],
    proxy: AnyPath | None = None,
    trust: AnyPath | None = None,
    token: AnyPath | None = None,
) -> User:
    """Load the credential that is needed for these sites. SSH sites need none."""
    if sites and all(is_ssh(site.host) for site in sites):
        return User.from_environment()
    try:
        user = User.from_environment(Path(trust) if trust else None, Path(token) if token else None)
        user = User(read_proxy(Path(proxy)), user.trust) if proxy else user
        for site in sites:
            user.at(site.host, site.port)
        return user
    except GsiError as error:
        raise GramError(Code.NOT_AUTHORIZED, str(error)) from None


def local(path: AnyPath) -> Concatenation | Literal | Variable:
    """Refer to a file on this machine, where a request takes a URL.

    An input file is sent as it was at submission.
    """
    return requests.local_url(os.fspath(path))


def batch_script(path: AnyPath) -> Request:
    """Read a script for `sbatch`, `qsub` or `bsub` on this machine, and return its request.

    Pass that to `Site.submit`, whose attributes override the script's directives.
    """
    from clients.batch_scripts.reader import read_script

    try:
        source = SourceText.read(os.fspath(path))
    except RslError as error:
        raise GramError(Code.IO, str(error)) from None
    try:
        return read_script(source, warnings.warn).request
    except GramError as error:
        raise GramError(error.code, source.locate(error, error.offset)) from None


class Site(AbstractContextManager["Site"]):
    """A connection to a site, which `connect` returns.

    Any thread or forked process may use it. Each method raises `gramway.Error` if it fails.
    """

    def __init__(self, api: HttpsClient, paths: _Paths = (), names: _Names | None = None) -> None:
        self._api, self._paths, self._own_sender = api, paths, JobSender(api)
        if not names:
            fields = api.call("GET", "")
            names = tuple(fields["services"]), tuple(fields["applications"])
        self.services, self.applications = names

    def __reduce__(self) -> tuple[object, ...]:
        """The paths of the credentials are pickled, and never a proxy or a token itself."""
        return _unpickled, (self._api.site, self._paths, (self.services, self.applications))

    def __exit__(self, error_type: object, *_: object) -> None:
        self._sender.close(waits=not error_type)

    @property
    def _sender(self) -> JobSender:
        if (
            self._own_sender.pid != os.getpid()
        ):  # A forked process has none of the sender's threads.
            self._own_sender = JobSender(self._api, is_forked=True)
        return self._own_sender

    def close(self) -> None:
        """Wait until your jobs have their `local` inputs, and disconnect. The jobs keep running."""
        self._sender.close(waits=True)

    def submit(
        self, rsl: Description | None = None, /, *, service: str | None = None, **attributes: object
    ) -> Job:
        """Submit a job that is described by RSL, by attributes, or by both.

        The site keeps any output for which the request gives no destination.
        """
        return self._submit_one(with_defaults(request_of(rsl, attributes)), service)

    def submit_many(
        self, descriptions: Iterable[Description], *, service: str | None = None
    ) -> list[Job | GramError]:
        """Submit many jobs, each described by RSL or by a dict of attributes.

        The result has a `Job` for each description, in order, or an `Error` if it was refused.
        """
        results: dict[int, Job | GramError] = {}
        unsent: dict[int, PreparedJob] = {}
        for index, description in enumerate(descriptions):
            try:
                unsent[index] = self._prepare(with_defaults(request_of(description, {})), service)
            except GramError as error:
                results[index] = error
                continue
            # A generator may rewrite that input for its next job.
            if unsent[index].reads_files and not isinstance(descriptions, Collection):
                results |= self._submit_batch(unsent)
                unsent = {}
        results |= self._submit_batch(unsent)
        return [results[index] for index in sorted(results)]

    def _submit_one(self, request: Boolean, service: str | None) -> Job:
        prepared = self._prepare(request, service)
        job = self._job_from(prepared, self._sender.session.start(prepared.job))
        self._await_inputs([job] if self._must_wait_for(prepared) else [])
        return job

    def _submit_batch(self, jobs: dict[int, PreparedJob]) -> dict[int, Job | GramError]:
        replies = self._sender.session.start_many([prepared.job for prepared in jobs.values()])
        results = {
            index: reply if isinstance(reply, GramError) else self._job_from(prepared, reply)
            for (index, prepared), reply in zip(jobs.items(), replies, strict=True)
        }
        reading = (job for index, job in results.items() if self._must_wait_for(jobs[index]))
        self._await_inputs([job for job in reading if isinstance(job, Job)])
        return results

    def _prepare(self, request: Boolean, service: str | None) -> PreparedJob:
        sender, inputs = self._sender, None
        name = service or self._api.site.service
        plain = name.partition("@")[0]
        if plain not in self.services and f"jobmanager-{plain}" in self.services:
            name = f"jobmanager-{name}"
        if not requests.account_in(request):
            name = self._api.site.with_service(name).service
        if requests.uses_gass_url(request):
            sender.make_room()
            inputs = sender.snapshots.take(sources_of(request))
        job = sender.session.batch_job(request, name, inputs)
        return PreparedJob(job, inputs, OutputPlan.of(request))

    def _job_from(self, prepared: PreparedJob, job: HttpsJob) -> Job:
        if prepared.inputs:
            self._sender.serve_inputs(job.fields, prepared.inputs)
        return Job(self, job.fields, prepared.outputs)

    def _must_wait_for(self, job: PreparedJob) -> bool:
        return is_ssh(self._api.site.host) or self._sender.must_wait_for(job)

    def _await_inputs(self, jobs: list[Job]) -> None:
        with suppress(GramError):  # The caller needs the jobs. Their status shows any error.
            self._sender.await_staged([job._job.fields for job in jobs])
            for job in jobs:
                await_handover(job._job)

    def job(self, name: str | int) -> Job:
        """Return a job by its contact, its name, its id, or the first digits of its id."""
        text = str(name).strip()
        if is_job_name(text):
            return Job(self, job_named(text, [self._api])[1])
        digits = text if re.fullmatch("[0-9_]+", text) else JobContact.parse(text).full_id
        return Job(self, self._api.call("GET", f"/jobs/{digits}"))

    def jobs(
        self,
        *states: State | str,
        service: str | None = None,
        name: str | None = None,
        failed: bool = False,
    ) -> Iterator[Job]:
        """Yield your jobs, the newest first.

        With `failed`, yield only the jobs that are FAILED or have a non-zero exit code.
        """
        names = [str(state).upper() for state in states]
        rows = jobs_at(self._api, state=names, service=service, name=name, failed=failed or None)
        return (Job(self, fields) for fields in rows)

    def events(self, after: int | None = None) -> Iterator[Status]:
        """Yield a job's status whenever one of your jobs changes, from now or after a `cursor`."""
        after = self._api.call("GET", "/events")["cursor"] if after is None else after
        return map(Status._of, events_at(self._api, after))


def as_finished(jobs: Iterable[Job | GramError], timeout: float | None = None) -> Iterator[Job]:
    """Yield each job as soon as it has ended. Its `last_status` then shows how it ended.

    This uses one connection for each site, however many jobs there are. It raises `TimeoutError`
    after `timeout` seconds. An error from `submit_many` is raised after all jobs have been yielded.
    """
    deadline = None if timeout is None else time.monotonic() + timeout
    jobs = list(jobs)
    waiting = {job.contact: job for job in jobs if isinstance(job, Job)}
    tasks = defaultdict(list)  # by the contacts of their arrays
    for job in (job for job in waiting.values() if job._job.contact.task is not None):
        tasks[str(job._job.contact.of_task(None))].append(job)
    starts: dict[HttpsClient, int] = {}  # the earliest cursor at each site
    for job in list(waiting.values()):
        if job.last_status.has_ended:
            yield waiting.pop(job.contact)
        else:
            api, cursor = job._site._api, job.last_status.cursor
            starts[api] = min(cursor, starts.get(api, cursor))
    with closing(_updates_of(starts, deadline)) as updates:
        while waiting:
            if (fields := next(updates, None)) is None:
                raise TimeoutError(f"{len(waiting)} job(s) have not ended")
            if changed := waiting.get(fields["job"]):
                changed._job.fields = fields
                if changed.last_status.has_ended:
                    yield waiting.pop(changed.contact)
            for task in tasks.get(fields["job"], ()):  # An event is about the whole array.
                if task.contact in waiting and task.status().has_ended:
                    yield waiting.pop(task.contact)
    for refusal in (job for job in jobs if isinstance(job, GramError)):
        raise refusal


def _updates_of(
    starts: dict[HttpsClient, int], deadline: float | None
) -> Generator[Json, None, None]:
    """Yield the changes at each site since its cursor, until the deadline."""
    updates: queue.SimpleQueue[Json | GramError] = queue.SimpleQueue()
    with ExitStack() as stack, suppress(queue.Empty):
        for api, cursor in starts.items():
            listener = api.clone()
            stack.callback(listener.retire)
            listen(listener, cursor, updates)
        while True:
            fields = updates.get(timeout=deadline and max(0, deadline - time.monotonic()))
            if isinstance(fields, GramError):
                raise fields
            yield fields
    for api, cursor in starts.items():  # A listener may not have had time to connect.
        yield from changes_at(api, cursor)


def as_request(description: Description) -> Request:
    if isinstance(description, Mapping):
        return request_of(None, description)
    if not isinstance(description, str | Request):
        raise TypeError(
            f"a job's description cannot be a {type(description).__name__}; "
            "give RSL as a string, or attributes such as executable and arguments"
        )
    return parse_request(description) if isinstance(description, str) else description


def request_of(rsl: Description | None, attributes: Mapping[str, object]) -> Boolean:
    if isinstance(rsl, Mapping):
        return request_of(None, {**rsl, **attributes})
    base = Boolean("&", ()) if rsl is None else requests.for_one_site(as_request(rsl))
    lists = {name: _values(value) for name, value in attributes.items() if value is not None}
    added = (assignment(name, *values) for name, values in lists.items() if values)
    return _with_packed_image(requests.extended(base, *added))


def _with_packed_image(request: Boolean) -> Boolean:
    """Send a container's image as one file, if it is a local folder."""
    if requests.has(request, "containerimage"):
        from clients.jobs.images import local_image_url

        for file in named_files(request):
            if file.attribute == "containerimage" and file.path.is_dir():
                image = assignment("container_image", local_image_url(file.path))
                return requests.extended(request, image)
    return request


def _values(value: object) -> list[Value | str]:
    if isinstance(value, Mapping):
        value = list(value.items())
    return list(map(_value, value if isinstance(value, list | tuple) else [value]))


def _value(value: object) -> Value | str:
    match value:
        case bool():
            return "yes" if value else "no"
        case Job():
            return value.contact
        case range():
            return str(Indices([value if value.step > 0 else value[::-1]] if value else []))
        case datetime():
            return value.isoformat()
        case str() | int() | float() | os.PathLike():
            return os.fspath(value) if isinstance(value, os.PathLike) else str(value)
        case Literal() | Variable() | Concatenation():
            return value
        case list() | tuple():
            return sequence(*map(_value, value))
    raise TypeError(f"an attribute cannot hold {value!r}; use strings, numbers, lists or a dict")
