"""The `gramway adapter show` and `gramway adapter check` commands, which test an adapter."""

import logging
import os
import textwrap
from argparse import Namespace

from adapters.errors import Unavailable
from clients.terminal.command import print_error
from clients.terminal.exit_status import as_exit_status
from gatekeeper.config import settings_file
from gatekeeper.config.settings import Settings
from gatekeeper.errors import SiteError
from gatekeeper.jobs.admission import sample_job
from gatekeeper.launcher.accounts import CLEAN_ENVIRONMENT, own_account
from gram.errors import GramError
from gramway._cli.flags import flag, number_flag, site_command
from jobmanager.model.protocol import Action, Assignment
from jobmanager.runners.scheduler import refusal_as_failure
from jobmanager.script import job_script, worker_script
from jobmanager.workspace.layout import Workspace
from rsl.source import SourceText

_SERVICE = flag("SERVICE", "the service's name, with or without jobmanager-")


@site_command(
    "pbs -f job.rsl",
    _SERVICE,
    flag("[RSL]", "the request, as RSL text"),
    flag("-f FILE", "read the request from FILE; - is standard input"),
)
def show(args: Namespace) -> int:
    settings, name = _service(args)
    if (args.file is None) == (args.rsl is None):
        raise SiteError("give the request as one argument, or name its file with -f")
    source = SourceText("<rsl>", args.rsl) if args.file is None else SourceText.read(args.file)
    try:
        workspace = _workspace(settings, name, source.text)
        is_batch = workspace.assignment.job.is_batch
        sections = _batch_sections(workspace) if is_batch else _fork_sections(workspace)
    except GramError as error:
        print_error(source.locate(error, error.offset))
        return as_exit_status(error.code)
    except Unavailable as error:
        raise SiteError(str(error)) from None
    print(
        "\n".join(f"==> {title} <==\n{text.rstrip()}\n" for title, text in sections.items()), end=""
    )
    return 0


def _workspace(settings: Settings, service: str, rsl: str) -> Workspace:
    """Return the workspace that a job with this request would get."""
    admitted = sample_job(settings, own_account(), service, rsl)
    return Workspace(
        Assignment(
            action=Action.CHECK,
            job=admitted.job,
            service=settings.service_of(admitted.job),
            rsl=admitted.rsl,
            redirection="",
            proxy="",
            trust_folder=str(settings.trust_folder),
            environment=settings.environment,
            grace_seconds=settings.cancel_grace_seconds,
            may_stay=False,
        )
    )


def _fork_sections(workspace: Workspace) -> dict[str, str]:
    return {"command": f"/bin/sh {workspace.script} .", **_scripts(workspace)}


def _batch_sections(workspace: Workspace) -> dict[str, str]:
    scheduler, ssh = workspace.host.scheduler, workspace.host.service.ssh
    with refusal_as_failure(scheduler):
        job = workspace.batch_job
        return {
            f"command, on {ssh.host}" if ssh else "command": str(scheduler.submit_command(job)),
            str(job.script): scheduler.batch_script(job, workspace.script, workspace.script_log),
            **_scripts(workspace),
        }


def _scripts(workspace: Workspace) -> dict[str, str]:
    render = worker_script.render if workspace.description.array else job_script.render
    return {str(workspace.run_folder / name): text for name, text in render(workspace).items()}


@site_command(
    "slurm",
    _SERVICE,
    flag("--rsl RSL", "add RSL relations to every test job, such as '(queue=short)'", default=""),
    number_flag(
        "--patience SECONDS", "how long to wait for each step of a job (default: 60)", default=60
    ),
)
def check(args: Namespace) -> int:
    from gramway._adapter_check import contract
    from gramway._adapter_check.harness import start_harness

    settings, name = _service(args)
    if settings.shared and not os.geteuid():
        raise SiteError("a shared site never runs jobs as root; check it from a user's account")
    failures = 0
    with start_harness(settings, name, args.rsl, args.patience) as harness:
        for title, verdict, advice in contract.run_clauses(harness):
            print(f"{verdict:5} {title}")
            if advice:
                print(textwrap.indent(advice, " " * 6))
            failures += verdict == contract.FAILED
    print(f"{name} {'breaks' if failures else 'keeps'} the contract.")
    return int(failures > 0)


def _service(args: Namespace) -> tuple[Settings, str]:
    """Prepare this process, and return the site's settings and the service's full name."""
    settings = settings_file.load(args.folder)
    if settings.shared:  # Use the environment that the site's job managers get.
        os.environ.clear()
        os.environ.update(CLEAN_ENVIRONMENT)
    logging.disable()  # Every error that would be logged is also raised.
    return settings, settings.service_by_short_name(args.service)
