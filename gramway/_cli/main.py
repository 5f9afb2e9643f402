"""The `gramway` command. A sub-command's code is imported only when it is chosen."""

import argparse
import importlib
import os
from functools import partial
from typing import Any

from clients.terminal.command import complain, entry_point
from gatekeeper.errors import SiteError
from gram import VERSION
from gramway._cli.job_parsers import Add, add_other_job_commands, add_submitting_commands

main = entry_point("gramway._cli.main:dispatch")


def dispatch(arguments: list[str]) -> int:
    given = parser_for(arguments[:1]).parse_args(arguments)
    if getattr(given, "index", None):  # so that names work wherever a contact is read
        os.environ["GRAMWAY_INDEX"] = given.index
    module, _, function = given.implementation.partition(":")
    try:
        return int(getattr(importlib.import_module(f"gramway._cli.{module}"), function)(given))
    except SiteError as error:
        complain(f"gramway: {error}")
        return 1


def completion(given: argparse.Namespace) -> int:
    import shtab

    script = shtab.complete(parser_for([]), given.shell)
    print(
        script.replace("complete -o ", "complete -o default -o ")
    )  # files, where nothing else fits
    return 0


def parser_for(first: list[str]) -> argparse.ArgumentParser:
    """Building all of it would take as long as the job that `run` is most often given."""
    parser = argparse.ArgumentParser(
        "gramway", **_about("run jobs at grid sites, or be one", "run /bin/echo hello")
    )
    add = partial(_add, _subcommands(parser), "")
    add_submitting_commands(add)
    if first not in (["run"], ["submit"]):
        from gramway._cli.site_parsers import add_site_commands

        def group(name: str, purpose: str, example: str) -> Add:
            return partial(_add, _subcommands(add(name, "", purpose, example)), f"{name} ")

        add_other_job_commands(add)
        add_site_commands(add, group)
        shells = add(
            "completion",
            "main",
            "print a script that completes these commands",
            "bash >> ~/.bash_completion",
        )
        shells.add_argument("shell", choices=["bash", "zsh", "tcsh"], help="yours")
    return parser


def _subcommands(parser: argparse.ArgumentParser) -> Any:
    if parser.prog == "gramway":
        _add_version(parser)
    return parser.add_subparsers(metavar="COMMAND", required=True)


def _add(
    commands: Any, group: str, name: str, module: str, purpose: str, example: str
) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(
        name, help=purpose, **_about(purpose, f"{group}{name} {example}")
    )
    function = f"{group}{name}".replace(" ", "_").replace("-", "_")
    parser.set_defaults(implementation=f"{module}:{function}")
    _add_version(parser)
    return parser


def _add_version(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--version", action="version", version=f"gramway {VERSION}")


def _about(purpose: str, example: str) -> dict[str, Any]:
    return {
        "description": f"{purpose[0].upper()}{purpose[1:]}.",
        "epilog": f"example:\n  gramway {example}",
        "formatter_class": argparse.RawDescriptionHelpFormatter,
        "allow_abbrev": False,
    }
