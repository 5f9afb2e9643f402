"""The `gramway check` command, which tests each thing that a job needs, in order."""

import os
import re
import secrets
import socket
import tempfile
import threading
import time
from argparse import Namespace
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime

import h11

from clients.broker.site_query import query_sites
from clients.jobs import requests
from clients.jobs.submission import JobPlan, Submission
from clients.settings import default_site
from clients.ssh.site import ssh_site
from clients.transport import gram_client
from clients.transport.https_client import check_access
from clients.transport.index import IndexEntry, contact_named
from clients.transport.user import User
from gass.http import HttpChannel, header
from gass.relay import format_urls
from gram.contacts import ServiceContact, host_and_port, is_ssh
from gram.errors import Code, GramError
from gram.messages import Status
from gram.request_text import parse_request
from gram.states import State
from gram.steps import Steps
from gramway._cli.checklist import Checklist
from gramway._cli.flags import command, flag, number_flag
from gramway._cli.site_flags import default_flags
from gsi.credential import current_proxy, default_proxy_path, format_utc
from gsi.errors import GsiError, UntrustedCa
from gsi.names import one_line
from gsi.proxy import identity_of, is_limited
from rsl.errors import quoted
from rsl.tree import Boolean, assignment

_GRID_STEPS = "trust", "name", "connection", "clock", "mapping", "service", "job"
_SSH_STEPS = "login", "cluster", "site", "service", "job"
_SKEW_SECONDS = 300  # how far into the past a new proxy's start is set
_PROXY_NOTICE = timedelta(hours=1)


@command(
    "gk.example.org",
    flag("[SITE]", "the site to check (default: your default site)"),
    flag(
        "-x RSL",
        "add RSL relations to the test job, such as '(queue=short)'",
        dest="relations",
        default="",
    ),
    number_flag(
        "--patience SECONDS", "how long to wait for the test job (default: 120)", default=120
    ),
)
def check(args: Namespace) -> int:
    site = args.site or default_site()
    if not site:
        raise GramError(Code.BAD_SERVICE_CONTACT, "name a site to check, or set GRAMWAY_SITE")
    checklist = Checklist()
    return checklist.run(ClientChecks(site, args.relations, args.patience, checklist).steps())


class ClientChecks:
    """The steps of the check. Each returns its result, or raises `GramError` or `GsiError`."""

    def __init__(self, site: str, relations: str, seconds: float, checklist: Checklist) -> None:
        self._site, self._relations, self._seconds = site, relations, seconds
        self._warn, self._trace = checklist.warn, checklist.trace
        self._refusal: GramError | None = None

    def steps(self) -> Steps:
        credential = "token" if _uses_token(self._site) else "proxy"
        for name in _SSH_STEPS if _names_ssh_site(self._site) else (credential, *_GRID_STEPS):
            yield name, getattr(self, f"_{name}_step")

    def _login_step(self) -> str:
        self._contact, self._user = contact_named(self._site), User.from_environment()
        ssh_site(self._contact.host).log_in()
        return f"ssh is logged in to {self._contact.host}"

    def _cluster_step(self) -> str:
        cluster = ssh_site(self._contact.host).cluster(asks_again=True)
        folder = cluster["scratch"] or cluster["home"]
        return f"/bin/sh and SFTP work for {cluster['user']}, whose jobs go under {folder}"

    def _site_step(self) -> str:
        self._offset: float | None = 0
        gram_client.ping(self._user, self._contact)
        return f"its files on this machine are in {ssh_site(self._contact.host).folder}"

    def _token_step(self) -> str:
        contact = contact_named(self._site)
        self._user = User.from_environment().at(contact.host, contact.port)
        token = self._user.describe()
        return f"{token['identity']}, from {token['credential']}, until {token['expires']}"

    def _proxy_step(self) -> str:
        try:
            proxy = current_proxy()
        except GsiError as error:
            hint = f"; if the site takes tokens, run gramway login {self._site}"
            raise GsiError(f"{error}{'' if default_proxy_path().exists() else hint}") from None
        self._user = User.from_environment()
        start = proxy.certificate.not_valid_before_utc
        if start > datetime.now(UTC):
            raise GsiError(
                f"the proxy is not valid until {format_utc(start)}; "
                "set the clock, and run grid-proxy-init"
            )
        if is_limited(proxy.chain):
            raise GsiError("a limited proxy cannot submit; run grid-proxy-init without -limited")
        if proxy.expires < datetime.now(UTC) + _PROXY_NOTICE:
            self._warn("the proxy expires within the hour; run grid-proxy-init")
        return f"{one_line(identity_of(proxy.chain))}, until {format_utc(proxy.expires)}"

    def _trust_step(self) -> str:
        trust = self._user.trust
        if not any(trust.path.glob("*.0")):
            return f"only the system's CAs, since {trust.path} holds no CA"
        try:
            if not self._user.token:
                trust.verify(self._user.proxy.chain)
        except UntrustedCa as error:  # This matters only for callbacks from a stock site.
            self._warn(str(error))
        return str(trust.path)

    def _name_step(self) -> str:
        self._contact = contact = contact_named(self._site)
        try:
            addresses = socket.getaddrinfo(contact.host, contact.port, type=socket.SOCK_STREAM)
        except socket.gaierror:
            raise GramError(
                Code.CANNOT_CONNECT, f"host {contact.host} not found; check the contact"
            ) from None
        if contact.subject and not re.search("[=@]", contact.subject):
            self._warn(f"{quoted(contact.subject)} is not a port; it is read as the site's subject")
        return f"{contact.host} is {', '.join(dict.fromkeys(str(row[-1][0]) for row in addresses))}"

    def _connection_step(self) -> str:
        contact, self._offset = self._contact, None
        with gram_client.connect(self._user, contact, request_http=True) as channel:
            if channel.session.is_http:
                with self._user.translating_errors(contact.host, contact.port):
                    self._offset = _clock_offset(
                        HttpChannel(channel, h11.CLIENT), host_and_port(contact.host, contact.port)
                    )
            kind = "gramway" if channel.session.is_http else "stock Globus"
            return f"port {contact.port} is {kind}, as {channel.peer.identity}"

    def _clock_step(self) -> str:
        if self._offset is None:
            return "not known, as the site does not report its time"
        seconds = round(self._offset)
        difference = (
            f"the site's clock is {abs(seconds)} s {'ahead of' if seconds > 0 else 'behind'} yours"
        )
        if abs(seconds) > _SKEW_SECONDS:
            raise GramError(
                Code.NOT_AUTHORIZED,
                f"{difference}, so new logins are refused; correct the wrong clock with NTP",
            )
        return difference if abs(seconds) > 2 else "your clock agrees with the site's"

    def _mapping_step(self) -> str:
        try:
            check_access(self._user, self._contact)
        except GramError as error:
            if error.code != Code.UNKNOWN_SERVICE:
                raise
            self._refusal = error
        return "the site lets you in"

    def _service_step(self) -> str:
        if self._refusal:
            raise self._refusal
        if self._offset is not None:
            (report,) = query_sites(self._user, [IndexEntry.of(self._contact)], long_timeout=True)
            for offer in (offer for offer in report.offers if offer.is_general_purpose):
                if offer.closed or offer.service_error:
                    hint = "" if is_ssh(self._contact.host) else "; tell the site's admin"
                    message = offer.closed or f"{offer.service_error}{hint}"
                    raise GramError(Code.NOT_NOW, message)
                return f"{self._contact.service} takes jobs, for {offer.scheduler}"
        return f"{self._contact.service} exists"

    def _job_step(self) -> str:
        token = secrets.token_hex(4)
        request = requests.as_one_job(
            parse_request(f"&(executable=/bin/echo)(arguments={token}){self._relations}")
        )
        request = _with_default_flags(request, self._contact)
        with tempfile.TemporaryFile() as output:
            plan = JobPlan(contact=self._contact, request=request, consoles=(output.fileno(),) * 2)
            with Submission(self._user, plan) as submission:
                status = self._follow(submission)
            printed = os.fsdecode(os.pread(output.fileno(), 1 << 16, 0))
        if status.state is State.FAILED:
            raise GramError(
                status.failure_code, f"the job failed because {format_urls(status.reason)}"
            )
        if status.exit_code or token not in printed:
            outcome = (
                f"the job exited with {status.exit_code or 0} and printed {quoted(printed.strip())}"
            )
            raise GramError(
                Code.COULD_NOT_RUN,
                f"{outcome}, where /bin/echo should print {token}; tell the site's admin",
            )
        return "the job ran, and its output came back"

    def _follow(self, submission: Submission) -> Status:
        """Submit the test job and print its states. Cancel it if it does not end in time."""
        start, stuck = time.monotonic(), list[Status]()

        def trace(text: object) -> None:
            self._trace(f"{time.monotonic() - start:6.2f} s  {text}")

        def give_up() -> None:
            with suppress(GramError):
                stuck.append(submission.job.status())
                submission.job.cancel()

        if not submission.submit():
            raise GramError(Code.DRY_RUN, "a dry run does not test the site; leave out dry_run")
        trace(f"accepted as {submission.job.contact}")
        timer = threading.Timer(self._seconds, give_up)
        timer.start()
        try:
            status = submission.follow(lambda status: trace(status.state.name))
        finally:
            timer.cancel()
        if stuck and status.state is State.FAILED:
            reason = f" ({format_urls(stuck[0].reason)})" if stuck[0].reason else ""
            hint = "try later, another queue with -x, or more --patience"
            raise GramError(
                Code.NOT_NOW,
                f"the job was still {stuck[0].state.name} after {self._seconds:g} s{reason}, "
                f"and is cancelled; {hint}",
            )
        return status


def _with_default_flags(request: Boolean, site: ServiceContact) -> Boolean:
    """Add the user's default queue, account and so on, without which a job may be refused."""
    if not (defaults := default_flags(site)):
        return request
    values = {name: getattr(defaults, name) for name in ("queue", "project", "qos", "constraint")}
    values["max_wall_time"] = defaults.time
    added = (assignment(name, value) for name, value in values.items() if value)
    return Boolean("&", (*added, *request.operands))


def _uses_token(site: str) -> bool:
    """True if the user would show the site a token, or if their choice of a token has an error."""
    try:
        contact = contact_named(site)
    except GramError:  # The step that reads the name reports the error.
        return False
    try:
        return not is_ssh(contact.host) and bool(
            User.from_environment().token_for(contact.host, contact.port)
        )
    except (GramError, GsiError):
        return True


def _names_ssh_site(text: str) -> bool:
    with suppress(GramError):  # The step that reads the name reports the error.
        return is_ssh(text) or is_ssh(contact_named(text).host)
    return False


def _clock_offset(http: HttpChannel, host: str) -> float:
    """Return how many seconds the site's clock is ahead. Even an error reply has a date."""
    http.send(h11.Request(method="GET", target="/v1", headers=[("Host", host)]), h11.EndOfMessage())
    head = http.next_event()
    date = header(head, "date") if isinstance(head, h11.Response) else None
    if not date:
        raise GramError(Code.BAD_MESSAGE, "this is a web server, not a grid site; check the port")
    try:
        return parsedate_to_datetime(date).timestamp() + 0.5 - time.time()
    except ValueError:
        raise GramError(Code.BAD_MESSAGE, "the server's date is invalid; check the port") from None
