"""A service on trial: a private site that has it, and ways to run jobs there and judge them."""

import copy
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Self

from adapters.commands import LocalShell, Shell
from adapters.scheduler import Scheduler
from adapters.service import FORK
from adapters.ssh import SshShell
from clients.jobs import requests
from clients.jobs.gram_job import RemoteJob
from clients.jobs.submission import Plan, Submission, Until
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

PROLOGUE_VARIABLE = "GRAMWAY_CHECK"  # a trial adds it to the service's prologue

_LOOK_SECONDS = 0.1  # a reason changes without a callback, and a trial must see each


class Fault(Exception):
    """What is wrong, and its likely cure."""


class Trial:
    def __init__(
        self, user: User, contact: ServiceContact, log: Path, more_rsl: str, patience: float
    ) -> None:
        self._user, self._contact, self._log, self._more_rsl = user, contact, log, more_rsl
        self.patience = patience
        self.scheduler: Scheduler | None = None  # None on fork
        self._jobs: list[RemoteJob] = []
        self._all_jobs: list[RemoteJob] = []  # with those of `another`
        self._logged = 0

    def another(self) -> Self:
        """At the same site, with jobs of its own."""
        twin = copy.copy(self)
        twin._jobs = []
        return twin

    def submit(self, script: str, rsl: str = "", *more: Relation, dry: bool = False) -> RemoteJob:
        """A job that runs a shell script. Raises `GramError`, also for a dry run that passes."""
        program = assignment("executable", "/bin/sh"), assignment("arguments", "-c", script)
        given = "".join(f"({unparse(each)})" for each in (*program, *more))
        request = requests.as_one_job(parse_request(f"&{self._more_rsl}{given}{rsl}"))
        plan = Plan(
            contact=self._contact,
            request=requests.with_kept_streams(request),
            until=Until.ACCEPTED,
            dry_run=dry,
            cancel_on=(),
        )
        with Submission(self._user, plan) as submission:
            if (contact := submission.submit()) is None:
                raise GramError(Code.DRY_RUN)
        self._jobs.append(job := RemoteJob(self._user, contact))
        self._all_jobs.append(job)
        return job

    def until(self, job: RemoteJob, what: str, is_reached: Callable[[Status], object]) -> Status:
        deadline = time.monotonic() + self.patience
        while not is_reached(status := job.status()):
            if status.state.is_final:
                raise Fault(f"The job should be {what}, but is {described(status)}")
            if time.monotonic() > deadline:
                raise Fault(
                    f"After {self.patience:g} s the job is not {what}, but {described(status)}\n"
                    "If the queue is just slow, give a longer --patience."
                )
            time.sleep(_LOOK_SECONDS)
        return status

    def until_state(self, job: RemoteJob, state: State) -> Status:
        return self.until(job, state.name, lambda status: status.state is state)

    def output(self, job: RemoteJob, stream: str = "stdout") -> str:
        return b"".join(job.output(OutputRequest(stream))).decode(errors="replace")

    def news_in_log(self) -> list[str]:
        """The site's warnings since the last call, which hold the adapter's stderr."""
        lines = self._log.read_text(errors="replace").splitlines()
        news, self._logged = lines[self._logged :], len(lines)
        texts = (line.split(" ", 2) for line in news if " INFO job " not in line)
        return list(dict.fromkeys(words[-1] for words in texts))

    def clean(self, *, of_all: bool = False) -> None:
        for job in [job for job in self._all_jobs if of_all or job in self._jobs]:
            with suppress(GramError, ValueError):
                self._all_jobs.remove(job)
                job.clean()


def described(status: Status) -> str:
    exit_code = "" if status.exit_code is None else f" with exit code {status.exit_code}"
    return f"{status.state.name}{exit_code}{f': {status.reason}' if status.reason else ''}."


@contextmanager
def trial_of(site: Settings, name: str, more_rsl: str, patience: float) -> Iterator[Trial]:
    """The real site is left alone, and need not be running. Its jobs' folder is used, though,
    since whether the nodes can see that is part of the trial."""
    account, service = own_account(), site.services[name]
    jobs_folder = account.place(site.jobs_folder)
    top = {
        "jobs_folder": str(jobs_folder),
        "cancel_grace_seconds": site.cancel_grace_seconds,
        "environment": site.environment,
    }
    text = "".join(f"{key} = {toml_value(value)}\n" for key, value in top.items())
    section = f"services.{toml_value(name)} = {toml_value(_section(site, name))}\n"
    with ExitStack() as stack:
        user, contact, log = stack.enter_context(private_site(text + section))
        trial = Trial(user, replace(contact, service=name), log, more_rsl, patience)
        stack.callback(trial.clean, of_all=True)
        if service.signature != FORK:
            ssh, seconds = service.ssh, service.command_seconds
            shell: Shell = SshShell(ssh, account.name, log.parent, seconds) if ssh else LocalShell()
            trial.scheduler = Scheduler(service, shell, account.name, site.cancel_grace_seconds)
        yield trial


def _section(site: Settings, name: str) -> dict[str, object]:
    """The service's settings again, with their paths made absolute."""
    service, policy = site.services[name], site.policies[name]
    ssh = service.ssh and {key: value for key, value in vars(service.ssh).items() if value}
    section = {
        **{key: value for key, value in vars(service).items() if key != "name"},
        "ssh": ssh,
        "prologue": f"export {PROLOGUE_VARIABLE}=set\n{service.prologue}",
        "rvf": list(map(str, policy.files)),
        "defaults": policy.written_defaults,
        "ceilings": policy.ceilings,
    }
    return {key: value for key, value in section.items() if value not in (None, (), "")}
