"""Every command explains itself, and systemd accepts the unit."""

import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from gram import VERSION
from gramway._cli.main import whole_parser
from lab.ours import BIN
from manual import TOP
from reference.commands import scripts, subcommands
from support import run


@pytest.mark.parametrize("command", scripts())
def test_a_command_has_help_with_an_example_and_a_version(command):
    assert f"example:\n  {command}" in run(command, "--help", check=True).stdout
    assert VERSION in run(command, "--version", check=True).stdout


def test_so_has_each_of_gramway_s_and_its_example_is_right(capsys):
    for name, parser in subcommands():
        example = parser.format_help().partition("example:\n")[2].partition(" >")[0]
        given = whole_parser().parse_args(shlex.split(example)[1:])
        assert given.implementation == parser.get_default("implementation")
        with pytest.raises(SystemExit):
            whole_parser().parse_args([*name.split()[1:], "--version"])
        assert capsys.readouterr().out == f"gramway {VERSION}\n"


@pytest.mark.parametrize(
    ("typed", "offered"), [("adm", "admin"), ("admin dr", "drain"), ("run --mem", "--memory")]
)
def test_bash_completes(typed, offered):
    script = f"""eval "$(gramway completion bash)"
        COMP_WORDS=(gramway {typed}) COMP_CWORD={len(typed.split())}
        $(complete -p gramway | sed 's/.*-F //; s/ .*//'); echo "${{COMPREPLY[@]}}"
    """
    assert run("bash", "-c", script).stdout == f"{offered}\n"


def test_bash_falls_back_on_the_names_of_files():
    assert "-o default" in run("bash", "-c", 'eval "$(gramway completion bash)"; complete').stdout


def test_zsh_takes_its_script():
    if not shutil.which("zsh"):
        pytest.skip("needs zsh")
    script = 'autoload compinit; compinit -u; eval "$(gramway completion zsh)"; $precmd_functions'
    assert run("zsh", "-fc", f"{script}\necho $_comps[gramway]").stdout == "_shtab_gramway\n"


def test_systemd_finds_no_fault_in_the_unit():
    if not shutil.which("systemd-analyze"):
        pytest.skip("needs systemd")
    unit = (TOP / "etc/gramway.service").read_text().replace("/opt/gramway/bin", str(BIN))
    Path("gramway.service").write_text(unit)
    done = subprocess.run(["systemd-analyze", "verify", "./gramway.service"], capture_output=True)
    assert (done.returncode, b"gramway.service" in done.stderr) == (0, False), done.stderr
