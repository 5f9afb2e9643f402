"""The two jobs by which stock `globus-job-get-output` and `globus-job-clean` do their work.

They call Globus programs that a gramway site does not have. So each is recognised, and made to
run `clients.globus.stock_helper` instead, which asks the site as the job's owner.
"""

import re
import sys

from gram.description import JobDescription
from gram.locations import Url, unmasked_text
from rsl.tree import Boolean, Request, assignment

_CLEANING = re.compile(r"bad=0; \S*globus-gass-cache -cleanup-url x-gass-cache://(\S+/)stdout ")


def stand_in_for(description: JobDescription) -> Request | None:
    executable = description.executable
    path = executable.path if isinstance(executable, Url) else str(executable)
    match path.rpartition("/")[2], description.arguments:
        case "globus-job-get-output-helper", [_tag, contact, stream, tail, follow, _url]:
            arguments = ["output", contact, stream, tail, follow]
        case "globus-sh-exec", ["-exec", script] if found := _CLEANING.match(script):
            arguments = ["clean", found[1]]
        case _:
            return None
    # Nothing else is kept, so that the stand-in, which takes no slot, can run nothing else.
    streams = (
        assignment(name, unmasked_text(destinations[0]))
        for name, destinations in [("stdout", description.stdout), ("stderr", description.stderr)]
        if destinations
    )
    program = assignment("executable", sys.executable)
    module = assignment("arguments", "-I", "-m", "clients.globus.stock_helper", *arguments)
    return Boolean("&", (program, module, *streams))
