"""A gramway site with shortcuts for tests."""

import json
import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import requests

import gramway
from clients.jobs.file_grants import FileAccess
from clients.jobs.gram_job import GramJob
from clients.jobs.handle import wait_for_end
from clients.jobs.requests import as_one_job
from clients.jobs.submission import JobPlan, Submission
from clients.transport.gram_client import delegate, gatekeeper_connection, send_request
from gram.envelope import GramRequest
from gram.messages import Acceptance, JobRequest, Status
from lab.ours import OurSite
from rsl.parser import parse
from support.processes import Process, run

SHORT_RETRIES = "\n[staging]\nretry_seconds = 1\n"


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
        if "idle_manager_seconds" not in settings_text:  # Many tests wait for managers to exit.
            settings_text += "\nidle_manager_seconds = 0.1"
        super().__init__(top, settings_text, *more, **options)

    def command(self, *command, user="user", stock=False, env=(), **options):
        return run(*command, env=self.environment(user, stock=stock) | dict(env), **options)

    def spawn(self, *command, user="user", stock=False, env=(), **options):
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True, **options}
        return Process(command, env=self.environment(user, stock=stock) | dict(env), **options)

    def gramway(self, *arguments, **options):
        return self.command("gramway", *arguments, **options)

    def connect(self, user="user", service="jobmanager"):
        """Connect through the library."""
        proxy = self.environment(user)["X509_USER_PROXY"]
        trust = self.settings.trust_folder
        return gramway.connect(f"{self.address}/{service}", proxy=proxy, trust=trust)

    def https(self, user="user", proxy=None):
        """Return an HTTPS client that shares no code with gramway's."""
        return Https(self, proxy or self.environment(user)["X509_USER_PROXY"])

    def submit(
        self, rsl, user=None, callback="", mask=0xFFFFF, submission_id=None, service="jobmanager"
    ):
        """Submit the text unchanged, and return the job without following it."""
        user = user or self.user()
        with gatekeeper_connection(user, self.contact) as channel:
            delegate(channel, user)
            request = GramRequest(
                f"/{service}", JobRequest(rsl, callback, mask, submission_id).to_fields()
            )
            return GramJob(
                user, Acceptance.from_fields(send_request(channel, "localhost", request)).contact
            )

    def finish(self, rsl, **options):
        return wait_for_end(self.submit(rsl, **options))

    def run(self, rsl, user=None, files=FileAccess.WRITE, service="jobmanager", **options):
        """Run a job as `globusrun -w` does, without the cost of a process."""
        user = user or self.user()
        with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
            plan = JobPlan(
                contact=self.contact._replace(service=service),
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
        """Let a test make the site's processes fail. See sabotage/sitecustomize.py."""
        self.plan = self.folder.parent / "plan"
        hooks = Path(__file__).parent / "sabotage"
        self.extra_environment = {"PYTHONPATH": str(hooks), "SABOTAGE_PLAN": str(self.plan)}

    def audit(self):
        return [json.loads(line) for line in self.settings.audit_log.read_text().splitlines()]

    def job_folder(self, job):
        return self.settings.jobs_folder / str(job.contact.job_id)

    def check_log(self):
        assert "Traceback" not in self.log.read_text()
