"""Every command's flags, from the parsers themselves. Their own layout differs between Pythons."""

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
from gramway._cli.main import parser_for
from reference.markdown import table


def scripts() -> dict[str, str]:
    """The installed commands, each with its entry point."""
    (setup := ConfigParser()).read(Path(__file__).parent.parent / "setup.cfg")
    lines = setup["options.entry_points"]["console_scripts"].strip().splitlines()
    return dict(line.split(" = ") for line in lines)


def subcommands(
    name: str = "gramway", parser: argparse.ArgumentParser | None = None
) -> Iterator[tuple[str, argparse.ArgumentParser]]:
    parser = parser or parser_for([])
    groups = [each for each in parser._actions if isinstance(each, argparse._SubParsersAction)]
    if not groups:
        yield name, parser
    for word, inner in (pair for group in groups for pair in group.choices.items()):
        yield from subcommands(f"{name} {word}", inner)


def reference() -> str:
    sections = {name: _described(name, parser) for name, parser in subcommands()}
    sections |= {
        name: _asked(name, entry) for name, entry in scripts().items() if name != "gramway"
    }
    contents = ", ".join(f"[`{name}`](#{name.replace(' ', '-')})" for name in sections)
    return "\n".join(
        [f"{contents}\n", *(f"## {name}\n\n{text}" for name, text in sections.items())]
    )


def _asked(name: str, entry: str) -> str:
    """These build their parsers as they run, so catch each as it is asked for help."""
    with mock.patch.object(command, "entry_point", pkgutil.resolve_name):  # which would exit
        main = runpy.run_module("clients.globus.entry")[entry.partition(":")[2]]
    with (
        mock.patch.object(sys, "argv", [name]),
        mock.patch.object(command.Flags, "print_help", autospec=True) as print_help,
        redirect_stdout(io.StringIO()) as printed,
        suppress(SystemExit),
    ):
        main(["-help"])
    if print_help.called:
        return _described(name, print_help.call_args.args[0])
    return f"```text\n{printed.getvalue()}```\n"


def _described(name: str, parser: argparse.ArgumentParser) -> str:
    actions = [each for each in parser._actions if each.dest not in ("help", "version")]
    rows = [[_form(each), each.help or ""] for each in actions if each.help != argparse.SUPPRESS]
    options = ["[OPTION...]"] * any(each.option_strings for each in actions)
    operands = (_operand(each) for each in actions if not each.option_strings)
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


def _form(action: argparse.Action) -> str:
    if not action.option_strings:
        return f"`{_placeholder(action)}`"
    value = "" if action.nargs == 0 else f" {_operand(action)}"
    return f"`{', '.join(action.option_strings)}{value}`"
