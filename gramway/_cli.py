"""The `gramway` command. A sub-command's code is imported only when it is chosen."""

import argparse
import importlib
from pathlib import Path
from typing import Any

from clients.commands.frame import complain, entry_point, whole_number
from gatekeeper.errors import SiteError
from gram import VERSION
from gram.contacts import DEFAULT_PORT
from gram.states import Hold, hold_named

_STEPS = ", ".join(step.word for step in Hold)
_STEP_HELP: dict[str, Any] = {"metavar": "STEP", "help": f"wait before {_STEPS}; by default start"}

main = entry_point("gramway._cli:dispatch")


def dispatch(arguments: list[str]) -> int:
    given = _Commands().parser.parse_args(arguments)
    module, _, function = given.implementation.partition(":")
    try:
        return int(getattr(importlib.import_module(f"gramway.{module}"), function)(given))
    except SiteError as error:
        complain(f"gramway: {error}")
        return 1


class _Commands:
    def __init__(self) -> None:
        self.parser = argparse.ArgumentParser(
            "gramway",
            description="Run jobs at grid sites, or be one.",
            epilog="To begin: gramway run /bin/echo hello",
        )
        self.parser.add_argument("--version", action="version", version=f"gramway {VERSION}")
        self._commands = self.parser.add_subparsers(metavar="COMMAND", required=True)
        self._add_job_commands()
        self._add_site_commands()
        rsl = self._add("rsl", "_rsl_command", "check and print RSL", "-D HOME=/home/ada job.rsl")
        rsl.add_argument("file", metavar="FILE", help="- for standard input")
        rsl.add_argument("--json", action="store_true", help="print the tree as JSON")
        rsl.add_argument(
            "-D",
            dest="symbols",
            metavar="NAME=VALUE",
            type=_definition,
            action="append",
            default=[],
            help="define a variable",
        )

    def _add(self, name: str, module: str, purpose: str, example: str) -> argparse.ArgumentParser:
        parser = self._commands.add_parser(
            name,
            help=purpose,
            description=f"{purpose[0].upper()}{purpose[1:]}.",
            epilog=f"example:\n  gramway {name} {example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        parser.set_defaults(implementation=f"{module}:{name.replace('-', '_')}")
        return parser

    def _add_job_commands(self) -> None:
        run = self._add("run", "_job_commands", "run a program as a job", "/bin/echo hello")
        run.usage = "gramway run [-h] [-r SITE] PROGRAM [ARG...]"
        run.add_argument(
            "-r", dest="site", help="by default $GRAMWAY_SITE, or else a private site for this run"
        )
        run.add_argument(
            "command",
            nargs=argparse.REMAINDER,
            metavar="PROGRAM",
            help="a path at the site; one that starts with ./ or ../ is sent from here",
        )
        submit = self._add(
            "submit", "_job_commands", "submit RSL and print the job's contact", "-f job.rsl"
        )
        submit.add_argument("-r", dest="site", help="by default $GRAMWAY_SITE")
        submit.add_argument("-f", dest="file", required=True, help="- for standard input")
        submit.add_argument(
            "--hold", nargs="?", type=_step, const=Hold.START, action="append", **_STEP_HELP
        )
        purposes = {
            "status": "show a job's state and history",
            "wait": "wait for a job's end, and exit with its status",
            "cancel": "end a job",
            "hold": "make a job wait before a step",
            "release": "let a held job go on",
            "suspend": "stop a running job for now",
            "resume": "continue a suspended job",
        }
        for name, purpose in purposes.items():
            parser = self._add(name, "_job_commands", purpose, '"$job"')
            parser.add_argument("job", metavar="JOB", help="the contact that `submit` printed")
            if name == "status":
                parser.add_argument("--json", action="store_true", help="print it as JSON")
            elif name == "hold":
                parser.add_argument("--before", type=_step, default=Hold.START, **_STEP_HELP)

    def _add_site_commands(self) -> None:
        def add(name: str, purpose: str, example: str) -> argparse.ArgumentParser:
            parser = self._add(name, "_site_commands", purpose, example)
            parser.add_argument("folder", metavar="DIR", type=Path, help="the site's folder")
            return parser

        init = add("init", "make a site, with its own CA and a first user", "~/site --port 0")
        init.add_argument(
            "--port", type=_port, default=DEFAULT_PORT, metavar="N", help="2119; 0 picks a free one"
        )
        init.add_argument(
            "--service",
            action="append",
            default=[],
            metavar="NAME[=ADAPTER]",
            help="also offer jobmanager-NAME",
        )
        init.add_argument("--shared", action="store_true", help="for many accounts, served by root")
        add_user = add("add-user", "issue and map another identity", "~/site ada")
        add_user.add_argument("name", metavar="NAME")
        add_user.add_argument(
            "--account", help="on a shared site, its jobs' account; by default NAME"
        )
        add("serve", "serve a site, in the foreground", "~/site")
        env = add("env", "print what a shell needs to use a site", "~/site > site.env")
        env.add_argument("--user", default="user", metavar="NAME", help="as made by add-user")


def _port(text: str) -> int:
    if whole_number(text) > 65535:
        raise argparse.ArgumentTypeError("give a number up to 65535")
    return int(text)


def _step(text: str) -> Hold:
    if (step := hold_named(text)) is None:
        raise argparse.ArgumentTypeError(f"choose from {_STEPS}")
    return step


def _definition(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not name or not equals:
        raise argparse.ArgumentTypeError("write NAME=VALUE")
    return name, value
