"""The meaning of `--after`, for jobs at the same site and at others."""

from argparse import Namespace
from typing import NamedTuple

from clients.jobs import requests
from clients.jobs.gram_job import gatekeeper_of
from clients.jobs.handle import JobHandle
from clients.jobs.https_job import HttpsJob
from gram.contacts import JobContact, ServiceContact
from gram.errors import Code, GramError
from gram.states import Hold
from gramway._cli.lookup import JobFinder, named_site
from gramway._cli.reporting import warn
from rsl.tree import Boolean, assignment


class Parents(NamedTuple):
    """The jobs that a new job must wait for."""

    here: tuple[JobContact, ...] = ()  # those at its own site
    elsewhere: tuple[JobContact, ...] = ()

    def added_to(self, request: Boolean) -> Boolean:
        holds, earlier = (requests.values_of(request, name) for name in ("holdstate", "dependson"))
        if self.here:
            contacts = map(str, self.here)
            request = requests.extended(request, assignment("depends_on", *earlier, *contacts))
        if self.elsewhere and holds:
            message = "a job that follows one at another site cannot be held; remove the hold"
            raise GramError(Code.BAD_OTHER_ATTRIBUTE, message)
        if self.elsewhere:
            request = requests.extended(request, assignment("hold_state", Hold.START.word))
        return request

    def start_chain(self, job: JobContact) -> None:
        if self.elsewhere:
            from clients.jobs import chains

            chains.start(job, list(self.elsewhere))
            warn("the job follows one at another site, so this machine must be on to start it")


NO_PARENTS = Parents()


def find_parents(args: Namespace) -> Parents:
    """Look up the jobs of `--after`. If no site is named, the first one's is put in `args.site`."""
    if not args.after:
        return NO_PARENTS
    jobs = list(map(JobFinder(args, covers_ssh_sites=True).job, args.after))
    for job in jobs:
        job.status()
    if not (site := named_site(args)):
        site = _site_of(jobs[0])
        args.site = str(site)
    here = [job.contact for job in jobs if _is_at(job, site)]
    return Parents(tuple(here), tuple(job.contact for job in jobs if job.contact not in here))


def _site_of(job: JobHandle) -> ServiceContact:
    if not isinstance(job, HttpsJob):
        raise GramError(Code.BAD_SERVICE_CONTACT, "name a site with -r, or set GRAMWAY_SITE")
    return job.api.site._replace(service=job.service)


def _is_at(job: JobHandle, site: ServiceContact) -> bool:
    """A site may use another host name for itself than the client does."""
    names = [gatekeeper_of(job.contact), job.api.site if isinstance(job, HttpsJob) else None]
    return any(name and (name.host, name.port) == (site.host, site.port) for name in names)
