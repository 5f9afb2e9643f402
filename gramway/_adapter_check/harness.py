"""The test harness of `gramway adapter check`: a private site with one service, and its jobs."""

import copy
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Self

from adapters.commands import LocalShell, Shell
from adapters.scheduler import Scheduler
from adapters.service import FORK
from adapters.ssh.shell import SshShell
from clients.jobs import requests
from clients.jobs.gram_job import GramJob
from clients.jobs.submission import JobPlan, Submission, Until
from clients.transport.user import User
from gatekeeper.admin.site_folder import toml_value
from gatekeeper.config.settings import Settings
from gatekeeper.launcher.accounts import own_account
from gram.contacts import ServiceContact
from gram.errors import Code, GramError
from gram.messages import OutputRequest, Status
from gram.request_text import parse_request
from gram.states import State
from gramway._private_site import private_site
from rsl.printer import unparse
from rsl.tree import Relation, assignment

PROLOGUE_VARIABLE = "GRAMWAY_CHECK"  # the harness sets this in the service's prologue

_POLL_SECONDS = 0.1  # a job's reason changes without a callback, so the harness polls


class CheckFailed(Exception):
    """The service has broken a clause. The message says what is wrong and how to fix it."""


class SiteHarness:
    """The means by which a clause submits jobs to the private site and waits for them."""

    def __init__(
        self, user: User, contact: ServiceContact, log: Path, more_rsl: str, patience: float
    ) -> None:
        self._user, self._contact, self._log, self._more_rsl = user, contact, log, more_rsl
        self.patience = patience
        self.scheduler: Scheduler | None = None  # None on fork
        self._jobs: list[GramJob] = []
        self._all_jobs: list[GramJob] = []  # shared with the copies from `with_no_jobs`
        self._lines_read = 0

    def with_no_jobs(self) -> Self:
        """Return a copy that uses the same site, and has its own list of jobs."""
        harness = copy.copy(self)
        harness._jobs = []
        return harness

    def submit(self, script: str, rsl: str = "", *more: Relation, dry: bool = False) -> GramJob:
        """Submit a shell script. Raises `GramError`, even for a dry run that passes."""
        program = assignment("executable", "/bin/sh"), assignment("arguments", "-c", script)
        relations = "".join(f"({unparse(relation)})" for relation in (*program, *more))
        request = requests.as_one_job(parse_request(f"&{self._more_rsl}{relations}{rsl}"))
        plan = JobPlan(
            contact=self._contact,
            request=requests.with_kept_streams(request),
            until=Until.ACCEPTED,
            dry_run=dry,
            cancel_on=(),
        )
        with Submission(self._user, plan) as submission:
            contact = submission.submit()
            if contact is None:
                raise GramError(Code.DRY_RUN)
        job = GramJob(self._user, contact)
        self._jobs.append(job)
        self._all_jobs.append(job)
        return job

    def wait_until(
        self, job: GramJob, what: str, is_reached: Callable[[Status], object], hint: str = ""
    ) -> Status:
        """Poll a job until `is_reached`. If the job ends or times out first, fail with `hint`."""
        deadline = time.monotonic() + self.patience
        while not is_reached(status := job.status()):
            if status.state.is_final:
                raise CheckFailed(f"The job should be {what}, but is {format_status(status)}{hint}")
            if time.monotonic() > deadline:
                raise CheckFailed(
                    f"After {self.patience:g} s the job is not {what}, but {format_status(status)}"
                    f"\nIf the queue is only slow, give a longer time-out with --patience.{hint}"
                )
            time.sleep(_POLL_SECONDS)
        return status

    def wait_for_state(self, job: GramJob, state: State, hint: str = "") -> Status:
        return self.wait_until(job, state.name, lambda status: status.state is state, hint)

    def output(self, job: GramJob, stream: str = "stdout") -> str:
        return b"".join(job.output(OutputRequest(stream))).decode(errors="replace")

    def new_log_lines(self) -> list[str]:
        """Return the site's warnings since the last call, which include the adapter's stderr."""
        lines = self._log.read_text(errors="replace").splitlines()
        new_lines, self._lines_read = lines[self._lines_read :], len(lines)
        messages = (line.split(" ", 2)[-1] for line in new_lines if " INFO job " not in line)
        return list(dict.fromkeys(messages))

    def clean(self, *, all_jobs: bool = False) -> None:
        for job in [job for job in self._all_jobs if all_jobs or job in self._jobs]:
            with suppress(GramError, ValueError):
                self._all_jobs.remove(job)
                job.clean()


def format_status(status: Status) -> str:
    exit_code = "" if status.exit_code is None else f" with exit code {status.exit_code}"
    return f"{status.state.name}{exit_code}{f': {status.reason}' if status.reason else ''}."


@contextmanager
def start_harness(
    settings: Settings, name: str, more_rsl: str, patience: float
) -> Iterator[SiteHarness]:
    """Start a private site that has the named service, and yield a harness for it.

    The real site is not changed, and need not be running. Its jobs folder is used, though, because
    the check must show whether the nodes can see that folder.
    """
    account, service = own_account(), settings.services[name]
    top_level = {
        "jobs_folder": str(account.expand(settings.jobs_folder)),
        "cancel_grace_seconds": settings.cancel_grace_seconds,
        "environment": settings.environment,
    }
    text = "".join(f"{key} = {toml_value(value)}\n" for key, value in top_level.items())
    section = f"services.{toml_value(name)} = {toml_value(_section(settings, name))}\n"
    with private_site(text + section) as (user, contact, log), ExitStack() as stack:
        harness = SiteHarness(user, contact._replace(service=name), log, more_rsl, patience)
        stack.callback(harness.clean, all_jobs=True)
        if service.signature != FORK:
            ssh, seconds = service.ssh, service.command_seconds
            shell: Shell = SshShell(ssh, account.name, log.parent, seconds) if ssh else LocalShell()
            harness.scheduler = Scheduler(
                service, shell, account.name, settings.cancel_grace_seconds
            )
        yield harness


def _section(settings: Settings, name: str) -> dict[str, object]:
    """Return the service's section for the private site's settings, with absolute paths."""
    service, policy = settings.services[name], settings.policies[name]
    section = {
        **{key: value for key, value in vars(service).items() if key != "name"},
        "ssh": service.ssh and {key: value for key, value in vars(service.ssh).items() if value},
        "container": vars(service.container) if service.container.runtime else None,
        "prologue": f"export {PROLOGUE_VARIABLE}=set\n{service.prologue}",
        "rvf": list(map(str, policy.files)),
        "defaults": policy.written_defaults,
        "ceilings": policy.ceilings,
    }
    return {key: value for key, value in section.items() if value not in (None, (), "")}
