"""zsh accepts the completion script, and systemd accepts the unit."""

import shutil
import subprocess
from pathlib import Path

import pytest

from lab.ours import BIN
from support.manual import TOP
from support.processes import run


def test_zsh_accepts_the_completion_script():
    if not shutil.which("zsh"):
        pytest.skip("needs zsh")
    script = 'autoload compinit; compinit -u; eval "$(gramway completion zsh)"; $precmd_functions'
    assert run("zsh", "-fc", f"{script}\necho $_comps[gramway]").stdout == "_shtab_gramway\n"


def test_systemd_finds_no_error_in_the_unit():
    if not shutil.which("systemd-analyze"):
        pytest.skip("needs systemd")
    unit = (TOP / "etc/gramway.service").read_text().replace("/opt/gramway/bin", str(BIN))
    Path("gramway.service").write_text(unit)
    done = subprocess.run(["systemd-analyze", "verify", "./gramway.service"], capture_output=True)
    assert (done.returncode, b"gramway.service" in done.stderr) == (0, False), done.stderr
