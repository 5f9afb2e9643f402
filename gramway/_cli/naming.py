"""From a command's arguments to the site and the jobs that they name."""

import json
import os
import re
import sys
from argparse import Namespace
from collections.abc import Callable
from functools import cached_property, wraps

from clients.globus.reporting import as_exit_status
from clients.jobs.https_job import AnyJob, ApiJob, jobs_at, open_job
from clients.terminal.command import complain
from clients.transport.https_client import Api
from clients.transport.index import contact_named, current_index, has_index
from clients.transport.user import User
from gram.contacts import JobContact, ServiceContact
from gram.errors import Code, GramError
from gram.job_json import Json, to_json
from gram.messages import Status
from gram.states import State

Command = Callable[[Namespace], int]


def exits_with_gram_code(command: Command) -> Command:
    @wraps(command)
    def guarded(given: Namespace) -> int:
        try:
            return command(given)
        except GramError as error:
            complain(f"gramway: {error}")
            if getattr(given, "json", False):
                problem = {"code": error.code, "name": error.name, "message": str(error)}
                print_json({"error": problem})
            return as_exit_status(error.code)

    return guarded


def print_json(value: object) -> None:
    json.dump(value, sys.stdout, indent=2)
    print()


def facts_of(job: AnyJob, status: Status) -> Json:
    """`status` is the latest that the job has given."""
    return job.facts if isinstance(job, ApiJob) else to_json(str(job.contact), status)


def print_all(given: Namespace, ends: list[tuple[AnyJob, Status]]) -> None:
    if given.json:
        facts = [facts_of(job, status) for job, status in ends]
        print_json(facts[0] if len(given.jobs) == 1 else facts)


def named_site(given: Namespace) -> ServiceContact | None:
    """An index that is named on the command line beats a site that is named only by a variable."""
    usual = None if getattr(given, "index", None) else os.environ.get("GRAMWAY_SITE")
    text = given.site if given.site is not None else usual or None
    return None if text is None else contact_named(text)


def site_for(given: Namespace, usual: ServiceContact | None, in_file: str) -> ServiceContact | None:
    """For a job whose own file may name one. None leaves it to the broker."""
    if in_file and given.site is None:
        return contact_named(in_file)
    return usual or (named_site(given) if has_index() else required_site(given))


def required_site(given: Namespace) -> ServiceContact:
    if not (contact := named_site(given)):
        raise GramError(Code.BAD_SERVICE_CONTACT, "name a site with -r, or set GRAMWAY_SITE")
    return contact


class Namer:
    """Jobs of one site share its connections."""

    def __init__(self, given: Namespace) -> None:
        self._given = given
        self._user: User | None = None
        self._apis: dict[tuple[str, int], Api] = {}

    @property
    def user(self) -> User:
        self._user = self._user or User.from_environment()
        return self._user

    def api(self) -> Api:
        site = required_site(self._given)
        return self._apis.setdefault((site.host, site.port), Api(self.user, site))

    @cached_property
    def apis(self) -> list[Api]:
        """The named site's, or else those of the index's sites that answer."""
        if named_site(self._given) or not has_index():
            return [self.api()]
        from clients.broker.site_query import survey

        reports = survey(self.user, list(current_index().values()))
        for report in (each for each in reports if each.error):
            complain(f"gramway: leaving out {report.listing.name}: {report.error}")
        if not (
            sites := {
                (each.listing.contact.host, each.listing.contact.port): each.listing.contact
                for each in reports
                if each.info
            }
        ):
            raise GramError(Code.CANNOT_CONNECT, "no site of the index answers; see gramway check")
        return [self._apis.setdefault(key, Api(self.user, site)) for key, site in sites.items()]

    def jobs(self) -> list[AnyJob]:
        """Those that are named, or with --all those that have not ended, the oldest first."""
        if bool(self._given.jobs) == self._given.all:
            raise GramError(Code.BAD_JOB_CONTACT, "name one or more jobs, or give --all")
        if not self._given.all:
            return list(map(self.job, self._given.jobs))
        states = [state.name for state in State if not state.is_final]
        found = ((api, facts) for api in self.apis for facts in jobs_at(api, state=states))
        return [ApiJob(api, JobContact.parse(facts["job"])) for api, facts in found][::-1]  # type: ignore[return-value]

    def _by_digits(self, digits: str) -> ApiJob:
        found = []
        for api in self.apis:
            try:
                found.append(ApiJob.of(api, api.ask("GET", f"/jobs/{digits}")))
            except GramError as error:
                if error.code != Code.UNKNOWN_JOB or (api is self.apis[-1] and not found):
                    raise
        if len(found) > 1:
            raise GramError(
                Code.BAD_JOB_CONTACT, f"jobs at several sites start with {digits}; give more"
            )
        return found[0]

    def job(self, text: str) -> AnyJob:
        if re.fullmatch(r"[0-9]{4,15}", text.strip()):
            return self._by_digits(text.strip())
        if text.strip().isdigit():
            raise GramError(Code.BAD_JOB_CONTACT, "give from 4 to 15 digits of a job's id")
        contact = JobContact.parse(text)
        if isinstance(job := open_job(self.user, contact), ApiJob):
            job.api = self._apis.setdefault((job.api.site.host, job.api.site.port), job.api)
        return job


def named_job(given: Namespace) -> AnyJob:
    return Namer(given).job(given.job)


def live_job(given: Namespace, wish: str) -> ApiJob:
    return as_live(named_job(given), wish)


def as_live(job: AnyJob, wish: str) -> ApiJob:
    if isinstance(job, ApiJob):
        return job
    if job.is_at_gramway:
        message = f"to {wish} takes a full proxy, and GRAMWAY_PROTOCOL unset; run grid-proxy-init"
        raise GramError(Code.NOT_AUTHORIZED, message)
    raise GramError(
        Code.NOT_IMPLEMENTED, f"only a gramway site can {wish}, and that is stock Globus"
    )
