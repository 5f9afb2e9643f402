"""`gramway adapter show` and `gramway adapter check`."""

import logging
import os
import textwrap
from argparse import Namespace

from adapters.errors import Unavailable
from adapters.tags import tag_of
from clients.globus.reporting import as_exit_status
from clients.terminal.command import complain
from gatekeeper.config import settings_file
from gatekeeper.config.settings import Settings
from gatekeeper.errors import SiteError
from gatekeeper.jobs.admission import sample_job
from gatekeeper.launcher.accounts import own_account
from gatekeeper.launcher.process import CLEAN_ENVIRONMENT
from gram.errors import GramError
from jobmanager.model.protocol import Assignment, Task
from jobmanager.runners.attempts import spread_for
from jobmanager.runners.scheduler import refusal_as_failure
from jobmanager.script import job_script
from jobmanager.workspace.layout import Workspace
from rsl.source import Source


def adapter_show(given: Namespace) -> int:
    site, name = _service(given)
    if (given.file is None) == (given.rsl is None):
        raise SiteError("give the request as one word, or name its file with -f")
    source = Source("<rsl>", given.rsl) if given.file is None else Source.read(given.file)
    logging.disable()  # whatever it would log is raised as well
    try:
        space = _workspace(site, name, source.text)
        sections = (
            _batch_sections(space) if space.assignment.job.is_batch else _fork_sections(space)
        )
    except GramError as error:
        complain(source.locate(error, error.offset))
        return as_exit_status(error.code)
    except Unavailable as error:
        raise SiteError(str(error)) from None
    print(
        "\n".join(f"==> {title} <==\n{text.rstrip()}\n" for title, text in sections.items()), end=""
    )
    return 0


def _workspace(site: Settings, service: str, rsl: str) -> Workspace:
    admitted = sample_job(site, own_account(), service, rsl)
    return Workspace(
        Assignment(
            task=Task.CHECK,
            job=admitted.job,
            service=site.service_of(admitted.job),
            rsl=admitted.rsl,
            redirection="",
            proxy="",
            trust_folder=str(site.trust_folder),
            environment=site.environment,
            grace_seconds=site.cancel_grace_seconds,
            may_stay=False,
        )
    )


def _fork_sections(space: Workspace) -> dict[str, str]:
    spread = job_script.Spread(launcher=job_script.spread_by(space))
    return {"command": f"/bin/sh {space.script} .", **_scripts(space, spread)}


def _batch_sections(space: Workspace) -> dict[str, str]:
    scheduler, ssh = space.host.scheduler, space.host.service.ssh
    with refusal_as_failure(scheduler):
        job = scheduler.job(space.description, space.there, tag_of(space.job_id, 1))
        return {
            f"command, on {ssh.host}" if ssh else "command": str(scheduler.submit_command(job)),
            str(job.script): scheduler.batch_script(job, space.script, space.script_log),
            **_scripts(space, spread_for(space, job)),
        }


def _scripts(space: Workspace, spread: job_script.Spread) -> dict[str, str]:
    return {
        str(space.there / name): text for name, text in job_script.render(space, spread).items()
    }


def adapter_check(given: Namespace) -> int:
    from gramway._adapter_check import contract
    from gramway._adapter_check.trial import trial_of

    site, name = _service(given)
    if site.shared and not os.geteuid():
        raise SiteError("a shared site never runs jobs as root; check it from a user's account")
    logging.disable()  # whatever it would log is raised as well
    failures = 0
    with trial_of(site, name, given.rsl, given.patience) as trial:
        for title, verdict, advice in contract.verdicts(trial):
            print(f"{verdict:5} {title}")
            if advice:
                print(textwrap.indent(advice, " " * 6))
            failures += verdict == contract.FAILED
    print(f"{name} {'breaks' if failures else 'keeps'} the contract.")
    return int(failures > 0)


def _service(given: Namespace) -> tuple[Settings, str]:
    site = settings_file.load(given.folder)
    if site.shared:  # as its managers will have it
        os.environ.clear()
        os.environ.update(CLEAN_ENVIRONMENT)
    return site, site.service_meant(given.service)
