"""The lookup of the site and the jobs that a command's arguments name."""

import os
import re
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

from clients.jobs.events import is_job_name, job_named, jobs_at
from clients.jobs.handle import JobHandle
from clients.jobs.https_job import HttpsJob, open_job
from clients.settings import default_site
from clients.state import state_folder
from clients.transport.https_client import HttpsClient, how_to_get_https
from clients.transport.index import contact_named, current_index, has_index
from clients.transport.user import User
from gram.contacts import SHORT_ID, THIS_MACHINE, JobContact, ServiceContact
from gram.errors import Code, GramError
from gram.states import State
from gramway._cli.reporting import warn


def named_site(args: Namespace) -> ServiceContact | None:
    """Return the site of `-r`, or else the user's default site, which `--index` overrides."""
    if args.site is not None:
        return contact_named(args.site)
    default = "" if getattr(args, "index", None) else default_site()
    return contact_named(default) if default else None


def site_for(
    args: Namespace, default: ServiceContact | None, in_file: str
) -> ServiceContact | None:
    """Return the site for a job whose own file may name one, or None if the broker chooses."""
    if in_file == THIS_MACHINE:  # A private site is on this machine too.
        return default if default and has_no_site(args) else ServiceContact.parse(in_file)
    if in_file and args.site is None:
        return contact_named(in_file)
    return default or (named_site(args) if has_index() else required_site(args))


def required_site(args: Namespace) -> ServiceContact:
    if not (contact := named_site(args)):
        raise GramError(Code.BAD_SERVICE_CONTACT, "name a site with -r, or set GRAMWAY_SITE")
    return contact


def has_no_site(args: Namespace) -> bool:
    """True if neither a site nor an index is named."""
    return not has_index() and not named_site(args)


@contextmanager
def user_and_site(
    args: Namespace, *, may_be_private: bool = True
) -> Iterator[tuple[User, ServiceContact | None]]:
    """Yield the user and the site, which is None if the broker chooses from the index.

    If neither a site nor an index is named, a private site runs for the length of the block.
    """
    if not (may_be_private and has_no_site(args)):
        yield User.from_environment(), named_site(args)
        return
    from gramway._private_site import private_site

    with private_site() as (user, contact, _):
        yield user, contact


class JobFinder:
    """A finder of the jobs that a command names. The jobs of one site share its connections."""

    def __init__(self, args: Namespace, *, covers_ssh_sites: bool | None = None) -> None:
        """By default, the user's SSH sites are searched too, unless `-r` names a site."""
        self._args = args
        self._covers_ssh_sites = args.site is None if covers_ssh_sites is None else covers_ssh_sites
        self._apis: dict[tuple[str, int], HttpsClient] = {}

    @cached_property
    def user(self) -> User:
        return User.from_environment()

    def api(self) -> HttpsClient:
        site = required_site(self._args)
        return self._apis.setdefault((site.host, site.port), HttpsClient(self.user, site))

    @cached_property
    def apis(self) -> list[HttpsClient]:
        """The clients of all the sites at which to look for jobs."""
        if not (addresses := self._ssh_addresses()):
            return self._named_apis()
        apis = [] if has_no_site(self._args) else self._named_apis()
        for site in map(ServiceContact.parse, addresses):
            if (key := (site.host, site.port)) not in self._apis:
                try:
                    apis.append(self._apis.setdefault(key, HttpsClient(self.user, site)))
                except GramError as error:
                    warn(f"leaving out {site}: {error}")
        return apis or self._named_apis()

    def _ssh_addresses(self) -> list[str]:
        if not (self._covers_ssh_sites and os.path.exists(state_folder() / "ssh")):
            return []
        from clients.ssh.site import known_addresses

        return known_addresses()

    def _named_apis(self) -> list[HttpsClient]:
        """Return the client of the named site, or else those of the index's sites that reply."""
        if named_site(self._args) or not has_index():
            return [self.api()]
        from clients.broker.site_query import query_sites

        reports = query_sites(self.user, list(current_index().values()))
        for report in (report for report in reports if report.error):
            warn(f"leaving out {report.listing.name}: {report.error}")
        contacts = (report.listing.contact for report in reports if report.info)
        sites = {(contact.host, contact.port): contact for contact in contacts}
        if not sites:
            raise GramError(Code.CANNOT_CONNECT, "no site of the index replies; see gramway check")
        return [
            self._apis.setdefault(key, HttpsClient(self.user, site)) for key, site in sites.items()
        ]

    def jobs(self) -> list[JobHandle]:
        """Return the named jobs, or with --all the unfinished jobs, oldest first."""
        if bool(self._args.jobs) == self._args.all:
            ending = ", but not both" if self._args.all else ""
            raise GramError(Code.BAD_JOB_CONTACT, f"name one or more jobs, or give --all{ending}")
        if not self._args.all:
            return list(map(self.job, self._args.jobs))
        states = [state.name for state in State if not state.is_final]
        rows = ((api, row) for api in self.apis for row in jobs_at(api, state=states))
        return [HttpsJob(api, JobContact.parse(row["job"])) for api, row in rows][::-1]  # type: ignore[return-value]

    def _by_digits(self, digits: str) -> HttpsJob:
        matches = []
        for api in self.apis:
            try:
                matches.append(HttpsJob.of(api, api.call("GET", f"/jobs/{digits}")))
            except GramError as error:
                if error.code != Code.UNKNOWN_JOB or (api is self.apis[-1] and not matches):
                    raise
        if len(matches) > 1:
            raise GramError(
                Code.BAD_JOB_CONTACT, f"jobs at several sites start with {digits}; give more digits"
            )
        return matches[0]

    def job(self, text: str) -> JobHandle:
        """Return the job with this contact or name, or whose id starts with these digits."""
        if is_job_name(text) and not (has_no_site(self._args) and not self._ssh_addresses()):
            return HttpsJob.of(*job_named(text.strip(), self.apis))
        if re.fullmatch(SHORT_ID, text.strip()):
            return self._by_digits(text.strip())
        if text.strip().isdigit():
            message = (
                "give from 4 to 15 digits of a job's id in `gramway jobs`, not the scheduler's"
            )
            raise GramError(Code.BAD_JOB_CONTACT, message)
        contact = JobContact.parse(text)
        if isinstance(job := open_job(self.user, contact), HttpsJob):
            job.api = self._apis.setdefault((job.api.site.host, job.api.site.port), job.api)
        return job


def named_job(args: Namespace) -> JobHandle:
    return JobFinder(args).job(args.job)


def named_https_job(args: Namespace, action: str) -> HttpsJob:
    return require_https(named_job(args), action)


def require_https(job: JobHandle, action: str) -> HttpsJob:
    """Return the job if it is reached by HTTPS. Otherwise raise an error that names `action`."""
    if isinstance(job, HttpsJob):
        return job
    if job.is_at_gramway:
        raise GramError(Code.NOT_AUTHORIZED, f"to {action}, you need HTTPS; {how_to_get_https()}")
    raise GramError(
        Code.NOT_IMPLEMENTED, f"only a gramway site can {action}, and this site is stock Globus"
    )
