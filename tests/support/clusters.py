"""Fixtures for real schedulers. A shared site serves them, so jobs have only an owner's rights."""

import json
import os
import pwd
import secrets
import shutil
import subprocess
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from functools import cached_property
from pathlib import Path

import pytest

from gatekeeper.admin.site_folder import toml_value
from gatekeeper.ca import users
from gatekeeper.errors import SiteError
from gatekeeper.launcher import permissions
from lab import schedulers
from lab.ours import BIN, SYSTEM_PATH
from support.harness import Harness
from support.processes import Process, eventually
from support.rsl import KEPT, q

ETC = Path(__file__).parents[2] / "etc"
MPIEXEC = "mpiexec -iface lo -n {count}"
QUICK = {"poll_seconds": 0.3, "lag_seconds": 4}
# Each special character in this path has a meaning for some scheduler.
JOBS_FOLDER = '~/.gramway/it\'s "$x" %j,:@\\'


def system(*command):
    subprocess.run([shutil.which(command[0], path=SYSTEM_PATH), *command[1:]], check=True)


def require_shareable(site):
    try:
        permissions.check_shared(site.settings)
    except SiteError as error:
        if str(site.folder.parent) in str(error):
            raise
        pytest.skip(f"this checkout cannot serve a shared site: {error}")


def section(name, **settings):
    lines = (f"{key} = {toml_value(value)}\n" for key, value in settings.items())
    return f"[services.{name}]\n{''.join(lines)}"


class Lab:
    """The accounts, schedulers and sshd of a module's tests. Each starts when first needed."""

    def __init__(self, stack):
        self._stack = stack
        self.folder = stack.enter_context(schedulers.open_folder("gw-"))
        self.ada = self._account("ada")
        self._sites = 0

    def _account(self, person):
        name = f"gw-{person}-{secrets.token_hex(3)}"
        system("useradd", "--create-home", "--home-dir", self.folder / person, name)
        self._stack.callback(system, "userdel", "--force", name)
        (self.folder / person).chmod(0o700)
        return pwd.getpwnam(name)

    @cached_property
    def far(self):
        """The remote account of SSH services. It and Ada cannot see each other's files."""
        return self._account("far")

    @cached_property
    def slurm(self):
        """The Slurm of Debian 13, with accounting and a second cluster."""
        return self.start("slurm", DEBIAN13="1", ACCOUNTING="1", OTHER_CLUSTER="1", MIN_JOB_AGE="2")

    @cached_property
    def far_slurm(self):
        """The Slurm of Debian 12, without accounting."""
        return self.start("slurm", MIN_JOB_AGE="2")

    @cached_property
    def gridengine(self):
        return self.start("gridengine")

    @cached_property
    def condor(self):
        return self.start("condor")

    def start(self, name, **settings):
        return self._stack.enter_context(schedulers.cluster(name, **settings))

    @cached_property
    def sshd(self):
        return self._stack.enter_context(schedulers.sshd())

    @property
    def ssh(self):
        return {
            "host": "127.0.0.1",
            "port": self.sshd.port,
            "user": self.far.pw_name,
            "key": str(self.sshd.client_key),
            "known_hosts": str(self.sshd.known_hosts),
            "home": self.far.pw_dir,
            "jobs_folder": JOBS_FOLDER,
        }

    @cached_property
    def own_ssh(self):
        """The same settings, for this process. ssh refuses its user's key if others can read it."""
        key = shutil.copy(self.sshd.client_key, self.folder / "own-key")
        key.chmod(0o600)
        return self.ssh | {"key": str(key)}

    def cluster_of(self, kind):
        name = {"slurm-over-ssh": "far_slurm", "python-class": "slurm"}.get(kind, kind)
        return getattr(self, name, None)

    def service(self, kind):
        """Return the settings for a kind of service."""
        adapter = {
            "script": str(ETC / "adapters/background.sh"),
            "python-class": f"python:{ETC / 'adapters/small_slurm.py'}",
            "fork.pm": "perl:fork",
        }.get(kind.removesuffix("-over-ssh"), kind.removesuffix("-over-ssh"))
        settings = {"adapter": adapter, **QUICK}
        if kind.endswith("-over-ssh"):
            settings["ssh"] = self.ssh
        if cluster := self.cluster_of(kind):
            settings["command_environment"] = cluster.environment
        return settings

    def site(self, kind, **more):
        """Return a new shared site that is not started yet. Its service is named `it`."""
        self._sites += 1
        top = self.folder / f"site{self._sites}"
        top.mkdir(mode=0o755)
        head = f"jobs_folder = {toml_value(JOBS_FOLDER)}\ncancel_grace_seconds = 1"
        site = BatchSite(
            top, head, shared=True, sections=section("it", **self.service(kind) | more)
        )
        require_shareable(site)
        users.add_user(site.settings, "ada", self.ada.pw_name)
        site.ada, site.cluster = site.user("ada"), self.cluster_of(kind)
        site.account = self.far if kind.endswith("-over-ssh") else self.ada
        site.work = top / "work"
        site.work.mkdir()
        site.work.chmod(0o777)
        return site

    def as_ada(self, *command, **options):
        ids = {"user": self.ada.pw_uid, "group": self.ada.pw_gid, "extra_groups": []}
        env = {"PATH": f"{BIN}:{SYSTEM_PATH}", "HOME": self.ada.pw_dir, "LC_ALL": "C.UTF-8"}
        return Process(command, env=env, cwd="/", text=True, **ids, **options)

    def run_as_ada(self, cluster, *command):
        return cluster.run(
            "setpriv",
            f"--reuid={self.ada.pw_uid}",
            f"--regid={self.ada.pw_gid}",
            "--clear-groups",
            *command,
        )


class BatchSite(Harness):
    """A site for Ada's jobs. They start in `work`, which the test can read and write as well."""

    def rsl(self, script, more=""):
        return f"&(executable=/bin/sh)(arguments=-c {q(script)})(directory={q(self.work)}){more}"

    def job(self, script, more=""):
        return self.submit(self.rsl(script, KEPT + more), self.ada, service="it")

    def stream(self, rsl):
        return self.run(rsl, self.ada, service="it")

    def status_json(self, job):
        done = self.command("gramway", "status", job.contact, "--json", user="ada", check=True)
        return json.loads(done.stdout)

    def __exit__(self, *_):
        self.stop()
        self.check_log()


def start_in(**delay):
    return f"(start_time={datetime.now(UTC) + timedelta(**delay):%Y-%m-%dT%H:%M:%SZ})"


def until(job, state):
    """Poll the job until it is in the state, and return its status."""

    def reached():
        status = job.status()
        assert status.state is state or not status.state.is_final, status
        return status.state is state and status

    return eventually(reached, 90)


def until_reason(job, text):
    """Poll the job until its reason has the text, and return its status."""
    return eventually(lambda: text in (status := job.status()).reason and status, 60)


@pytest.fixture(scope="module")
def lab():
    if missing := schedulers.missing():
        pytest.skip(missing)
    before = os.umask(0o022)
    with ExitStack() as stack:
        yield Lab(stack)
    os.umask(before)
