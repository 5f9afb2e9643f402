"""What tests share: a site with shortcuts, and ways to wait for a job."""

import json
import os
import queue
import re
import sqlite3
import subprocess
import tempfile
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import pytest
import requests

import gramway
from clients.jobs.file_grants import Files
from clients.jobs.gram_job import GramJob
from clients.jobs.handle import wait_for_end
from clients.jobs.requests import as_one_job
from clients.jobs.submission import Plan, Submission
from clients.transport.gram_client import ask, calling_gatekeeper, delegate
from clients.transport.user import User
from gass.access import StorageAccess
from gass.copier import Copier, Transfer
from gass.retry_policy import RetryPolicy
from gass.rules import StagingRules
from gass.server import FileServer
from gass.storage_pool import StoragePool
from gatekeeper.store.schema import MIGRATIONS
from gram.checksums import Checksum
from gram.envelope import GramReply, GramRequest, take_reply, take_request
from gram.errors import GramError
from gram.locations import encode_path, file_url, is_url, parse_url
from gram.messages import Acceptance, JobRequest, OutputRequest, Status
from gsi import proxy
from gsi.channel import TlsChannel
from gsi.listener import Endpoint, Listener
from lab.ours import BIN, SYSTEM_PATH, OurSite
from rsl.parser import parse

KEPT = "(stdout=$(GLOBUS_CACHED_STDOUT))(stderr=$(GLOBUS_CACHED_STDERR))"
IMPATIENT = "\n[staging]\nretry_seconds = 1\n"


def cases(name):
    lines = (Path(__file__).parent / "cases" / name).read_bytes().splitlines()
    return [json.loads(line) for line in lines]


def q(text):
    """Quote for RSL."""
    return '"' + str(text).replace('"', '""') + '"'


def sh(script, more=""):
    """The RSL of a job that runs a shell script in the test's own folder."""
    return f"&(executable=/bin/sh)(arguments=-c {q(script)})(directory={q(Path.cwd())}){more}"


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


def run_case(case, env, prefix=(), folder=None):
    """Run one of cases/jobs.jsonl. Its output goes to files, which no stray process holds open."""
    folder = folder or Path.cwd()
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        script = ["/bin/sh", "-c", f'cd "$1" || exit; shift\n{case["script"]}', "sh", folder]
        subprocess.run(
            [*prefix, *script], env=env, stdin=subprocess.DEVNULL, stdout=out, stderr=err
        )
        out.seek(0), err.seek(0)
        assert out.read() == case["stdout"], err.read()


def eventually(condition, seconds=30):
    """For the few effects that announce themselves to nobody, such as a process's exit."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


class Process(subprocess.Popen):
    """A test that has failed or timed out would wait for ever for a plain one."""

    def __exit__(self, error_type, *rest):
        if error_type:
            self.kill()
        return super().__exit__(error_type, *rest)


class Pipe:
    """A FIFO at which a test and its job meet."""

    def __init__(self, name):
        self.path = Path(name).absolute()
        os.mkfifo(self.path)
        self.path.chmod(0o666)

    def hear(self):
        return self.path.read_text().strip()

    def tell(self, text="go"):
        self.path.write_text(f"{text}\n")


@dataclass
class Result:
    status: Status
    out: str
    err: str
    job: GramJob


class Https(requests.Session):
    def __init__(self, site, proxy):
        super().__init__()
        self.base, self.trust_env = f"https://{site.address}", False
        self.cert, self.verify = str(proxy), str(site.settings.trust_folder)

    def request(self, method, url, **options):
        return super().request(
            method, f"{self.base}/v1{url}" if ":" not in url[:6] else url, **options
        )


class Harness(OurSite):
    def __init__(self, top, settings_text="", *more, **options):
        if "idle_manager_seconds" not in settings_text:  # many tests wait for the last to exit
            settings_text += "\nidle_manager_seconds = 0.1"
        super().__init__(top, settings_text, *more, **options)

    def command(self, *command, user="user", stock=False, env=(), **options):
        return run(*command, env=self.environment(user, stock=stock) | dict(env), **options)

    def spawn(self, *command, user="user", stock=False, env=(), **options):
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True, **options}
        return Process(command, env=self.environment(user, stock=stock) | dict(env), **options)

    def take_store_back_to(self, version):
        """Remove the tables and columns that later versions have added."""
        steps = "".join(MIGRATIONS[version:])
        with closing(sqlite3.connect(self.settings.state_folder / "jobs.sqlite")) as store:
            for table, column in re.findall(r"ALTER TABLE (\w+) ADD (\w+)", steps):
                store.execute(f"ALTER TABLE {table} DROP {column}")
            for table in re.findall(r"CREATE TABLE (\w+)", steps):
                store.execute(f"DROP TABLE {table}")
            store.execute(f"PRAGMA user_version = {version}")

    def gramway(self, *arguments, **options):
        return self.command("gramway", *arguments, **options)

    def connect(self, user="user", service="jobmanager"):
        """Through the library."""
        proxy = self.environment(user)["X509_USER_PROXY"]
        trust = self.settings.trust_folder
        return gramway.connect(f"{self.address}/{service}", proxy=proxy, trust=trust)

    def https(self, user="user", proxy=None):
        """A client that shares no code with ours."""
        return Https(self, proxy or self.environment(user)["X509_USER_PROXY"])

    def submit(
        self, rsl, user=None, callback="", mask=0xFFFFF, submission_id=None, service="jobmanager"
    ):
        """Send the text just as it is, and leave."""
        user = user or self.user()
        with calling_gatekeeper(user, self.contact) as channel:
            delegate(channel, user)
            request = GramRequest(
                f"/{service}", JobRequest(rsl, callback, mask, submission_id).to_fields()
            )
            return GramJob(user, Acceptance.from_fields(ask(channel, "localhost", request)).contact)

    def finish(self, rsl, **options):
        return wait_for_end(self.submit(rsl, **options))

    def run(self, rsl, user=None, files=Files.WRITE, service="jobmanager", **options):
        """As `globusrun -w`, without the cost of a process."""
        user = user or self.user()
        with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
            plan = Plan(
                contact=replace(self.contact, service=service),
                request=as_one_job(parse(rsl)),
                files=files,
                consoles=(out.fileno(), err.fileno()),
                cancel_on=(),
                **options,
            )
            with Submission(user, plan) as submission:
                job = GramJob(user, submission.submit())
                status = submission.follow()
            out.seek(0), err.seek(0)
            return Result(status, os.fsdecode(out.read()), os.fsdecode(err.read()), job)

    def allow_sabotage(self):
        """See sabotage/sitecustomize.py."""
        self.plan = self.folder.parent / "plan"
        hooks = Path(__file__).parent / "sabotage"
        self.extra_environment = {"PYTHONPATH": str(hooks), "SABOTAGE_PLAN": str(self.plan)}

    def audit(self):
        return [json.loads(line) for line in self.settings.audit_log.read_text().splitlines()]

    def job_folder(self, job):
        return self.settings.jobs_folder / str(job.contact.job_id)

    def check_log(self):
        assert "Traceback" not in self.log.read_text()


def output_of(job, stream="stdout", **options):
    return b"".join(job.output(OutputRequest(stream, **options))).decode()


def states_of(job):
    return [state.name for state, _ in job.status().history]


def is_gone(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def refusal(action, *arguments, **options):
    with pytest.raises(GramError) as raised:
        action(*arguments, **options)
    return raised.value.code, str(raised.value)


def with_proxy(user, *arguments, **options):
    return User(proxy.make_proxy(user.proxy, *arguments, **options), user.trust)


@contextmanager
def callback(user, ignore=0):
    heard, ignored = queue.SimpleQueue(), iter(range(ignore))

    def serve(channel):
        update = Status.from_update(channel.read(take_request).fields)
        if next(ignored, None) is None:
            heard.put(update)
            channel.send(GramReply().encode())

    def states():
        names = [heard.get().state.name]
        return names if names[0] in ("DONE", "FAILED") else names + states()

    with Listener(Endpoint("localhost", "127.0.0.1"), user.proxy, user.trust, serve) as listener:
        yield listener.url + "/", states


def raw(port, user, request):
    """Ask a job contact with none of our client's own checks."""
    with TlsChannel.connect("localhost", port, user.proxy, user.trust) as channel:
        channel.send(request)
        return channel.read(take_reply).fields


def copier_for(user, rules=None, seconds=0, **parts):
    rules = rules or StagingRules()
    access = StorageAccess(
        credential=lambda: user.proxy,
        identity=user.identity,
        trust=user.trust,
        writer=1,
        rules=rules,
    )
    patience = RetryPolicy(seconds=seconds, stall_seconds=rules.stall_seconds)
    return Copier(StoragePool(access), patience, **parts)


def transfer(source, destination, checksum=None):
    ends = (
        parse_url(end)
        if is_url(str(end))
        else file_url(os.path.abspath(end) + "/" * str(end).endswith("/"))
        for end in (source, destination)
    )
    return Transfer(*ends, checksum and Checksum.parse(checksum))


def here(name):
    return f"$(GLOBUSRUN_GASS_URL)#{q(encode_path(os.path.join(os.getcwd(), name)))}"


@contextmanager
def serving(user, serve=None):
    serve = serve or FileServer(bool, bool, {}).serve
    with Listener(Endpoint("localhost", "127.0.0.1"), user.proxy, user.trust, serve) as listener:
        yield listener.url
