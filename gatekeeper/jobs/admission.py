"""From a caller's RSL to a job that can be stored, or to a refusal. No file is touched."""

import shlex
import time
from dataclasses import dataclass, replace
from pathlib import Path

from adapters.errors import Unsupported
from adapters.service import FORK, Service
from adapters.static_checks import check_built_in
from gatekeeper.config.applications import Application, check_confined_paths
from gatekeeper.config.policy import ServicePolicy
from gatekeeper.config.settings import Settings
from gatekeeper.jobs.staging_rules import check_urls
from gatekeeper.jobs.stock_helpers import stand_in_for
from gatekeeper.launcher.accounts import Account
from gram.attributes import Attributes
from gram.contacts import JobContact
from gram.description import JobDescription, describe
from gram.errors import Code, GramError
from gram.locations import CacheUrl
from gram.request_text import parse_request
from gram.substitutions import predefined, substitute
from gsi.masking import without_url_secrets
from jobmanager.model.job import ID_DIGITS, NEVER, Job
from jobmanager.model.record import JobControl, JobSpec, JobStatus
from jobmanager.runners.scheduler import code_for
from rsl.errors import printable, quoted, size
from rsl.printer import unparse
from rsl.tree import Boolean, Request, relations

_NOWHERE = Path("/dev/null/none")


@dataclass(frozen=True)
class SubmitRequest:
    """Who asks for what, and of whom."""

    identity: str
    account: Account
    service: str
    rsl: str
    host_subject: str
    submission_id: str | None = None
    request: Request | None = None  # the part of `rsl` that is meant, once it has been parsed

    def parsed(self, site: Settings) -> Request:
        return self.request or parse_request(self.rsl, site.max_request_bytes, site.max_rsl_depth)

    def evaluate(self, site: Settings, contact: JobContact) -> Request:
        request = self.parsed(site)
        symbols = self.symbols(site, contact)
        return substitute(request, symbols, contact.job_id, site.max_expanded_bytes)

    def symbols(self, site: Settings, contact: JobContact) -> dict[str, str]:
        account = _where_it_runs(self.account, site.services.get(self.service))
        return predefined(
            home=account.home,
            account=account.name,
            identity=self.identity,
            contact=contact,
            host_subject=self.host_subject,
        )


@dataclass(frozen=True)
class Admitted:
    job: Job
    attributes: Attributes
    description: JobDescription
    rsl: str


def admit(
    petition: SubmitRequest, request: Request, site: Settings, contact: JobContact
) -> Admitted:
    """`request` has been evaluated. Raises `GramError`."""
    account, job_id = petition.account, contact.job_id
    service, policy = site.services[petition.service], site.policies[petition.service]
    there, application = _where_it_runs(account, service), application_in(request, site)
    allowed = site.confinement_of(petition.identity)
    if application:
        _check_allowed(request, application.name, allowed)
        fresh_in = None if allowed is None else there.home
        request = application.expand_request(request, fresh_in=fresh_in, job_id=job_id)
        policy = application.policy
    description = describe(Attributes(request, policy.added), there.home, job_id)
    if stand_in := None if description.dry_run or application else stand_in_for(description):
        request, service, policy, there = (
            stand_in,
            Service(name=service.name),
            ServicePolicy(),
            account,
        )
    if allowed is not None:
        _check_confined(request, policy, site, there.home, allowed, is_stand_in=bool(stand_in))
    completed = policy.apply_defaults(request, petition.symbols(site, contact))
    attributes = Attributes(completed, policy.added)
    if stand_in or completed is not request:
        description = describe(attributes, there.home, job_id)
    if limits := policy.limits_for(attributes, description.resources):
        completed = Boolean("&", (*relations(completed), *limits))
        description = describe(Attributes(completed, policy.added), there.home, job_id)
    _check(attributes, description, account, site, service)
    _check_queue(attributes, description, site, service, policy)
    check_urls(attributes, description, site, is_confined=False)
    if len(rsl := unparse(completed)) > site.max_expanded_bytes:
        raise GramError(
            Code.TOO_LONG,
            f"with its substitutions the request is longer than {size(site.max_expanded_bytes)}; "
            "stage bulky input as a file",
        )
    waits, ssh, part = description.commit_seconds, service.ssh, description.part
    spec = JobSpec(
        contact=str(contact),
        identity=petition.identity,
        account=account.name,
        service=petition.service,
        adapter=service.signature,
        home=str(there.home),
        folder=str(account.expand(site.jobs_folder) / str(job_id)),
        remote_folder=str(there.expand(Path(ssh.jobs_folder)) / str(job_id)) if ssh else "",
        cache=str(account.expand(site.cache_folder)),
        submission_id=petition.submission_id,
        title=_title(description, application),
        command=_command(description, application),
        directory=str(description.directory if description.is_fresh else description.scratch or ""),
        application=application.name if application else "",
        project=(description.resources.project or "")[:200],
        count=description.resources.count,
        is_confined=allowed is not None,
        is_interactive=description.is_interactive,
        stages_in=description.stages_in,
        streams_out=_streams_out(description) or bool(description.sync_out),
        is_helper=bool(stand_in),
        has_barrier=part.has_barrier,
        lease_seconds=part.lease_seconds,
    )
    now, priority = time.time(), description.resources.priority
    control = JobControl(
        priority=priority,
        holds=description.holds,
        stages_out=bool(description.stage_out or description.sync_out),
        expects_fetch=bool(
            description.results or (description.is_fresh and not description.stage_out)
        ),
        final_commit_seconds=waits and waits + description.expiration_seconds,
        # A lease, unlike a deadline, allows for the time that the site is down.
        commit_deadline=(NEVER if part.lease_seconds else now + waits) if waits else None,
    )
    status = JobStatus(accepted_at=now, sent_priority=priority)
    job = Job(id=job_id, spec=spec, control=control, status=status)
    return Admitted(job, attributes, description, rsl)


def admit_anywhere(
    petition: SubmitRequest, request: Request, site: Settings, contact: JobContact
) -> Admitted:
    """At the service of its application, if it names one."""
    application = application_in(request, site)
    if application and application.service != petition.service:
        petition = replace(petition, service=application.service)
        request = petition.evaluate(site, contact)  # its home may be another host's
        if application_in(request, site) is not application:
            raise GramError(Code.BAD_EXECUTABLE, "application cannot depend on a variable")
    return admit(petition, request, site, contact)


def sample_job(site: Settings, account: Account, service: str, rsl: str) -> Admitted:
    """Return what a request would become, for an admin's tool. Raises `GramError`."""
    petition = SubmitRequest("/CN=you", account, service, rsl, "/CN=host")
    contact = JobContact(site.host, site.port, site.port, 10 ** (ID_DIGITS - 1))
    return admit(petition, petition.evaluate(site, contact), site, contact)


def placeholder_job(site: Settings, identity: str, account: Account, service: str) -> Job:
    """For an errand that concerns an account, and none of its jobs. It is never stored."""
    spec = JobSpec(
        contact="",
        identity=identity,
        account=account.name,
        service=service,
        adapter=site.services[service].signature,
        home=str(account.home),
        folder=str(account.expand(site.jobs_folder) / "0"),
        cache=str(account.expand(site.cache_folder)),
    )
    return Job(id=0, spec=spec)


def application_in(request: Request, site: Settings) -> Application | None:
    """Raises `GramError`."""
    if not (named := [each for each in relations(request) if each.name == "application"]):
        return None
    given = Attributes(Boolean("&", (named[-1],)))
    if not site.applications:
        given.refuse(
            "application", "means nothing here, as the site defines none; name an executable"
        )
    return site.applications[given.choice("application", *site.applications) or ""]


def _check_allowed(request: Request, name: str | None, allowed: tuple[str, ...] | None) -> None:
    if allowed is not None and name not in allowed:
        offsets = (
            each.offset for each in relations(request) if each.name in ("application", "executable")
        )
        cure = f"name one, as in (application={allowed[0]})" if allowed else "ask its admin"
        message = (
            f"the site lets you run only its applications ({', '.join(allowed) or 'none'}); {cure}"
        )
        raise GramError(Code.NOT_THE_OWNER, message, next(offsets, None))


def _check_confined(
    request: Request,
    policy: ServicePolicy,
    site: Settings,
    home: Path,
    allowed: tuple[str, ...],
    *,
    is_stand_in: bool,
) -> None:
    """Before the admin's own defaults are added. A stand-in has no directory, so no path fits."""
    given = Attributes(request, policy.added)
    description = describe(given, home, 0)
    if "application" not in given and not is_stand_in:
        _check_allowed(request, None, allowed)
    check_urls(given, description, site, is_confined=True)
    check_confined_paths(
        given, replace(description, directory=_NOWHERE) if is_stand_in else description
    )


def _title(description: JobDescription, application: Application | None) -> str:
    program = description.executable
    name = Path(program.name).name
    title = (
        description.resources.name
        or description.part.label
        or (application.name if application else name)
    )
    return printable(title)[:200]


def _command(description: JobDescription, application: Application | None) -> str:
    program = application.name if application else Path(description.executable.name).name
    command = shlex.join([program, *description.arguments[:100]])
    return printable(without_url_secrets(command)[:200])  # a cut could make a password look plain


def _check_queue(
    given: Attributes,
    description: JobDescription,
    site: Settings,
    service: Service,
    policy: ServicePolicy,
) -> None:
    """A job that asks for a queue is meant for a scheduler, and must not run on the head node."""
    is_known = (rule := policy.rules.get("queue")) and rule.choices  # the admin has listed some
    if description.requires_queue and "queue" in given and service.adapter == FORK and not is_known:
        others = [name for name, each in site.services.items() if each.adapter != FORK]
        cure = (
            f"use a service that has queues: {', '.join(f'{site.contact}/{n}' for n in others)}"
            if others
            else "no service of this site has queues, so name another site, or no queue"
        )
        given.refuse(
            "queue", f"cannot be honoured by {service.name}, which has no scheduler; {cure}"
        )


def _where_it_runs(account: Account, service: Service | None) -> Account:
    if not service or not service.ssh:
        return account
    return Account(
        service.ssh.user_for(account.name), service.ssh.home_for(account.name, account.home)
    )


def _check(
    given: Attributes,
    description: JobDescription,
    account: Account,
    site: Settings,
    service: Service,
) -> None:
    if description.username not in (None, account.name):
        complaint = f"is {quoted(description.username or '')}, but you run as {account.name} here"
        given.refuse("username", f"{complaint}; remove it", Code.WRONG_ACCOUNT)
    if description.resources.count > site.max_count:
        given.refuse("count", f"is above the site's max_count of {site.max_count}; ask for less")
    try:
        check_built_in(description, service)
    except Unsupported as error:
        given.refuse(error.attribute, error.detail, code_for(error))


def _streams_out(description: JobDescription) -> bool:
    """Whether a manager must copy a stream, as opposed to the job writing it in one place."""
    return any(
        len(destinations) > 1 or not isinstance(destination, Path | CacheUrl)
        for destinations in (description.stdout, description.stderr)
        for destination in destinations
    )
