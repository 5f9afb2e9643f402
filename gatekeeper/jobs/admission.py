"""Admission: checking a request, and turning it into a job to store. No file is touched."""

import secrets
import shlex
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from adapters.errors import Unsupported
from adapters.service import FORK, Service
from adapters.static_checks import check_built_in, needs_site
from gatekeeper.config.applications import Application, check_confined_paths
from gatekeeper.config.policy import ServicePolicy
from gatekeeper.config.settings import Settings
from gatekeeper.jobs.staging_rules import check_storage_token, check_urls
from gatekeeper.jobs.stock_helpers import helper_request
from gatekeeper.launcher.accounts import Account
from gram.attributes import Attributes
from gram.contacts import SSH_SITE_PORT, JobContact
from gram.description import JobDescription, describe
from gram.errors import Code, GramError
from gram.locations import CacheUrl
from gram.request_text import parse_request
from gram.substitutions import predefined, substitute
from gram.task_description import check_array
from gram.tasks import TaskCounts
from gsi.masking import without_url_secrets
from jobmanager.model.job import ID_DIGITS, NEVER, Job
from jobmanager.model.record import JobControl, JobSpec, JobStatus
from jobmanager.runners.scheduler import code_for
from rsl.errors import printable, quoted, size
from rsl.printer import unparse
from rsl.tree import Boolean, Request, relations

_LOWEST_ID = 10 ** (ID_DIGITS - 1)
_NO_DIRECTORY = Path("/dev/null/none")  # No path can be inside this one.


@dataclass(frozen=True)
class SubmitRequest:
    """A request for a job: who sends which RSL to which service, and the job's contact."""

    settings: Settings
    identity: str
    account: Account
    service: str
    rsl: str
    host_subject: str
    contact: JobContact
    submission_id: str | None = None
    storage_token: str = field(default="", repr=False)
    tree: Request | None = None  # the parsed `rsl`, or for a subjob its own part of that
    # The account's home on the SSH host of each service that has been asked, or the error.
    ssh_homes: Mapping[str, Path | GramError] = field(default_factory=dict)

    def parse(self) -> Request:
        limits = self.settings.max_request_bytes, self.settings.max_rsl_depth
        return self.tree or parse_request(self.rsl, *limits)

    def evaluate(self) -> Request:
        """Return the parsed request with its variables replaced by their values."""
        limit = self.settings.max_expanded_bytes
        return substitute(self.parse(), self.variables(), self.contact.job_id, limit)

    def variables(self) -> dict[str, str]:
        account, service = self.execution_account(), self.settings.services.get(self.service)
        scratch = service and service.ssh and service.ssh.scratch
        return predefined(
            home=account.home,
            account=account.name,
            identity=self.identity,
            contact=self.contact,
            host_subject=self.host_subject,
            scratch=self.account.expand(Path(scratch)) if scratch else None,
        )

    def execution_account(self) -> Account:
        """Return the account on the host where the job runs, which may be reached by SSH."""
        service, account = self.settings.services.get(self.service), self.account
        if not service or not service.ssh:
            return account
        home = self.ssh_homes.get(self.service) or account.expand(Path(service.ssh.home or "~"))
        if isinstance(home, GramError):
            raise home
        return Account(service.ssh.user_for(account.name), home)


def new_contact(settings: Settings, port: int) -> JobContact:
    """Return a contact with a new, random job id."""
    job_id = _LOWEST_ID + secrets.randbelow(9 * _LOWEST_ID)
    if settings.ssh_address:
        return JobContact(settings.ssh_address, SSH_SITE_PORT, SSH_SITE_PORT, job_id)
    return JobContact(settings.host, port, settings.port, job_id)


@dataclass(frozen=True)
class Admitted:
    """A job that has passed admission, and the request from which it was made."""

    job: Job
    attributes: Attributes
    description: JobDescription
    rsl: str  # evaluated, and with the site's defaults and limits


def admit(submission: SubmitRequest, request: Request) -> Admitted:
    """Admit an evaluated request at its application's service, or else at the requested one.

    Raises `GramError`.
    """
    application = _application_in(request, submission.settings)
    if application and application.service != submission.service:
        submission = replace(submission, service=application.service)
        request = submission.evaluate()  # At this service, $(HOME) may be on another host.
        if _application_in(request, submission.settings) is not application:
            raise GramError(Code.BAD_EXECUTABLE, "application cannot depend on a variable")
    return _admit_at_service(submission, request)


def _admit_at_service(submission: SubmitRequest, request: Request) -> Admitted:
    """Apply the service's policy to an evaluated request, check it, and build the job."""
    settings, account, job_id = submission.settings, submission.account, submission.contact.job_id
    service, policy = settings.services[submission.service], settings.policies[submission.service]
    runs_as, application = submission.execution_account(), _application_in(request, settings)
    allowed = settings.confinement_of(submission.identity)
    if application:
        _check_allowed(request, application.name, allowed)
        fresh_in = None if allowed is None else runs_as.home
        request = application.expand_request(request, fresh_in=fresh_in, job_id=job_id)
        policy = application.policy
    description = describe(Attributes(request, policy.added), runs_as.home, job_id)
    helper = None if description.dry_run or application else helper_request(description)
    if helper:  # A helper job runs on this host, without a scheduler or a policy.
        request, runs_as = helper, account
        service, policy = Service(name=service.name), ServicePolicy()
    if allowed is not None:
        _check_confined(request, policy, settings, runs_as.home, allowed, is_helper=bool(helper))
    completed = policy.apply_defaults(request, submission.variables())
    attributes = Attributes(completed, policy.added)
    if helper or completed is not request:
        description = describe(attributes, runs_as.home, job_id)
    if description.array:
        check_array(attributes, description)
    pack = description.array.pack if description.array else 1
    if limits := policy.limits_for(attributes, description.resources, pack):
        completed = Boolean("&", (*relations(completed), *limits))
        description = describe(Attributes(completed, policy.added), runs_as.home, job_id)
    _check_supported(submission, attributes, description, service)
    if description.requires_queue and "queue" in attributes:
        _check_queue(attributes, settings, service, policy)
    check_urls(attributes, description, settings, is_confined=False)
    check_storage_token(attributes, description, submission.storage_token)
    rsl, limit = unparse(completed), settings.max_expanded_bytes
    if len(rsl) > limit:
        message = f"with its substitutions the request is longer than {size(limit)}"
        raise GramError(Code.TOO_LONG, f"{message}; stage bulky input as a file")
    ssh, part, resources = service.ssh, description.part, description.resources
    restarts = description.restarts
    program = application.name if application else Path(description.executable.name).name
    command = shlex.join([program, *description.arguments[:100]])
    spec = JobSpec(
        contact=str(submission.contact),
        identity=submission.identity,
        account=account.name,
        service=submission.service,
        adapter=service.signature,
        home=str(runs_as.home),
        folder=str(account.expand(settings.jobs_folder) / str(job_id)),
        remote_folder=str(runs_as.expand(Path(ssh.jobs_folder)) / str(job_id)) if ssh else "",
        cache=str(account.expand(settings.cache_folder)),
        submission_id=submission.submission_id,
        title=printable(resources.name or part.label or program)[:200],
        # Mask passwords first: in a shortened URL they might not be recognized.
        command=printable(without_url_secrets(command)[:200]),
        directory=str(description.directory if description.is_fresh else description.scratch or ""),
        application=application.name if application else "",
        project=(resources.project or "")[:200],
        count=resources.slots,
        is_confined=allowed is not None,
        is_interactive=description.is_interactive,
        stages_in=description.stages_in,
        streams_out=_streams_out(description) or bool(description.sync_out),
        is_helper=bool(helper),
        may_restart=restarts.may_restart and not description.array,
        has_rules=restarts.rules.need_watching,
        needs_site=needs_site(description, service),
        keeps_log=bool(description.log_levels or description.log_pattern),
        has_barrier=part.has_barrier,
        lease_seconds=part.lease_seconds,
    )
    now = time.time()
    tasks = TaskCounts(len(description.array)) if description.array else None
    status = JobStatus(accepted_at=now, sent_priority=resources.priority, tasks=tasks)
    job = Job(id=job_id, spec=spec, control=_initial_control(description, now), status=status)
    return Admitted(job, attributes, description, rsl)


def _initial_control(description: JobDescription, now: float) -> JobControl:
    commit_seconds = description.commit_seconds
    # A job with a lease needs no deadline. A lease does not count the time that the site is down.
    deadline = NEVER if description.part.lease_seconds else now + commit_seconds
    leaves_files = description.is_fresh and not description.stage_out
    return JobControl(
        priority=description.resources.priority,
        holds=description.holds,
        stages_out=bool(description.stage_out or description.sync_out),
        expects_fetch=bool(description.results or leaves_files),
        final_commit_seconds=commit_seconds and commit_seconds + description.expiration_seconds,
        commit_deadline=deadline if commit_seconds else None,
    )


def sample_job(settings: Settings, account: Account, service: str, rsl: str) -> Admitted:
    """Return the job that a request would become, for an admin's tool. Raises `GramError`."""
    contact = JobContact(settings.host, settings.port, settings.port, _LOWEST_ID)
    submission = SubmitRequest(settings, "/CN=you", account, service, rsl, "/CN=host", contact)
    return _admit_at_service(submission, submission.evaluate())


def placeholder_job(settings: Settings, identity: str, account: Account, service: str) -> Job:
    """Return a job that is never stored, for an action that concerns an account and not a job."""
    spec = JobSpec(
        contact="",
        identity=identity,
        account=account.name,
        service=service,
        adapter=settings.services[service].signature,
        home=str(account.home),
        folder=str(account.expand(settings.jobs_folder) / "0"),
        cache=str(account.expand(settings.cache_folder)),
    )
    return Job(id=0, spec=spec)


def _application_in(request: Request, settings: Settings) -> Application | None:
    """Return the application that a request names, if any. Raises `GramError`."""
    named = [relation for relation in relations(request) if relation.name == "application"]
    if not named:
        return None
    attributes = Attributes(Boolean("&", (named[-1],)))
    if not settings.applications:
        problem = "cannot be used here, as the site defines none; name an executable"
        attributes.refuse("application", problem)
    return settings.applications[attributes.choice("application", *settings.applications) or ""]


def _check_allowed(request: Request, name: str | None, allowed: tuple[str, ...] | None) -> None:
    """Refuse a confined identity's request unless it names one of the `allowed` applications."""
    if allowed is not None and name not in allowed:
        programs = ("application", "executable")
        offsets = (relation.offset for relation in relations(request) if relation.name in programs)
        hint = f"name one, as in (application={allowed[0]})" if allowed else "ask its admin"
        message = f"the site lets you run only its applications ({', '.join(allowed) or 'none'})"
        raise GramError(Code.NOT_THE_OWNER, f"{message}; {hint}", next(offsets, None))


def _check_confined(
    request: Request,
    policy: ServicePolicy,
    settings: Settings,
    home: Path,
    allowed: tuple[str, ...],
    *,
    is_helper: bool,
) -> None:
    """Check a confined identity's request, before the admin's own defaults are added."""
    attributes = Attributes(request, policy.added)
    description = describe(attributes, home, 0)
    if "application" not in attributes and not is_helper:
        _check_allowed(request, None, allowed)
    check_urls(attributes, description, settings, is_confined=True)
    if is_helper:  # A helper job has no directory, so it may use no path at all.
        description = replace(description, directory=_NO_DIRECTORY)
    check_confined_paths(attributes, description)


def _check_supported(
    submission: SubmitRequest, attributes: Attributes, description: JobDescription, service: Service
) -> None:
    """Refuse a request for another account, too many processes, or what the adapter cannot do."""
    account, max_count = submission.account.name, submission.settings.max_count
    if description.username not in (None, account):
        problem = f"is {quoted(description.username or '')}, but you run as {account} here"
        attributes.refuse("username", f"{problem}; remove it", Code.WRONG_ACCOUNT)
    if description.resources.slots > max_count:
        name = "count" if description.resources.count > max_count else "cpus"
        attributes.refuse(name, f"is above the site's max_count of {max_count}; ask for less")
    try:
        check_built_in(description, service)
    except Unsupported as error:
        attributes.refuse(error.attribute, error.detail, code_for(error))


def _check_queue(
    attributes: Attributes, settings: Settings, service: Service, policy: ServicePolicy
) -> None:
    """Refuse a queue at a fork service, unless the admin has listed queues for that service.

    A job that names a queue is meant for a scheduler, and must not run on the head node.
    """
    rule = policy.rules.get("queue")
    if service.adapter != FORK or (rule and rule.choices):
        return
    names = [name for name, other in settings.services.items() if other.adapter != FORK]
    hint = "no service of this site has queues, so remove the queue or use another site"
    if names:
        contacts = ", ".join(f"{settings.ssh_address or settings.contact}/{name}" for name in names)
        hint = f"use a service that has queues: {contacts}"
    problem = f"is not supported by {service.name}, which has no scheduler"
    attributes.refuse("queue", f"{problem}; {hint}")


def _streams_out(description: JobDescription) -> bool:
    """True if a manager must copy a stream, because it does not go to just one local file."""
    return any(
        len(destinations) > 1 or not isinstance(destination, Path | CacheUrl)
        for destinations in (description.stdout, description.stderr)
        for destination in destinations
    )
