"""A site folder that an earlier commit wrote, as recorded by cases/record_old_site.py."""

import json
import os
import re
import secrets
import shutil
import sqlite3
import sys
from contextlib import closing

from gatekeeper.ca.key_pairs import save_pair
from gatekeeper.launcher.accounts import own_account
from gsi.ca import CertificateAuthority
from gsi.proxy import make_proxy
from lab.ports import free_port
from support.cases import CASES
from support.harness import Harness


class OldSite(Harness):
    """The recorded site, with this machine's paths, account and ports, and fresh certificates.

    `reported` is what the old release said of its jobs, and `work` is the folder they run in.
    """

    def __init__(self, top, commit, web_port=0):
        super().__init__(top)
        shutil.rmtree(self.folder)
        self.top, self.work = top, top / "work"
        text = (CASES / f"old-site-{commit}.jsonl").read_text()
        identity = json.loads(text.partition("\n")[0])["identity"]
        proxy_pem, proxy_expires = self._issue_certificates(identity)

        site_port = job_port = self.settings.port
        while job_port == site_port:
            job_port = free_port()
        replacements = {
            "/tmp/gramway-upgrade/data": top,
            "/tmp/gramway-upgrade/venv/bin/python": sys.executable,
            "/tmp/gramway-upgrade/venv": sys.prefix,
            "upgradeuser": own_account().name,
            "@SITE_PORT@": site_port,
            "@JOB_PORT@": job_port,
            "@WEB_PORT@": web_port,
            "@PROXY@": proxy_pem.replace("\n", "\\n"),
            "@PROXY_EXPIRES@": proxy_expires,
        }
        # A site finds a job's processes by the job's id, so two copies must not share their ids.
        for job_id in re.findall(r'INSERT INTO \\"jobs\\" VALUES\((\d+)', text):
            replacements[job_id] = 10**14 + secrets.randbelow(9 * 10**14)
        pattern = "|".join(map(re.escape, replacements))
        text = re.sub(pattern, lambda match: str(replacements[match[0]]), text)

        self.reported, *entries = map(json.loads, text.splitlines())
        for entry in entries:
            self._make_file(top / entry["path"], entry)
        self._load()

    def _issue_certificates(self, identity):
        """Make a CA, a host and the recorded user. Return the text and expiry of a new proxy."""
        organization, unit, user = re.findall(r"=([^/]+)", identity)
        authority = CertificateAuthority.create(organization, unit)
        (home := self.folder / "users" / user).mkdir(parents=True)
        authority.install(self.settings.trust_folder)
        authority.credential.save(self.folder / "ca.pem")
        host = authority.issue_host(["localhost"])
        save_pair(host, self.settings.host_certificate, self.settings.host_key)
        credential = authority.issue_user(user)
        save_pair(credential, home / "usercert.pem", home / "userkey.pem")
        proxy = make_proxy(credential)
        proxy.save(home / "proxy.pem")
        return (home / "proxy.pem").read_text(), proxy.expires.timestamp()

    def _make_file(self, path, entry):
        if "link" in entry:
            return path.symlink_to(entry["link"])
        if "hard_link" in entry:
            return path.hardlink_to(self.top / entry["hard_link"])
        if "sql" in entry:
            with closing(sqlite3.connect(path)) as store:
                store.executescript("\n".join(entry["sql"]))
        elif "text" in entry:
            path.write_text(entry["text"])
        elif entry["kind"] == "fifo":
            os.mkfifo(path)
        else:
            path.mkdir(exist_ok=True)
        path.chmod(entry["mode"])
        os.utime(path, (entry["modified"], entry["modified"]))

    def contact_of(self, name):
        return self.reported["jobs"][name]["job"]

    def runs(self):
        """Return the name of each job once for each time that its program has started."""
        return sorted((self.work / "ran").read_text().split())

    def __exit__(self, *_):
        self.stop()
        self.check_log()
