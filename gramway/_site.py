"""The library's view of a site."""

import os
import queue
import re
import time
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from datetime import datetime
from pathlib import Path
from typing import Self

from clients import requests
from clients.api import Api
from clients.api_job import changes_at, events_at, jobs_at, listen
from clients.desk import Desk
from clients.index import contact_named
from clients.user import User
from gram.contacts import JobContact
from gram.errors import Code, GramError
from gram.job_json import Json
from gram.reading import parse_request
from gramway._job import AnyPath, Job, State, Status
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
    return Site(Api(user_with(proxy, trust), contact_named(text)))


def user_with(proxy: AnyPath | None, trust: AnyPath | None) -> User:
    try:
        credential = read_proxy(Path(proxy)) if proxy else current_proxy()
        return User(credential, TrustFolder(Path(trust)) if trust else TrustFolder.default())
    except GsiError as error:
        raise GramError(Code.NOT_AUTHORIZED, str(error)) from None


def local(path: AnyPath) -> Concatenation | Literal | Variable:
    """A file of yours, where a request takes a URL. Keep the site open until it has moved."""
    return requests.our_file(os.fspath(path))


class Site:
    """Get one from `connect`. Any thread may use it. Each method raises `gramway.Error`."""

    def __init__(self, api: Api) -> None:
        self._api, self._desk = api, Desk(api)
        facts = api.ask("GET", "")
        self.services: tuple[str, ...] = tuple(facts["services"])
        self.applications: tuple[str, ...] = tuple(facts["applications"])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Jobs run on, but can no longer reach your `local` files."""
        self._desk.close()

    def submit(
        self,
        rsl: Description | None = None,
        /,
        *,
        service: str | None = None,
        **attributes: object,
    ) -> Job:
        """From RSL, from attributes, or from both. The site keeps output that goes nowhere else."""
        asked = self._submission(request_of(rsl, attributes), service)
        return Job(self, self._desk.submit(asked))

    def submit_many(
        self, descriptions: Iterable[Description], *, service: str | None = None
    ) -> list[Job | GramError]:
        """Each is RSL or a dict of attributes. One that is refused has its error in its place."""
        results: dict[int, Job | GramError] = {}
        asked: dict[int, Json] = {}
        for index, each in enumerate(descriptions):
            try:
                asked[index] = self._submission(request_of(each, {}), service)
            except GramError as error:
                results[index] = error
        for index, result in zip(asked, self._desk.submit_many(list(asked.values())), strict=True):
            results[index] = result if isinstance(result, GramError) else Job(self, result)
        return [results[index] for index in sorted(results)]

    def job(self, name: str | int) -> Job:
        """By its contact, its id, or the first digits of that."""
        text = str(name).strip()
        digits = text if re.fullmatch("[0-9]+", text) else JobContact.parse(text).second
        return Job(self, self._api.ask("GET", f"/jobs/{digits}"))

    def jobs(
        self, *states: State | str, service: str | None = None, name: str | None = None
    ) -> Iterator[Job]:
        """Yours, the newest first."""
        filters = {
            "state": [str(each).upper() for each in states],
            "service": service,
            "name": name,
        }
        return (Job(self, facts) for facts in jobs_at(self._api, None, **filters))

    def events(self, after: int | None = None) -> Iterator[Status]:
        """The status of each of your jobs whenever it has changed, from now or from a `cursor`."""
        after = self._api.ask("GET", "/events")["cursor"] if after is None else after
        return map(Status._of, events_at(self._api, after))

    def _submission(self, request: Boolean, service: str | None) -> Json:
        name = service or self._api.site.service
        plain = name.partition("@")[0]
        is_short = plain not in self.services and f"jobmanager-{plain}" in self.services
        return self._desk.submission(self._desk.serving(request), "jobmanager-" * is_short + name)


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
            cursors[job._site].append(job._job.facts["cursor"])
    starts = {site._api: min(known) for site, known in cursors.items()}
    with closing(_news_of(starts, deadline)) as news:
        while waiting:
            if (facts := next(news, None)) is None:
                raise TimeoutError(f"{len(waiting)} job(s) have not ended")
            if changed := waiting.get(facts["job"]):
                changed._job.facts = facts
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
        case datetime():
            return given.isoformat()
        case str() | int() | float() | os.PathLike():
            return os.fspath(given) if isinstance(given, os.PathLike) else str(given)
        case Literal() | Variable() | Concatenation():
            return given
        case list() | tuple():
            return sequence(*map(_value, given))
    raise TypeError(f"an attribute cannot hold {given!r}; give texts, numbers, lists or a dict")
