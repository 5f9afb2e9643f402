"""The helper job that a site runs for stock `globus-job-get-output` and `globus-job-clean`.

Those scripts cannot see an exit status. The first fails if there is any text on stderr, and the
second fails if the output is "1".
"""

from clients.globus.job_control import print_output
from clients.jobs.gram_job import GramJob
from clients.terminal.command import entry_point
from clients.transport.user import User
from gram.contacts import JobContact
from gram.errors import Code, GramError
from gram.messages import OutputRequest
from gsi.errors import GsiError


def main(arguments: list[str]) -> int:
    if arguments[0] == "output":
        _, contact, stream, tail, follow = arguments
        lines = next((int(count) for count in (tail, follow) if count.isdecimal()), None)
        print_output(_job(contact).output(OutputRequest(stream, 0, lines, follow != "no")))
        return 0
    try:
        _job(arguments[1]).clean()
    except (GramError, GsiError):
        print(1)
        raise
    print(0)
    return 0


def _job(text: str) -> GramJob:
    contact = JobContact.parse(text)
    if not contact.gatekeeper_port:
        raise GramError(Code.UNKNOWN_JOB, "the job is at another site; name that site with -r")
    return GramJob(User.from_environment(), contact)


if __name__ == "__main__":
    entry_point("__main__:main")()
