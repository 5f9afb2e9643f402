"""How commands report errors, JSON results and the end of a job."""

import glob
import json
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import partial

from clients.jobs.handle import JobHandle
from clients.state import state_folder
from clients.terminal.command import print_error
from clients.terminal.exit_status import as_exit_status, exit_status
from gass.relay import format_urls
from gram.errors import GramError
from gram.messages import Status
from gram.states import State
from gramway._cli.flags import JOB, SITE, CommandSpec, Flag, Implementation


def client_command(
    example: str, *flags: Flag, usage: str | None = None
) -> Callable[[Implementation], CommandSpec]:
    """Return a decorator like `command`, for a command that exits with a `GramError`'s code."""
    return lambda function: CommandSpec(partial(_run_client, function), example, flags, usage)


def job_command(example: str, *flags: Flag) -> Callable[[Implementation], CommandSpec]:
    """Return a decorator like `client_command`, for a command whose first argument is a job."""
    return client_command(f'"$job" {example}'.strip(), SITE, JOB, *flags)


def _run_client(function: Implementation, args: Namespace) -> int | None:
    try:
        if glob.glob("*.json", root_dir=state_folder() / "chains"):
            from clients.jobs import chains

            chains.resume()
        return function(args)
    except GramError as error:
        warn(error)
        if getattr(args, "json", False):
            print_json({"error": {"code": error.code, "name": error.name, "message": str(error)}})
        return as_exit_status(error.code)


def warn(message: object) -> None:
    """Print a message on stderr, after the program's name."""
    print_error(f"gramway: {message}")


def print_json(value: object) -> None:
    json.dump(value, sys.stdout, indent=2)
    print()


def print_jobs_as_json(args: Namespace, jobs: Sequence[JobHandle]) -> None:
    """With `--json`, print the jobs: an object if one job was named, and otherwise a list."""
    if args.json:
        documents = [job.fields for job in jobs]
        print_json(documents[0] if len(args.jobs) == 1 else documents)


def report_end(status: Status, label: str = "the job") -> int:
    """Print the reason if a job has failed, and return the exit status for the job."""
    if status.state is State.FAILED:
        reason = format_urls(status.reason)
        note = f" (its program had exited with {status.exit_code})" if status.exit_code else ""
        warn(f"{label} failed because {reason}{note}")
    return exit_status(status)
