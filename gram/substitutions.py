"""The variables that a site defines for every request."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path

from gram.contacts import JobContact
from gram.errors import Code, GramError
from gram.locations import CACHE_SCHEME, fresh_directory, scratch_directory
from rsl.errors import RslError, VariableError
from rsl.evaluate import MAX_EXPANSION, evaluate
from rsl.tree import Literal, Request, relations

GASS_URL = "GLOBUSRUN_GASS_URL"  # The client defines this variable.
SCRATCH = "SCRATCH_DIRECTORY"
FRESH = "FRESH_DIRECTORY"

_LOCATIONS = (
    "GLOBUS_LOCATION",
    "GLOBUS_INSTALL_PATH",
    "GLOBUS_TOOLS_PATH",
    "GLOBUS_SERVICES_PATH",
    "GLOBUS_DEPLOY_PATH",
)


def predefined(
    *,
    home: Path,
    account: str,
    identity: str,
    contact: JobContact,
    host_subject: str,
    scratch: Path | None = None,
) -> dict[str, str]:
    system = os.uname()
    return {
        "HOME": str(home),
        "LOGNAME": account,
        FRESH: str(fresh_directory(scratch or home, contact.job_id)),
        "GLOBUS_ID": identity,
        "GLOBUS_GRAM_JOB_CONTACT": str(contact),
        "GLOBUS_GRAM_JOB_ID": f"{contact.site_port}.{contact.job_id}",
        "GLOBUS_CACHED_STDOUT": cache_url(contact, "stdout"),
        "GLOBUS_CACHED_STDERR": cache_url(contact, "stderr"),
        "GLOBUS_HOST_MANUFACTURER": "pc" if "86" in system.machine else "unknown",
        "GLOBUS_HOST_CPUTYPE": system.machine,
        "GLOBUS_HOST_OSNAME": system.sysname,
        "GLOBUS_HOST_OSVERSION": system.release,
        "GLOBUS_GATEKEEPER_HOST": contact.host,
        "GLOBUS_GATEKEEPER_PORT": str(contact.site_port),
        "GLOBUS_GATEKEEPER_SUBJECT": host_subject,
        **dict.fromkeys(_LOCATIONS, sys.prefix),
    }


def placeholder_variables() -> dict[str, str]:
    """Return every variable that a site defines, with placeholder values, for use by a client."""
    contact = JobContact("localhost", 1, 1, 1)
    return predefined(home=Path("/"), account="-", identity="-", contact=contact, host_subject="-")


def cache_url(contact: JobContact, stream: str) -> str:
    return f"{CACHE_SCHEME}://{contact}{stream}"


def substitute(
    request: Request, symbols: Mapping[str, str], job_id: int, limit: int = MAX_EXPANSION
) -> Request:
    """Evaluate a request, in which `$(SCRATCH_DIRECTORY)` may come before `scratch_dir`."""
    try:
        if any(relation.name == "scratchdir" for relation in relations(request)):
            symbols = {**symbols, SCRATCH: _scratch(request, symbols, job_id, limit)}
        return evaluate(request, symbols, limit)
    except RslError as error:
        code = Code.UNDEFINED_VARIABLE if isinstance(error, VariableError) else Code.BAD_RSL
        raise GramError(code, str(error), error.offset) from None


def _scratch(request: Request, symbols: Mapping[str, str], job_id: int, limit: int) -> str:
    """Return the scratch directory, by evaluating the request with a placeholder for it."""
    unknown = "\0"  # No request can contain a NUL.
    trial = evaluate(request, {**symbols, SCRATCH: unknown}, limit)
    *_, relation = (relation for relation in relations(trial) if relation.name == "scratchdir")
    match relation.values:
        case [Literal(base)] if unknown not in base:
            return str(scratch_directory(base, Path(symbols["HOME"]), job_id))
    message = f"scratch_dir takes one folder, which cannot depend on {SCRATCH}; name a plain one"
    raise GramError(Code.BAD_SCRATCH_DIR, message, relation.offset, attribute="scratch_dir")
