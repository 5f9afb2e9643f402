"""The code that submits many jobs to the sites that a broker chooses, and follows them."""

import queue
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from clients.broker.placement import needs_broker
from clients.broker.ranking import Broker, BrokerRequest, SiteChoice
from clients.jobs import requests
from clients.jobs.defaults import with_defaults
from clients.jobs.events import listen
from clients.jobs.file_grants import FileGrants, sources_of
from clients.jobs.https_job import BEFORE_QUEUE, HttpsJob
from clients.jobs.site_session import HttpsSession, is_surely_refused
from clients.results.live_output import stream_if_running
from clients.results.plan import OutputPlan
from clients.terminal.progress import Notify, without_repeats
from clients.transport.https_client import HttpsClient
from clients.transport.retry import is_temporary, with_retries
from clients.transport.user import User, has_expiring_attributes
from gass.snapshots import InputSnapshot, SnapshotStore
from gram.contacts import JobContact, ServiceContact, is_ssh
from gram.errors import Code, GramError
from gsi.credential import current_proxy
from gsi.errors import GsiError
from rsl.errors import printable
from rsl.tree import is_multi

T = TypeVar("T")

_BATCH_SIZE = 100
_RENEW_WITHIN_SECONDS, _PROXY_CHECK_SECONDS = 600, 60


@dataclass(frozen=True)
class BulkRequest:
    """A request for one job, before a site has been chosen."""

    broker_request: BrokerRequest
    label: str
    site: str = ""  # the site that the job's file names, if any
    outputs: OutputPlan | None = None
    conditions: object = None  # Two jobs for which this is equal rank all queues alike.


@dataclass(eq=False)
class TrackedJob:
    """A job that is planned or submitted, with the sites that it may go to."""

    label: str
    choices: list[SiteChoice]  # the sites to try; the first is the current one
    outputs: OutputPlan | None
    broker: Broker | None = None
    key: str = field(default_factory=lambda: secrets.token_hex(16))
    may_exist: bool = False  # An earlier command may have submitted the job.
    inputs: InputSnapshot | None = None  # kept until the job has its inputs
    job: HttpsJob | None = None
    error: GramError | None = None


class BulkSubmitter(ExitStack):
    """A submitter and follower of many jobs, for one thread. Its methods raise `GramError`."""

    def __init__(
        self,
        user: User,
        site: Callable[[BulkRequest], ServiceContact | None],
        notify: Notify,
        *,
        explains: bool = False,
        stays: bool = True,
        outage_seconds: float = 0,
        relay_name: str | None = None,
    ) -> None:
        """`site` returns the site for a request, or None to choose from the index.

        `outage_seconds` is how long to wait if a job's last choice of site is unreachable.
        """
        super().__init__()
        self._user, self._site_of = user, site
        self._notify, self._explain = without_repeats(notify), notify if explains else None
        self._stays, self._outage_seconds, self._relay_name = stays, outage_seconds, relay_name
        self.events: queue.SimpleQueue[Any] = queue.SimpleQueue()  # Callers may add events too.
        self._brokers: dict[ServiceContact | None, Broker] = {}
        self._sessions: dict[tuple[str, int], HttpsSession] = {}
        self._listening: dict[tuple[str, int], HttpsClient] = {}
        self._earliest: dict[tuple[str, int], int] = {}  # the earliest cursor from each site
        self._identities: dict[tuple[str, int], str] = {}
        self._watched: dict[str, TrackedJob] = {}
        self._snapshots = SnapshotStore()
        self._reading_files: set[TrackedJob] = set()  # Their inputs were too large to copy.

    def plan(self, bulk: BulkRequest) -> TrackedJob:
        """Choose the sites for a job. Nothing is submitted yet."""
        site, request = self._site_of(bulk), bulk.broker_request.request
        if site and not bulk.broker_request.rank and not needs_broker(self._user, request, site):
            choice = SiteChoice(site, with_defaults(requests.for_one_site(request)))
            return TrackedJob(bulk.label, [choice], bulk.outputs)
        if is_multi(request):
            raise GramError(Code.BAD_RSL, 'a "+" request must go to one site; name it with -r')
        if site not in self._brokers:
            self._brokers[site] = Broker(self._user, site, self._explain)
        broker = self._brokers[site]

        def choose() -> list[SiteChoice]:
            try:
                return broker.choices(bulk.broker_request, bulk.label)
            except GramError as error:
                is_unmatched = error.code in (Code.UNSUPPORTED_VALUE, Code.CANNOT_CONNECT)
                cause = broker.temporary_error if self._outage_seconds and is_unmatched else None
                raise cause or error from None

        choices = self._with_retries(choose)
        choices = [replace(choice, request=with_defaults(choice.request)) for choice in choices]
        return TrackedJob(bulk.label, choices, bulk.outputs, broker)

    def identity_at(self, site: ServiceContact) -> str:
        """Return who the user is at a site. That stays the same while this command runs."""
        if (key := (site.host, site.port)) not in self._identities:
            user = None if is_ssh(site.host) else self._user.at(*key)
            self._identities[key] = user.describe()["identity"] if user else site.host
        return self._identities[key]

    def take_inputs(self, tracked: TrackedJob) -> None:
        """Take a snapshot of the job's input files, unless it has one already."""
        request = tracked.choices[0].request
        if not tracked.inputs and requests.uses_gass_url(request):
            tracked.inputs = self._snapshots.take(sources_of(request))

    @property
    def is_reading_files(self) -> bool:
        """True while a job has yet to get an input that would be lost if it were changed now."""
        return bool(self._reading_files)

    def _with_retries(self, request: Callable[[], T]) -> T:
        try:
            return request()
        except GramError as error:
            if not (is_temporary(error) and self._outage_seconds):
                raise
            self._notify(f"waiting up to {self._outage_seconds / 60:g} minutes for a site: {error}")
        return with_retries(request, self._outage_seconds)

    def send(
        self,
        tracked_jobs: list[TrackedJob],
        before: Callable[[list[TrackedJob]], object] = lambda _: None,
    ) -> Iterator[TrackedJob]:
        """Submit jobs, and yield each in order, with its handle or its error.

        `before` is called with the jobs of each attempt before they are sent.
        """
        for start in range(0, len(tracked_jobs), _BATCH_SIZE):
            batch = unsent = tracked_jobs[start : start + _BATCH_SIZE]
            while unsent:
                for tracked in unsent:
                    self.take_inputs(tracked)
                before(unsent)
                groups = defaultdict(list)
                for tracked in unsent:
                    groups[tracked.choices[0].contact, tracked.may_exist].append(tracked)
                for (contact, _), group in groups.items():
                    self._send_to(contact, group)
                unsent = [tracked for tracked in unsent if self._try_next(tracked)]
            yield from batch

    def _send_to(self, contact: ServiceContact, tracked_jobs: list[TrackedJob]) -> None:
        session, new_jobs = self._session(contact), {}
        may_exist = tracked_jobs[0].may_exist
        grant = {"stays": self._stays, "checks": not may_exist}
        for tracked in tracked_jobs:
            request = tracked.choices[0].request
            try:
                new_jobs[tracked] = session.batch_job(
                    request, contact.service, tracked.inputs, tracked.key, **grant
                )
            except GramError as error:  # A local file is the cause, so no other site would help.
                tracked.error, tracked.choices = error, tracked.choices[:1]
        is_last_choice = any(len(tracked.choices) == 1 for tracked in new_jobs)
        seconds = self._outage_seconds if may_exist or is_last_choice else 0
        results = session.start_many(list(new_jobs.values()), seconds, may_exist=may_exist)
        for tracked, result in zip(new_jobs, results, strict=True):
            if isinstance(result, GramError):
                tracked.error = result
                continue
            tracked.job, tracked.error = result, None
            self._record_cursor(result)
            for relation in tracked.choices[0].unsupported:
                self._notify(f"{tracked.choices[0]} does not support {relation.attribute}")

    def _try_next(self, tracked: TrackedJob) -> bool:
        """Switch a refused job to its next site. Return True if it must be sent again."""
        if not (tracked.error and is_surely_refused(tracked.error)):
            return False
        self.unwatch(tracked)
        if len(tracked.choices) == 1:
            return False
        refuser = tracked.choices.pop(0)
        self._notify(f"trying the next choice, as {refuser} refused: {tracked.error}")
        tracked.key, tracked.may_exist = secrets.token_hex(16), False
        if tracked.broker:
            tracked.broker.count(tracked.choices[0], +1)
        return True

    def adopt(self, tracked: TrackedJob, contact: JobContact) -> None:
        """Take over a job that an earlier command submitted."""
        session = self._session(tracked.choices[0].contact)
        self.take_inputs(tracked)
        # This serves the job's files, and submits nothing.
        session.batch_job(tracked.choices[0].request, "", tracked.inputs, checks=False)
        tracked.job = HttpsJob(session.api, contact)
        self._with_retries(tracked.job.status)
        self._record_cursor(tracked.job)

    def _record_cursor(self, job: HttpsJob) -> None:
        key, cursor = (job.api.site.host, job.api.site.port), int(job.fields["cursor"])
        self._earliest[key] = min(cursor, self._earliest.get(key, cursor))

    def watch(self, tracked: TrackedJob) -> None:
        """Report each change of a job, starting from its current status."""
        assert tracked.job
        site = tracked.job.api.site
        self._watched[tracked.job.fields["job"]] = tracked
        self._release_inputs(tracked)
        self._follow(tracked)
        if (site.host, site.port) not in self._listening:
            api = self._listening[site.host, site.port] = tracked.job.api.clone()
            self.callback(api.retire)
            listen(api, self._earliest[site.host, site.port], self.events)

    def _follow(self, tracked: TrackedJob) -> None:
        """Stream a running job's output if its file asks for that, and say why a job is held."""
        if tracked.job and self._stays:
            stream_if_running(tracked.job, tracked.outputs)
            if tracked.job.fields["held_before"]:
                self._notify(printable(f"{tracked.job.contact}: {tracked.job.fields['reason']}"))

    def _release_inputs(self, tracked: TrackedJob) -> None:
        if tracked.job and tracked.job.fields["state"] not in BEFORE_QUEUE:
            tracked.inputs = None
        if tracked.inputs and not tracked.inputs.is_whole:
            self._reading_files.add(tracked)
        else:
            self._reading_files.discard(tracked)

    def unwatch(self, tracked: TrackedJob) -> None:
        """Stop watching a job, and stop counting it toward its site's load."""
        if tracked.broker:
            tracked.broker.count(tracked.choices[0], -1)
        if tracked.job:
            self._watched.pop(tracked.job.fields["job"], None)

    def next_event(self) -> object:
        """Return a watched job that has changed, an event that a caller has added, or None."""
        self._renew_proxy()
        try:
            event = self.events.get(timeout=_PROXY_CHECK_SECONDS)
        except queue.Empty:
            return None
        if isinstance(event, GramError):
            raise event
        if not isinstance(event, dict):
            return event
        tracked = self._watched.get(event["job"])
        if not (tracked and tracked.job and event["cursor"] >= tracked.job.fields["cursor"]):
            return None
        tracked.job.fields = event
        self._release_inputs(tracked)
        self._follow(tracked)
        return tracked

    def _renew_proxy(self) -> None:
        """Load the user's new proxy, if any, since a workflow can outlast its first proxy."""
        with suppress(GsiError):
            loses_groups = has_expiring_attributes(old := self._user.proxy)
            if old.seconds_left > _RENEW_WITHIN_SECONDS and not loses_groups:
                return
            user = self._user.with_proxy(current_proxy())
            if user.proxy.expires > old.expires or (loses_groups and user.proxy.chain != old.chain):
                self._user = user
                for broker in self._brokers.values():
                    broker.user = user
                session_apis = (session.api for session in self._sessions.values())
                for api in (*self._listening.values(), *session_apis):
                    api.user = user.at(api.site.host, api.site.port)
                    api.close()

    def _session(self, contact: ServiceContact) -> HttpsSession:
        key = contact.host, contact.port
        if key not in self._sessions:
            api = HttpsClient(self._user, contact)
            grants = FileGrants({}, self._notify, self._snapshots.get)
            self._sessions[key] = HttpsSession(api, grants, self._relay_name)
            self.callback(self._sessions[key].close)
        return self._sessions[key]
