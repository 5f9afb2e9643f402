"""What `gramway check` tries, in the order in which a job needs it."""

import os
import re
import secrets
import socket
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime

import h11

from clients.jobs import requests
from clients.jobs.submission import Plan, Submission
from clients.transport import gram_client
from clients.transport.index import contact_named
from clients.transport.user import User
from gass.http import Conversation, header
from gass.relay import shown
from gram.contacts import host_and_port
from gram.errors import Code, GramError
from gram.messages import Status
from gram.request_text import parse_request
from gram.states import State
from gram.steps import Steps
from gsi.credential import current_proxy, moment
from gsi.errors import GsiError, UntrustedCa
from gsi.names import one_line
from gsi.proxy import identity_of, is_limited
from gsi.trust import TrustFolder
from rsl.errors import quoted

_SKEW_SECONDS = 300  # by which a new proxy is dated back
_PROXY_NOTICE = timedelta(hours=1)


class Diagnosis:
    """Each step says what it found, or raises `GramError` or `GsiError`."""

    def __init__(
        self,
        site: str,
        relations: str,
        seconds: float,
        warn: Callable[[str], object],
        trace: Callable[[str], object],
    ) -> None:
        self._site, self._relations, self._seconds = site, relations, seconds
        self._warn, self._trace = warn, trace
        self._refusal: GramError | None = None

    def steps(self) -> Steps:
        for name in ("proxy", "trust", "name", "connection", "clock", "mapping", "service", "job"):
            yield name, getattr(self, f"_{name}_step")

    def _proxy_step(self) -> str:
        self._proxy = proxy = current_proxy()
        if (start := proxy.certificate.not_valid_before_utc) > datetime.now(UTC):
            raise GsiError(
                f"it is not valid until {moment(start)}; set the clock, and run grid-proxy-init"
            )
        if is_limited(proxy.chain):
            raise GsiError(
                "it is a limited proxy, which cannot submit; run grid-proxy-init without -limited"
            )
        if proxy.expires < datetime.now(UTC) + _PROXY_NOTICE:
            self._warn("it expires within the hour; run grid-proxy-init")
        return f"{one_line(identity_of(proxy.chain))}, until {moment(proxy.expires)}"

    def _trust_step(self) -> str:
        self._user = User(self._proxy, trust := TrustFolder.default())
        if not any(trust.path.glob("*.0")):
            raise GsiError(f"{trust.path} holds no CA; get its files from the site's admin")
        try:
            trust.verify(self._proxy.chain)
        except UntrustedCa as error:  # only a stock site, which calls us back, minds that
            self._warn(str(error))
        return str(trust.path)

    def _name_step(self) -> str:
        self._contact = contact = contact_named(self._site)
        try:
            found = socket.getaddrinfo(contact.host, contact.port, type=socket.SOCK_STREAM)
        except socket.gaierror:
            raise GramError(
                Code.CANNOT_CONNECT, f"there is no host called {contact.host}; check the contact"
            ) from None
        if contact.subject and not re.search("[=@]", contact.subject):
            self._warn(f"{quoted(contact.subject)} is no port, and is taken for the site's subject")
        return f"{contact.host} is {', '.join(dict.fromkeys(str(each[-1][0]) for each in found))}"

    def _connection_step(self) -> str:
        contact, self._site_time = self._contact, None
        with gram_client.dial(self._user, contact, asks_for_http=True) as channel:
            if channel.session.is_http:
                with self._user.faults_of(contact.host, contact.port):
                    self._site_time = _time_of(
                        Conversation(channel, h11.CLIENT), host_and_port(contact.host, contact.port)
                    )
            kind = "gramway" if channel.session.is_http else "stock Globus"
            return f"port {contact.port} is {kind}, as {channel.peer.identity}"

    def _clock_step(self) -> str:
        if self._site_time is None:
            return "not known, as the site does not tell its time"
        seconds = round(self._site_time)
        told = f"the site's is {abs(seconds)} s {'ahead of' if seconds > 0 else 'behind'} yours"
        if abs(seconds) > _SKEW_SECONDS:
            raise GramError(
                Code.NOT_AUTHORIZED,
                f"{told}, so new proxies are refused; have the wrong one follow NTP",
            )
        return told if abs(seconds) > 2 else "it agrees with the site's"

    def _mapping_step(self) -> str:
        try:
            gram_client.ping(self._user, self._contact)
        except GramError as error:
            if error.code != Code.UNKNOWN_SERVICE:
                raise
            self._refusal = error
        return "the site lets you in"

    def _service_step(self) -> str:
        if self._refusal:
            raise self._refusal
        if self._site_time is not None:
            from clients.broker.site_query import survey
            from clients.transport.index import Listing

            (report,) = survey(self._user, [Listing.of(self._contact)], is_patient=True)
            for offer in (each for each in report.offers if each.is_usual):
                if fault := offer.closed or (
                    offer.trouble and f"{offer.trouble}; tell the site's admin"
                ):
                    raise GramError(Code.NOT_NOW, fault)
                return f"{self._contact.service} takes jobs, for {offer.scheduler}"
        return f"{self._contact.service} exists"

    def _job_step(self) -> str:
        word = secrets.token_hex(4)
        request = requests.as_one_job(
            parse_request(f"&(executable=/bin/echo)(arguments={word}){self._relations}")
        )
        with tempfile.TemporaryFile() as output:
            plan = Plan(contact=self._contact, request=request, consoles=(output.fileno(),) * 2)
            with Submission(self._user, plan) as submission:
                status = self._follow(submission)
            printed = os.fsdecode(os.pread(output.fileno(), 1 << 16, 0))
        if status.state is State.FAILED:
            raise GramError(status.failure_code, f"it failed because {shown(status.reason)}")
        if status.exit_code or word not in printed:
            what = f"it exited with {status.exit_code or 0} and printed {quoted(printed.strip())}"
            raise GramError(
                Code.COULD_NOT_RUN,
                f"{what}, where /bin/echo should print {word}; tell the site's admin",
            )
        return "it ran, and its output came back"

    def _follow(self, submission: Submission) -> Status:
        start, stuck = time.monotonic(), list[Status]()

        def trace(text: object) -> None:
            self._trace(f"{time.monotonic() - start:6.2f} s  {text}")

        def give_up() -> None:
            with suppress(GramError):
                stuck.append(submission.job.status())
                submission.job.cancel()

        if not submission.submit():
            raise GramError(Code.DRY_RUN, "a dry run is no test; leave that out")
        trace(f"accepted as {submission.job.contact}")
        (timer := threading.Timer(self._seconds, give_up)).start()
        try:
            status = submission.follow(lambda status: trace(status.state.name))
        finally:
            timer.cancel()
        if stuck and status.state is State.FAILED:
            why = f" ({shown(stuck[0].reason)})" * bool(stuck[0].reason)
            cure = "try later, another queue with -x, or more --patience"
            raise GramError(
                Code.NOT_NOW,
                f"it was still {stuck[0].state.name} after {self._seconds:g} s{why}, "
                f"and is cancelled; {cure}",
            )
        return status


def _time_of(http: Conversation, host: str) -> float:
    """How far the site's clock is ahead. Even a refusal tells that."""
    http.send(h11.Request(method="GET", target="/v1", headers=[("Host", host)]), h11.EndOfMessage())
    if not isinstance(head := http.next_event(), h11.Response) or not (
        date := header(head, "date")
    ):
        raise GramError(Code.BAD_MESSAGE, "it is a web server, but no grid site; check the port")
    try:
        return parsedate_to_datetime(date).timestamp() + 0.5 - time.time()
    except ValueError:
        raise GramError(Code.BAD_MESSAGE, "its date cannot be read; check the port") from None
