"""Helpers that set up a service and show what it would submit."""

from pathlib import Path

from gatekeeper.config import settings_file
from support.clusters import ETC
from support.processes import run

BACKGROUND = str(ETC / "adapters/background.sh")


def settings(text):
    Path("gramway.toml").write_text(text)
    return settings_file.load(Path())


def show(rsl, service="it"):
    return run("gramway", "adapter", "show", ".", service, f"&(executable=/bin/true){rsl}")
