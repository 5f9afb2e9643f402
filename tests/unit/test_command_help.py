"""The help of `gramway` groups its commands by task, and a misspelt command gets a suggestion."""

import argparse
import re
import subprocess
import sys

import pytest

from gramway._cli.main import COMMANDS, dispatch
from reference.commands import subcommands


def exit_of(capsys, command_line):
    """Return the exit status, stdout and stderr of a command line that runs no command."""
    with pytest.raises(SystemExit) as stop:
        dispatch(command_line.split())
    return stop.value.code, *capsys.readouterr()


def modules_loaded_by(command_line):
    script = (
        "import atexit, sys; atexit.register(lambda: print(*sys.modules))\n"
        "from gramway._cli.main import dispatch; dispatch(sys.argv[1:])"
    )
    command = [sys.executable, "-c", script, *command_line.split()]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return set(done.stdout.splitlines()[-1].split())


@pytest.mark.parametrize(
    ("parent", "heading", "command"),
    [
        ("", "Run jobs", "submit"),
        ("", "Follow and control jobs", "cancel"),
        ("", "Files and output", "logs"),
        ("", "Run a site", "admin"),
        ("admin", "Back up and restore", "restore"),
        ("adapter", "Commands", "show"),
    ],
)
def test_help_lists_a_command_under_its_task(capsys, parent, heading, command):
    status, text, _ = exit_of(capsys, f"{parent} --help")
    assert status == 0
    assert f"\n  {command} " in text.partition(f"\n{heading}:")[2].partition("\n\n")[0]


def test_help_lists_each_command_once_with_its_summary(capsys):
    for name, _, summary in (row for rows in COMMANDS.values() for row in rows):
        parent, _, word = name.rpartition(" ")
        text = exit_of(capsys, f"{parent} --help")[1]
        assert re.findall(rf"(?m)^  {word}  +(.*)", text) == [summary]


def test_every_argument_has_a_help_text(capsys):
    for name, parser in subcommands():
        assert all(action.help not in (None, "", argparse.SUPPRESS) for action in parser._actions)
        status, text, _ = exit_of(capsys, f"{name.removeprefix('gramway')} --help")
        assert (status, text) == (0, parser.format_help())


RUN_ERROR = "gramway run: error: unrecognized arguments:"
DIRECTIVE_HINT = "write a scheduler's own option as a directive in a batch script"


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("stauts 7319", 'gramway: error: unknown command "stauts"; did you mean "status"?'),
        ("kill 7319", 'gramway: error: unknown command "kill"; did you mean "cancel"?'),
        (
            "jobs --faild",
            "gramway jobs: error: unrecognized arguments: --faild; did you mean --failed?",
        ),
        ("jobs --xyzzy", "gramway jobs: error: unrecognized arguments: --xyzzy"),
        ("run --input=a b", f"{RUN_ERROR} --input=a; did you mean --in?"),
        ("run --ouy a b", f"{RUN_ERROR} --ouy; did you mean --out? If not, {DIRECTIVE_HINT}"),
        ("run --stdin a b", f"{RUN_ERROR} --stdin; {DIRECTIVE_HINT}"),
        ("run --mail-type=END b", f"{RUN_ERROR} --mail-type=END; {DIRECTIVE_HINT}"),
        ("RUN", 'gramway: error: unknown command "RUN"; did you mean "run"?'),
        ("admin drian .", 'gramway admin: error: unknown command "drian"; did you mean "drain"?'),
        ("adapter shwo", 'gramway adapter: error: unknown command "shwo"; did you mean "show"?'),
        ("xyzzy", 'gramway: error: unknown command "xyzzy"; see gramway --help'),
        ("admin xyzzy", 'gramway admin: error: unknown command "xyzzy"; see gramway admin --help'),
        ("", "gramway: error: the following arguments are required: COMMAND"),
        ("admin", "gramway admin: error: the following arguments are required: COMMAND"),
    ],
)
def test_an_unknown_or_missing_command_is_a_usage_error(capsys, command_line, message):
    status, out, err = exit_of(capsys, command_line)
    assert (status, out, err.splitlines()[-1]) == (2, "", message)


@pytest.mark.parametrize(
    ("command_line", "expected"),
    [("--help", set()), ("admin --help", set()), ("submit --help", {"submit"})],
)
def test_only_the_chosen_command_is_imported(command_line, expected):
    loaded = modules_loaded_by(command_line)
    modules = {module for rows in COMMANDS.values() for _, module, _ in rows}
    assert {module for module in modules if f"gramway._cli.commands.{module}" in loaded} == expected
    assert "difflib" not in loaded
