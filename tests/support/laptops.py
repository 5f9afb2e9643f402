"""Fixtures for SSH sites: a login node with Slurm, and a user's machine."""

import json
from contextlib import ExitStack
from pathlib import Path

import pytest

from lab import login_node
from support.processes import Process, eventually, run

HPC = "ssh://hpc"


class User:
    """A person at a laptop, with an account on the cluster."""

    def __init__(self, laptop):
        self.laptop, self.remote_home = laptop, laptop.remote_home
        self.site_folder = laptop.home / ".local/state/gramway/ssh/hpc"

    def command(self, *command, attended=True, env=(), **options):
        variables = self.laptop.attended if attended else self.laptop.unattended
        return run(*command, env=variables | dict(env), start_new_session=True, **options)

    def gramway(self, *arguments, **options):
        return self.command("gramway", *arguments, **options)

    def output(self, *arguments, **options):
        done = self.gramway(*arguments, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def submit(self, *arguments, **options):
        return self.output("submit", "-r", HPC, *arguments, **options)

    def spawn(self, *arguments, **options):
        return Process(["gramway", *arguments], env=self.laptop.attended, text=True, **options)

    def status(self, job, **options):
        return json.loads(self.output("status", "--json", job, **options))

    def until(self, job, state):
        return eventually(lambda: (now := self.status(job))["state"] == state and now, 90)

    def settings(self, text):
        path = self.laptop.home / ".config/gramway/settings.toml"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    def wrap(self, program, code):
        """Put a script before a program on the login's PATH. `code` calls it with `real`."""
        (folder := self.remote_home / "bin").mkdir(exist_ok=True)
        text = f'#!/bin/sh\nreal() {{ PATH=${{PATH#*:}} command {program} "$@"; }}\n{code}\n'
        (folder / program).write_text(text)
        (folder / program).chmod(0o755)
        with (self.remote_home / ".profile").open("r+") as profile:
            if "HOME/bin" not in profile.read():
                profile.write("PATH=$HOME/bin:$PATH\n")

    def remote_text(self, name):
        path = self.remote_home / name
        return path.read_text() if path.exists() else ""


@pytest.fixture(scope="module")
def node(lab):
    if missing := login_node.missing():
        pytest.skip(missing)
    with ExitStack() as stack:
        yield login_node.LoginNode(stack, lab.far_slurm.environment)


@pytest.fixture
def new_user(node):
    """Yield a function that makes a user with a new account and a new laptop."""
    with ExitStack() as stack:

        def make(shell="/bin/bash"):
            user = User(stack.enter_context(node.laptop(node.add_account(shell))))
            stack.callback(check_log, user.site_folder / "log")
            return user

        yield make


def check_log(log: Path):
    assert "Traceback" not in (log.read_text() if log.exists() else "")
