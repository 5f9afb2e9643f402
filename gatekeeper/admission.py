"""From a caller's RSL to a job that can be stored, or to a refusal. No file is touched."""

from dataclasses import dataclass

from adapters.base import Unsupported
from adapters.registry import ADAPTERS
from gatekeeper.accounts import Account
from gatekeeper.settings import Settings
from gram.attributes import Attributes
from gram.contacts import JobContact
from gram.description import JobDescription, describe
from gram.errors import Code, GramError
from gram.substitutions import parse_request, predefined, substitute
from jobmanager.job import Job
from rsl.errors import quoted
from rsl.parser import MAX_LENGTH
from rsl.printer import unparse


@dataclass(frozen=True)
class Application:
    """Who asks for what."""

    identity: str
    account: Account
    service: str
    rsl: str


@dataclass(frozen=True)
class Admitted:
    job: Job
    description: JobDescription
    rsl: str  # evaluated


def admit(
    application: Application,
    site: Settings,
    *,
    contact: JobContact,
    host_subject: str,
    credential: str,
) -> Admitted:
    """Raises `GramError`."""
    account, adapter, job_id = (
        application.account,
        site.services[application.service],
        contact.second,
    )
    symbols = predefined(
        home=account.home,
        account=account.name,
        identity=application.identity,
        contact=contact,
        host_subject=host_subject,
    )
    request = substitute(parse_request(application.rsl), symbols, job_id)
    attributes = Attributes(request)
    description = describe(attributes, account.home, job_id)
    if description.username not in (None, account.name):
        complaint = f"is {quoted(description.username or '')}, but you run as {account.name} here"
        attributes.refuse("username", f"{complaint}; remove it", Code.WRONG_ACCOUNT)
    try:
        ADAPTERS[adapter].check(description)
    except Unsupported as error:
        code = Code.UNSUPPORTED_JOB_TYPE if error.attribute == "job_type" else None
        attributes.refuse(error.attribute, error, code)
    if len(rsl := unparse(request)) > MAX_LENGTH:
        raise GramError(
            Code.TOO_LONG,
            f"with its substitutions the request is longer than {MAX_LENGTH >> 20} MiB; "
            "stage bulky input as a file",
        )
    waits = description.commit_seconds
    job = Job(
        id=job_id,
        contact=str(contact),
        identity=application.identity,
        account=account.name,
        service=application.service,
        adapter=adapter,
        home=str(account.home),
        folder=str(site.jobs_folder / str(job_id)),
        cache=str(site.cache_folder),
        stages_in=description.stages_in,
        stages_out=bool(description.stage_out),
        final_commit_seconds=waits and waits + description.expiration_seconds,
        credential=credential,
    )
    return Admitted(job, description, rsl)
