"""The command reference, made from the parsers of all commands.

The tables are built here because argparse's own layout differs between Python versions.
"""

import argparse
import io
import pkgutil
import runpy
import sys
from collections.abc import Iterator
from configparser import ConfigParser
from contextlib import redirect_stdout, suppress
from pathlib import Path
from unittest import mock

from clients.terminal import command
from gramway._cli.main import build_parser
from reference.markdown import table


def scripts() -> dict[str, str]:
    """Return the names of the installed commands, each with its entry point."""
    setup = ConfigParser()
    setup.read(Path(__file__).parent.parent / "setup.cfg")
    lines = setup["options.entry_points"]["console_scripts"].strip().splitlines()
    return dict(line.split(" = ") for line in lines)


def subcommands(
    parser: argparse.ArgumentParser | None = None,
) -> Iterator[tuple[str, argparse.ArgumentParser]]:
    """Yield the full name and the parser of each `gramway` command."""
    for action in (parser or build_parser())._actions:
        if isinstance(action, argparse._SubParsersAction):
            for subparser in action.choices.values():
                yield from subcommands(subparser)
    if parser and parser.get_default("implementation"):
        yield parser.prog, parser


def reference() -> str:
    sections = {name: _section(name, parser) for name, parser in subcommands()}
    sections |= {
        name: _globus_section(name, entry) for name, entry in scripts().items() if name != "gramway"
    }
    contents = ", ".join(f"[`{name}`](#{name.replace(' ', '-')})" for name in sections)
    return "\n".join(
        [f"{contents}\n", *(f"## {name}\n\n{text}" for name, text in sections.items())]
    )


def _globus_section(name: str, entry: str) -> str:
    """Describe a Globus command. It builds its parser as it runs, so run it with `-help`."""
    with mock.patch.object(command, "entry_point", pkgutil.resolve_name):  # The real one exits.
        main = runpy.run_module("clients.globus.entry")[entry.partition(":")[2]]
    with (
        mock.patch.object(sys, "argv", [name]),
        mock.patch.object(command.GlobusFlagParser, "print_help", autospec=True) as print_help,
        redirect_stdout(io.StringIO()) as printed,
        suppress(SystemExit),
    ):
        main(["-help"])
    if print_help.called:
        return _section(name, print_help.call_args.args[0])
    return f"```text\n{printed.getvalue()}```\n"


def _section(name: str, parser: argparse.ArgumentParser) -> str:
    """Return a command's description, usage, table of arguments and example, in Markdown."""
    actions = [action for action in parser._actions if action.dest not in ("help", "version")]
    rows = [
        [_syntax(arg), (arg.help or "") % ()] for arg in actions if arg.help != argparse.SUPPRESS
    ]
    options = ["[OPTION...]"] if any(action.option_strings for action in actions) else []
    operands = (_operand(action) for action in actions if not action.option_strings)
    usage = parser.usage or " ".join([name, *options, *operands])
    example = str(parser.epilog).splitlines()[-1].strip()
    return (
        f"{parser.description}\n\n```text\n{usage}\n```\n\n"
        + f"{table(['Argument', 'Meaning'], rows)}\n"
        + f"Example: `{example}`\n"
    )


def _placeholder(action: argparse.Action) -> str:
    return str(action.metavar or "|".join(action.choices or ()) or action.dest.upper())


def _operand(action: argparse.Action) -> str:
    return {"?": "[{}]", "*": "[{}...]"}.get(str(action.nargs), "{}").format(_placeholder(action))


def _syntax(action: argparse.Action) -> str:
    if not action.option_strings:
        return f"`{_placeholder(action)}`"
    value = "" if action.nargs == 0 else f" {_operand(action)}"
    return f"`{', '.join(action.option_strings)}{value}`"
