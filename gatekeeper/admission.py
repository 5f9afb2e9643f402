"""From a caller's RSL to a job that can be stored, or to a refusal. No file is touched."""

import time
from dataclasses import dataclass
from pathlib import Path

from adapters.base import Unsupported
from adapters.registry import ADAPTERS
from gatekeeper.accounts import Account
from gatekeeper.settings import Settings
from gatekeeper.stock_helpers import stand_in_for
from gram.attributes import Attributes
from gram.contacts import JobContact
from gram.description import JobDescription, describe
from gram.errors import Code, GramError
from gram.locations import Kept
from gram.substitutions import parse_request, predefined, substitute
from jobmanager.job import Job
from rsl.errors import quoted, size
from rsl.printer import unparse
from rsl.tree import Request


@dataclass(frozen=True)
class Application:
    """Who asks for what, and of whom."""

    identity: str
    account: Account
    service: str
    rsl: str
    host_subject: str
    submission_id: str | None = None

    def evaluate(self, site: Settings, contact: JobContact) -> Request:
        symbols = predefined(
            home=self.account.home,
            account=self.account.name,
            identity=self.identity,
            contact=contact,
            host_subject=self.host_subject,
        )
        request = parse_request(self.rsl, site.max_request_bytes, site.max_rsl_depth)
        return substitute(request, symbols, contact.second, site.max_expanded_bytes)


@dataclass(frozen=True)
class Admitted:
    job: Job
    description: JobDescription
    rsl: str


def admit(
    application: Application, request: Request, site: Settings, contact: JobContact, credential: str
) -> Admitted:
    """`request` has been evaluated. Raises `GramError`."""
    account, adapter = application.account, site.services[application.service]
    description = _describe(request, account, contact, site, adapter)
    if stand_in := None if description.dry_run else stand_in_for(description):
        request, adapter = stand_in, "fork"
        description = _describe(request, account, contact, site, adapter)
    if len(rsl := unparse(request)) > site.max_expanded_bytes:
        raise GramError(
            Code.TOO_LONG,
            f"with its substitutions the request is longer than {size(site.max_expanded_bytes)}; "
            "stage bulky input as a file",
        )
    waits = description.commit_seconds
    job = Job(
        id=contact.second,
        contact=str(contact),
        identity=application.identity,
        account=account.name,
        service=application.service,
        adapter=adapter,
        home=str(account.home),
        folder=str(account.place(site.jobs_folder) / str(contact.second)),
        cache=str(account.place(site.cache_folder)),
        accepted_at=time.time(),
        submission_id=application.submission_id,
        stages_in=description.stages_in,
        stages_out=bool(description.stage_out),
        streams_out=_streams_out(description),
        needs_slot=not stand_in,
        final_commit_seconds=waits and waits + description.expiration_seconds,
        credential=credential,
        priority=description.priority,
        holds=description.holds,
        commit_by=time.time() + waits if waits else None,
    )
    return Admitted(job, description, rsl)


def _describe(
    request: Request, account: Account, contact: JobContact, site: Settings, adapter: str
) -> JobDescription:
    attributes = Attributes(request)
    description = describe(attributes, account.home, contact.second)
    if description.username not in (None, account.name):
        complaint = f"is {quoted(description.username or '')}, but you run as {account.name} here"
        attributes.refuse("username", f"{complaint}; remove it", Code.WRONG_ACCOUNT)
    if description.count > site.max_count:
        attributes.refuse(
            "count", f"is above the site's max_count of {site.max_count}; ask for less"
        )
    try:
        ADAPTERS[adapter].check(description)
    except Unsupported as error:
        code = Code.UNSUPPORTED_JOB_TYPE if error.attribute == "job_type" else None
        attributes.refuse(error.attribute, error, code)
    return description


def _streams_out(description: JobDescription) -> bool:
    """Whether a manager must copy a stream, as opposed to the job writing it in one place."""
    return any(
        len(destinations) > 1 or not isinstance(destination, Path | Kept)
        for destinations in (description.stdout, description.stderr)
        for destination in destinations
    )
