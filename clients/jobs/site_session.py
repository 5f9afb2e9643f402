"""The one way to submit: a session with a site, which also serves the files that its jobs need.

A gramway site is reached by HTTPS, and never connects to the client. Any other site gets GRAM.
"""

import secrets
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Self, TypeVar

from clients.jobs import requests
from clients.jobs.file_grants import FileAccess, FileGrants
from clients.jobs.gram_job import CallbackListener, GramJob
from clients.jobs.handle import JobHandle
from clients.jobs.https_job import HttpsJob
from clients.jobs.storage_token import storage_token_of
from clients.transport.endpoint import open_listener
from clients.transport.gram_client import connect, delegate, gatekeeper_connection, send_request
from clients.transport.https_client import HttpsClient, error_in, prefers_https
from clients.transport.relay import Relay
from clients.transport.retry import OUTAGE_SECONDS, is_temporary, with_retries
from clients.transport.user import User
from gram.contacts import ServiceContact, is_ssh
from gram.envelope import GramRequest
from gram.errors import Code, GramError, NotSubmitted
from gram.job_json import Json
from gram.messages import Acceptance, JobRequest
from gsi.channel import TlsChannel
from gsi.listener import Listener
from rsl.printer import unparse
from rsl.tree import Boolean

if TYPE_CHECKING:
    from gass.snapshots import InputSnapshot

T = TypeVar("T")

_BATCH_JOBS, _BATCH_BYTES = 500, 2 << 20
_RETRY_SECONDS = 30.0

# After these errors, an earlier try at the same submission may still have made a job.
_NOT_ABOUT_THE_JOB = Code.NOT_AUTHORIZED, Code.UNKNOWN_SERVICE, Code.SITE_FAULT, Code.BAD_HTTP


class NewJob(NamedTuple):
    """A request that is ready to be sent."""

    rsl: str
    service: str
    account: str
    key: str  # A gramway site makes only one job of all the submissions with this id.
    storage_token: str = ""

    @classmethod
    def of(cls, request: Boolean, service: str, key: str | None = None) -> Self:
        name, _, account = service.partition("@")
        account = account or requests.account_in(request) or ""
        key = key or secrets.token_hex(16)
        return cls(unparse(request), name, account, key, storage_token_of(request))


class SiteSession(ABC):
    """A connection to a site, for submitting jobs. Its methods raise `GramError`."""

    is_https = is_gramway = True

    def __init__(self, user: User, grants: FileGrants, address: str, full_proxy: bool) -> None:
        """`address` is this machine's address on its connection to the site."""
        self._user, self.grants, self._address = user, grants, address
        self._is_limited = not full_proxy
        self._file_server: Relay | Listener | None = None
        self._lock = threading.Lock()

    @abstractmethod
    def submit(self, job: NewJob, *, is_followed: bool = False) -> JobHandle:
        """Submit a job, and leave any commit to the caller. A dry run raises `Code.DRY_RUN`."""

    def with_file_url(
        self, request: Boolean, inputs: "InputSnapshot | None", *, listens: bool = False
    ) -> Boolean:
        """Start serving the granted files, and return the request with their URL."""
        with self._lock:
            server = self._file_server = self._file_server or self._open_file_server(listens)
        return requests.with_gass_url(request, server.url + (inputs.prefix if inputs else ""))

    def close(self) -> None:
        with self._lock:
            server, self._file_server = self._file_server, None
        if server:
            server.close()

    def _open_file_server(self, listens: bool) -> Relay | Listener:
        return open_listener(self._user, self._address, self.grants.serve)

    def _send_once(
        self,
        send: Callable[[], T],
        outage_seconds: float,
        retry_seconds: float,
        *,
        may_exist: bool = False,
        is_batch: bool = False,
    ) -> T:
        """Send a submission so that no job runs twice, or else raise `Code.MAYBE_SUBMITTED`.

        It waits `outage_seconds` for a site that is down, and at least `retry_seconds` if a reply
        has been lost. It `may_exist` already if an earlier command has sent it.
        """

        def attempt() -> T:
            nonlocal may_exist
            try:
                return send()
            except GramError as error:
                may_exist |= error.code == Code.CONNECTION_BROKE
                raise

        try:
            try:
                return attempt()
            except GramError as error:
                # A stock site would run the job twice.
                if not (self.is_gramway and is_temporary(error) and (outage_seconds or may_exist)):
                    raise
            return with_retries(attempt, max(outage_seconds, retry_seconds))
        except GramError as error:
            is_unclear = is_batch or is_temporary(error) or error.code in _NOT_ABOUT_THE_JOB
            raise _maybe_submitted(error) if may_exist and is_unclear else error from None


class GramSession(SiteSession):
    """A GRAM session, for one job. Only the delegation shows whether the site runs gramway."""

    is_https = False

    def __init__(
        self,
        user: User,
        contact: ServiceContact,
        grants: FileGrants,
        channel: TlsChannel,
        full_proxy: bool,
    ) -> None:
        super().__init__(user, grants, channel.socket.getsockname()[0], full_proxy)
        self._contact, self._stack = contact, ExitStack()
        self._unused = [self._delegate(channel)]

    def submit(self, job: NewJob, *, is_followed: bool = False) -> JobHandle:
        callbacks = None
        if is_followed:
            callbacks = CallbackListener(self._user, self._address)
            self._stack.callback(callbacks.close)
        key = job.key if self.is_gramway else None
        message = JobRequest(job.rsl, callbacks.url if callbacks else "", submission_id=key)
        target = f"/{job.service}@{job.account}" if job.account else f"/{job.service}"

        def send() -> Acceptance:
            channel, cleanup = self._unused.pop() if self._unused else self._delegate(None)
            with cleanup:
                reply = send_request(
                    channel, self._contact.host, GramRequest(target, message.to_fields())
                )
            return Acceptance.from_fields(reply)

        acceptance = self._send_once(send, 0, OUTAGE_SECONDS)
        handle = GramJob(self._user, acceptance.contact, callbacks)
        handle.is_two_phase = acceptance.awaits_commit
        return handle

    def close(self) -> None:
        super().close()
        self._stack.close()

    def _delegate(self, channel: TlsChannel | None) -> tuple[TlsChannel, ExitStack]:
        """Return a connection that has delegated a proxy, and what closes it."""
        with ExitStack() as stack:
            call = gatekeeper_connection(self._user, self._contact, connection=channel)
            channel = stack.enter_context(call)
            self.is_gramway = delegate(channel, self._user, limited=self._is_limited)
            return channel, self._stack.enter_context(stack.pop_all())


class HttpsSession(SiteSession):
    """A session for any number of jobs, which any thread may use."""

    def __init__(
        self,
        api: HttpsClient,
        grants: FileGrants,
        relay_name: str | None = None,
        address: str = "",
        full_proxy: bool = False,
    ) -> None:
        """Pass the `relay_name` of an earlier session to serve the files of its jobs."""
        super().__init__(api.user, grants, address, full_proxy)
        self.api, self._relay_name = api, relay_name
        self._post = partial(api.submit, limited=self._is_limited)

    def batch_job(
        self,
        request: Boolean,
        service: str,
        inputs: "InputSnapshot | None",
        key: str | None = None,
        *,
        stays: bool = True,
        checks: bool = True,
    ) -> NewJob:
        """Prepare a job whose output the site keeps. The keywords are those of `FileGrants.add`."""
        if requests.uses_gass_url(request):
            with self._lock:
                self.grants.add(request, FileAccess.NAMED, stays=stays, checks=checks)
            request = self.with_file_url(request, inputs)
        return NewJob.of(requests.with_kept_streams(request), service, key)

    def submit(self, job: NewJob, *, is_followed: bool = False) -> HttpsJob:
        return self._submit(job, 0, OUTAGE_SECONDS)

    def start(self, job: NewJob) -> HttpsJob:
        """Submit and commit a job, and wait a little if the site is down."""
        return _committed(self._submit(job, _RETRY_SECONDS, _RETRY_SECONDS))

    def start_many(
        self, jobs: list[NewJob], seconds: float = _RETRY_SECONDS, *, may_exist: bool = False
    ) -> Iterator[HttpsJob | GramError]:
        """Submit and commit jobs. Yield a handle or an error for each, in order.

        `seconds` is how long to wait for a site that is down.
        """
        outage: GramError | None = None
        for batch in _batches(jobs):
            body = {"jobs": list(map(self._body, batch))}
            send = partial(self._post, "/batches", body, batch[0].account)
            try:
                if outage:
                    raise outage
                reply = self._send_once(
                    send, seconds, _RETRY_SECONDS, may_exist=may_exist, is_batch=True
                )
            except GramError as error:
                if is_temporary(error):  # The later batches need not wait for the site again.
                    outage = error
                yield from [error] * len(batch)
                continue
            for result in reply["results"]:
                try:
                    yield _committed(self._handle(result))
                except GramError as error:
                    yield error

    def close(self) -> None:
        super().close()
        if self._address:  # `open_session` has made the client for this session alone.
            self.api.retire()
        self.api.close()

    def _open_file_server(self, listens: bool) -> Relay | Listener:
        if listens:
            return super()._open_file_server(listens)
        return Relay(self.api, self.grants.serve, self._relay_name)

    def _body(self, job: NewJob) -> Json:
        proxy = "limited" if self._is_limited else "full"
        body = {"rsl": job.rsl, "service": job.service, "submission_id": job.key, "proxy": proxy}
        optional = {"account": job.account, "storage_token": job.storage_token}
        return body | {name: value for name, value in optional.items() if value}

    def _submit(self, job: NewJob, outage_seconds: float, retry_seconds: float) -> HttpsJob:
        send = partial(self._post, "/jobs", self._body(job), job.account)
        return self._handle(self._send_once(send, outage_seconds, retry_seconds))

    def _handle(self, reply: Json) -> HttpsJob:
        if "error" in reply:
            raise error_in(reply)
        if "dry_run" in reply:
            raise GramError(Code.DRY_RUN, "the dry run passed; the request is valid")
        return HttpsJob.of(self.api, reply)


def open_session(
    user: User, contact: ServiceContact, grants: FileGrants, *, full_proxy: bool
) -> SiteSession:
    """Connect to a site, with the best protocol that it and the user's proxy allow."""
    if is_ssh(contact.host):  # Log in first, so that Ctrl-C at a prompt works as usual.
        from clients.ssh.site import ssh_site

        ssh_site(contact.host).log_in()
    user = user.at(contact.host, contact.port)
    channel = connect(user, contact, request_http=prefers_https(user, contact))
    if not channel.session.is_http:
        return GramSession(user, contact, grants, channel, full_proxy)
    address = channel.socket.getsockname()[0]
    return HttpsSession(HttpsClient(user, contact, channel), grants, None, address, full_proxy)


def is_surely_refused(error: GramError) -> bool:
    """True if a submission that failed with this error has made no job, so it may go elsewhere."""
    # A site that meets an error of its own may have stored the job first.
    doubtful = Code.MAYBE_SUBMITTED, Code.SITE_FAULT, Code.IO, Code.BAD_MESSAGE, Code.BAD_HTTP
    return isinstance(error, NotSubmitted) or error.code not in doubtful


def _maybe_submitted(error: GramError) -> GramError:
    message = f"the site's reply was lost ({error}), so the job may or may not have run"
    return GramError(Code.MAYBE_SUBMITTED, message)


def _committed(job: HttpsJob) -> HttpsJob:
    if job.is_two_phase and job.fields["state"] == "UNSUBMITTED":
        try:
            job.commit(seconds=_RETRY_SECONDS)
        except GramError as error:
            raise _maybe_submitted(error) from None
    return job


def _batches(jobs: list[NewJob]) -> Iterator[list[NewJob]]:
    batch: list[NewJob] = []
    size = 0
    for job in jobs:
        is_full = (
            len(batch) >= _BATCH_JOBS or size + len(job.rsl) + len(job.storage_token) > _BATCH_BYTES
        )
        # The site refuses a whole batch for its account, or for its first job's service.
        is_alike = batch and (job.account, job.service) == (batch[0].account, batch[0].service)
        if batch and (is_full or not is_alike):
            yield batch
            batch, size = [], 0
        batch.append(job)
        size += len(job.rsl) + len(job.storage_token)
    if batch:
        yield batch
