"""The helper jobs that stock `globus-job-get-output` and `globus-job-clean` submit.

They call Globus programs that a gramway site does not have. So the site recognises them, and
runs `clients.globus.stock_helper` instead, which calls the site as the job's owner.
"""

import re
import sys

from gram.description import JobDescription
from gram.locations import Url, unmasked_text
from rsl.tree import Boolean, Request, assignment

_CLEAN_SCRIPT = re.compile(r"bad=0; \S*globus-gass-cache -cleanup-url x-gass-cache://(\S+/)stdout ")


def helper_request(description: JobDescription) -> Request | None:
    """Return the request to run in place of a stock helper job, or None for any other job."""
    executable = description.executable
    path = executable.path if isinstance(executable, Url) else str(executable)
    match path.rpartition("/")[2], description.arguments:
        case "globus-job-get-output-helper", [_tag, contact, stream, tail, follow, _url]:
            arguments = ["output", contact, stream, tail, follow]
        case "globus-sh-exec", ["-exec", script] if matched := _CLEAN_SCRIPT.match(script):
            arguments = ["clean", matched[1]]
        case _:
            return None
    # A helper job takes no slot. So drop all other attributes, which could run other programs.
    streams = (
        assignment(name, unmasked_text(destinations[0]))
        for name, destinations in [("stdout", description.stdout), ("stderr", description.stderr)]
        if destinations
    )
    program = assignment("executable", sys.executable)
    module = assignment("arguments", "-I", "-m", "clients.globus.stock_helper", *arguments)
    return Boolean("&", (program, module, *streams))
