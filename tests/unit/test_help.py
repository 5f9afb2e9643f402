"""Every command explains itself."""

import shlex

import pytest

from gram import VERSION
from gramway._cli.main import build_parser
from reference.commands import scripts, subcommands
from support.processes import run


@pytest.mark.parametrize("command", scripts())
def test_a_command_has_help_with_an_example_and_a_version(command):
    assert f"example:\n  {command}" in run(command, "--help", check=True).stdout
    assert VERSION in run(command, "--version", check=True).stdout


def test_each_subcommand_has_a_valid_example_and_a_version(capsys):
    for name, parser in subcommands():
        example = parser.format_help().partition("example:\n")[2].partition(" >")[0]
        args = build_parser().parse_args(shlex.split(example)[1:])
        assert args.implementation == parser.get_default("implementation")
        with pytest.raises(SystemExit):
            build_parser().parse_args([*name.split()[1:], "--version"])
        assert capsys.readouterr().out == f"gramway {VERSION}\n"


@pytest.mark.parametrize(
    ("typed", "offered"), [("adm", "admin"), ("admin dr", "drain"), ("run --memo", "--memory")]
)
def test_bash_completes_commands_and_flags(typed, offered):
    script = f"""eval "$(gramway completion bash)"
        COMP_WORDS=(gramway {typed}) COMP_CWORD={len(typed.split())}
        $(complete -p gramway | sed 's/.*-F //; s/ .*//'); echo "${{COMPREPLY[@]}}"
    """
    assert run("bash", "-c", script).stdout == f"{offered}\n"


def test_bash_completes_file_names_by_default():
    assert "-o default" in run("bash", "-c", 'eval "$(gramway completion bash)"; complete').stdout
