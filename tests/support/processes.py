"""Helpers that run commands and wait for processes."""

import os
import shutil
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from lab.ours import BIN, SYSTEM_PATH


def require_programs(*names):
    """Skip the test unless each of the programs is installed."""
    if missing := [name for name in names if not shutil.which(name, path=SYSTEM_PATH)]:
        pytest.skip(f"needs {', '.join(missing)}")


def run(*command, env=None, **options):
    """Run a command of ours, which must never end in a traceback."""
    env = env or {"PATH": f"{BIN}:{SYSTEM_PATH}", "HOME": os.getcwd(), "LC_ALL": "C.UTF-8"}
    if "input" not in options:
        options["stdin"] = subprocess.DEVNULL
    done = subprocess.run(
        list(map(str, command)), env=env, capture_output=True, errors="surrogateescape", **options
    )
    assert "Traceback" not in done.stderr
    return done


def eventually(condition, seconds=30):
    """Poll until the condition is true. This is for effects with no event, such as an exit."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out waiting for the condition"
        time.sleep(0.02)
    return result


class Process(subprocess.Popen):
    """A Popen that is killed if the test fails or times out, instead of being waited for."""

    def __exit__(self, error_type, *rest):
        if error_type:
            self.kill()
        return super().__exit__(error_type, *rest)


class Pipe:
    """A FIFO through which a test and its job wait for each other."""

    def __init__(self, name):
        self.path = Path(name).absolute()
        os.mkfifo(self.path)
        self.path.chmod(0o666)

    def receive(self):
        return self.path.read_text().strip()

    def send(self, text="go"):
        self.path.write_text(f"{text}\n")


def is_gone(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
