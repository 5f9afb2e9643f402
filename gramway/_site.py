"""The library's view of a site."""

import os
import queue
import re
import time
from collections import defaultdict
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Self

from clients.jobs import requests
from clients.jobs.defaults import with_defaults
from clients.jobs.events import changes_at, events_at, jobs_at, listen
from clients.jobs.file_grants import sources_of
from clients.jobs.https_job import HttpsJob
from clients.results.plan import OutputPlan
from clients.transport.https_client import Api
from clients.transport.index import contact_named
from clients.transport.user import User
from gram.contacts import JobContact, ServiceContact
from gram.errors import Code, GramError
from gram.job_json import Json
from gram.request_text import parse_request
from gramway._job import AnyPath, Job, State, Status
from gramway._sender import Prepared, Sender
from gsi.credential import current_proxy, read_proxy
from gsi.errors import GsiError
from gsi.trust import TrustFolder
from rsl.tree import (
    Boolean,
    Concatenation,
    Literal,
    Relation,
    Request,
    Value,
    Variable,
    assignment,
    sequence,
)

Description = str | Request | Mapping[str, object]


def connect(
    site: str | None = None, *, proxy: AnyPath | None = None, trust: AnyPath | None = None
) -> "Site":
    """`site` is `host[:port][/service]`, by default `$GRAMWAY_SITE`.

    `proxy` and `trust`, the folder of trusted CAs, are by default those of the commands.
    """
    if not (text := site or os.environ.get("GRAMWAY_SITE")):
        raise GramError(Code.BAD_SERVICE_CONTACT, "name a site, or set GRAMWAY_SITE")
    paths = [os.path.abspath(each) if each else None for each in (proxy, trust)]
    return Site(Api(user_with(proxy, trust), contact_named(text)), (paths[0], paths[1]))


@lru_cache(maxsize=16)
def _unpickled(
    contact: ServiceContact,
    paths: tuple[str | None, str | None],
    services: tuple[str, ...],
    applications: tuple[str, ...],
) -> "Site":
    """Make a `Site` in another process. It connects when it is first used."""
    facts = {"services": services, "applications": applications}
    return Site(Api(user_with(*paths), contact), paths, facts)


def user_with(proxy: AnyPath | None, trust: AnyPath | None) -> User:
    try:
        credential = read_proxy(Path(proxy)) if proxy else current_proxy()
        return User(credential, TrustFolder(Path(trust)) if trust else TrustFolder.default())
    except GsiError as error:
        raise GramError(Code.NOT_AUTHORIZED, str(error)) from None


def local(path: AnyPath) -> Concatenation | Literal | Variable:
    """A file of yours, where a request takes a URL. An input is sent as it was at submission."""
    return requests.our_file(os.fspath(path))


class Site:
    """Get one from `connect`. Any thread or forked process may use it.

    Each method raises `gramway.Error`.
    """

    def __init__(
        self,
        api: Api,
        paths: tuple[str | None, str | None] = (None, None),
        facts: Json | None = None,
    ) -> None:
        self._api, self._paths, self._own_sender = api, paths, Sender(api)
        facts = facts or api.ask("GET", "")
        self.services: tuple[str, ...] = tuple(facts["services"])
        self.applications: tuple[str, ...] = tuple(facts["applications"])

    def __reduce__(self) -> tuple[object, ...]:
        """The paths of the proxy and the trusted CAs are pickled, and never the proxy itself."""
        return _unpickled, (self._api.site, self._paths, self.services, self.applications)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._sender.close(waits=not error_type)

    @property
    def _sender(self) -> Sender:
        if self._own_sender.pid != os.getpid():  # a fork has left its threads behind
            self._own_sender = Sender(self._api, is_forked=True)
        return self._own_sender

    def close(self) -> None:
        """Wait until your jobs have their `local` inputs, and disconnect. The jobs run on."""
        self._sender.close(waits=True)

    def submit(
        self,
        rsl: Description | None = None,
        /,
        *,
        service: str | None = None,
        **attributes: object,
    ) -> Job:
        """From RSL, from attributes, or from both. The site keeps output that goes nowhere else."""
        return self._submit_one(with_defaults(request_of(rsl, attributes)), service)

    def submit_many(
        self, descriptions: Iterable[Description], *, service: str | None = None
    ) -> list[Job | GramError]:
        """Each is RSL or a dict of attributes. One that is refused has its error in its place."""
        results: dict[int, Job | GramError] = {}
        unsent: dict[int, Prepared] = {}
        for index, each in enumerate(descriptions):
            try:
                unsent[index] = self._prepare(with_defaults(request_of(each, {})), service)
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
        self._await_inputs([job] if self._sender.must_wait_for(prepared) else [])
        return job

    def _submit_batch(self, jobs: dict[int, Prepared]) -> dict[int, Job | GramError]:
        answers = self._sender.session.start_many([each.job for each in jobs.values()])
        results = {
            index: answer if isinstance(answer, GramError) else self._job_from(prepared, answer)
            for (index, prepared), answer in zip(jobs.items(), answers, strict=True)
        }
        reading = (job for index, job in results.items() if self._sender.must_wait_for(jobs[index]))
        self._await_inputs([job for job in reading if isinstance(job, Job)])
        return results

    def _prepare(self, request: Boolean, service: str | None) -> Prepared:
        sender, inputs = self._sender, None
        name = service or self._api.site.service
        plain = name.partition("@")[0]
        if plain not in self.services and f"jobmanager-{plain}" in self.services:
            name = f"jobmanager-{name}"
        if not requests.account_in(request):
            name = self._api.site.with_service(name).service
        if requests.uses_gass_url(request):
            sender.unstaged.make_room()
            inputs = sender.snapshots.take(sources_of(request))
        return Prepared(
            sender.session.batch_job(request, name, inputs), inputs, OutputPlan.of(request)
        )

    def _job_from(self, prepared: Prepared, job: HttpsJob) -> Job:
        if prepared.inputs:
            self._sender.serve_inputs(job.fields, prepared.inputs)
        return Job(self, job.fields, prepared.outputs)

    def _await_inputs(self, jobs: list[Job]) -> None:
        with suppress(GramError):  # the caller needs the jobs, whose status tells of any fault
            self._sender.unstaged.await_staged([job._job.fields for job in jobs])

    def job(self, name: str | int) -> Job:
        """By its contact, its id, or the first digits of that."""
        text = str(name).strip()
        digits = text if re.fullmatch("[0-9]+", text) else JobContact.parse(text).job_id
        return Job(self, self._api.ask("GET", f"/jobs/{digits}"))

    def jobs(
        self,
        *states: State | str,
        service: str | None = None,
        name: str | None = None,
        failed: bool = False,
    ) -> Iterator[Job]:
        """Yours, the newest first. With `failed`, those that are FAILED or exited non-zero."""
        filters = {
            "state": [str(each).upper() for each in states],
            "service": service,
            "name": name,
            "failed": failed or None,
        }
        return (Job(self, facts) for facts in jobs_at(self._api, None, **filters))

    def events(self, after: int | None = None) -> Iterator[Status]:
        """The status of each of your jobs whenever it has changed, from now or from a `cursor`."""
        after = self._api.ask("GET", "/events")["cursor"] if after is None else after
        return map(Status._of, events_at(self._api, after))


def as_finished(jobs: Iterable[Job | GramError], timeout: float | None = None) -> Iterator[Job]:
    """Each job as soon as it has ended, with that in its `last_status`. Raises `TimeoutError`.

    It takes one connection for each site, however many jobs there are. An error from
    `submit_many` is raised once the jobs have all been given.
    """
    deadline = None if timeout is None else time.monotonic() + timeout
    jobs = list(jobs)
    waiting = {job.contact: job for job in jobs if isinstance(job, Job)}
    cursors: defaultdict[Site, list[int]] = defaultdict(list)
    for job in list(waiting.values()):
        if job.last_status.has_ended:
            yield waiting.pop(job.contact)
        else:
            cursors[job._site].append(job._job.fields["cursor"])
    starts = {site._api: min(known) for site, known in cursors.items()}
    with closing(_news_of(starts, deadline)) as news:
        while waiting:
            if (facts := next(news, None)) is None:
                raise TimeoutError(f"{len(waiting)} job(s) have not ended")
            if changed := waiting.get(facts["job"]):
                changed._job.fields = facts
                if changed.last_status.has_ended:
                    yield waiting.pop(changed.contact)
    for refusal in (each for each in jobs if isinstance(each, GramError)):
        raise refusal


def _news_of(starts: dict[Api, int], deadline: float | None) -> Generator[Json, None, None]:
    """The changes at each site since its cursor, up to the deadline."""
    news: queue.SimpleQueue[Json | GramError] = queue.SimpleQueue()
    with ExitStack() as stack, suppress(queue.Empty):
        for api, cursor in starts.items():
            stack.callback(listen(api.another(), cursor, news))
        while True:
            facts = news.get(timeout=deadline and max(0, deadline - time.monotonic()))
            if isinstance(facts, GramError):
                raise facts
            yield facts
    for api, cursor in starts.items():  # a listener may not have had the time to connect
        yield from changes_at(api, cursor)


def request_of(rsl: Description | None, attributes: Mapping[str, object]) -> Boolean:
    if isinstance(rsl, Mapping):
        return request_of(None, {**rsl, **attributes})
    given = parse_request(rsl) if isinstance(rsl, str) else rsl
    base = Boolean("&", ()) if given is None else requests.for_one_site(given)
    values = {name: _values(value) for name, value in attributes.items() if value is not None}
    added: list[Relation] = [assignment(name, *each) for name, each in values.items() if each]
    return requests.extended(base, *added)


def _values(given: object) -> list[Value | str]:
    if isinstance(given, Mapping):
        given = list(given.items())
    return list(map(_value, given if isinstance(given, list | tuple) else [given]))


def _value(given: object) -> Value | str:
    match given:
        case bool():
            return "yes" if given else "no"
        case Job():
            return given.contact
        case datetime():
            return given.isoformat()
        case str() | int() | float() | os.PathLike():
            return os.fspath(given) if isinstance(given, os.PathLike) else str(given)
        case Literal() | Variable() | Concatenation():
            return given
        case list() | tuple():
            return sequence(*map(_value, given))
    raise TypeError(f"an attribute cannot hold {given!r}; give texts, numbers, lists or a dict")
