"""A job's separate token for storage: who sees it, and what happens when it has expired."""

import json
import os
import time
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest

import gramway
from gass.storage_token import StorageToken
from gram.locations import parse_url
from gsi.tokens import claims_in
from lab.issuer import LabIssuer
from support.processes import eventually
from support.tokens import TokenUser


class Storage:
    """A web server that needs a token, except under /public. /away redirects to another server."""

    def __init__(self):
        self.files, self.seen, self.elsewhere = {"/in": b"data\n", "/public": b"open\n"}, set(), ""
        storage = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def do_GET(self):
                token = self.headers.get("Authorization", "").removeprefix("Bearer ")
                storage.seen.add(token)
                data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                status = (
                    302 if self.path == "/away" else 200 if token or self.path == "/public" else 401
                )
                if self.command == "PUT" and status == 200:
                    storage.files[self.path] = data
                body = storage.files.get(self.path, b"") if self.command == "GET" else b""
                self.send_response(status)
                self.send_header("Location", f"{storage.elsewhere}/public")
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            do_PUT = do_GET  # noqa: N815

            def log_message(self, *_):
                pass

        self.handler = Handler


@pytest.fixture
def storage(public_ca):
    storage, other = Storage(), Storage()
    with (
        public_ca.serving(storage.handler) as storage.url,
        public_ca.serving(other.handler) as other.url,
    ):
        storage.other, storage.elsewhere = other, other.url
        yield storage


@pytest.fixture
def ada(token_site):
    return TokenUser(token_site, token_site.token())


def saved_token(audience, **claims):
    token = LabIssuer().token(audience, scope="storage.modify:/", **claims)
    Path("storage.jwt").write_text(f"{token}\r\n")
    return token


def test_only_the_token_s_own_server_and_the_program_see_it(token_site, ada, storage):
    token = saved_token(storage.url)
    inputs = [
        f"--in={url}"
        for url in (f"{storage.url}/in", f"{storage.url}/away", f"{storage.other.url}/public")
    ]
    script = 'cat in away public "$BEARER_TOKEN_FILE" >out; stat -c %a "$BEARER_TOKEN_FILE"'
    done = ada.gramway(
        "run",
        "--storage-token=storage.jwt",
        *inputs,
        f"--out=out={storage.url}/out",
        "/bin/sh",
        "-c",
        script,
    )
    assert (done.stdout, storage.files["/out"]) == (
        "600\n",
        f"data\nopen\nopen\n{token}\n".encode(),
    ), done.stderr
    assert (storage.seen, storage.other.seen) == ({token}, {""})
    assert token not in token_site.log.read_text() + token_site.settings.audit_log.read_text()
    assert token not in token_site.gramway("admin", "jobs", token_site.folder, "--json").stdout


def test_a_wildcard_token_is_shown_only_to_hosts_that_are_named_for_it(ada, storage):
    token, flags = (
        saved_token("ANY"),
        ["run", "--storage-token=storage.jwt", f"--in={storage.url}/in"],
    )
    assert "with --storage-host" in ada.gramway(*flags, "/bin/true").stderr
    done = ada.gramway(*flags, "--storage-host=se.example.org", "/bin/true")
    assert ("was not shown the storage token" in done.stderr, storage.seen) == (True, {""})
    assert ada.gramway(*flags, "--storage-host=LocalHost", "/bin/cat", "in").stdout == "data\n"
    assert token in storage.seen


@pytest.mark.parametrize(
    ("audience", "hosts", "url", "is_shown"),
    [
        ("https://se.example.org", (), "https://SE.example.org:1094/a", True),
        ("https://se.example.org", (), "http://se.example.org/a", False),
        ("https://se.example.org:1094", (), "https://se.example.org/a", False),
        ("https://se.example.org", (), "https://se.example.org.evil.example/a", False),
        ("https://se.example.org", ("other.example.org",), "https://se.example.org/a", False),
        ("https://wlcg.cern.ch/jwt/v1/any", (), "https://wlcg.cern.ch/a", False),
        ("ANY", ("*.example.org",), "https://pool7.example.org/a", True),
        ("ANY", ("*.example.org",), "https://evilexample.org/a", False),
    ],
)
def test_which_urls_get_the_token(audience, hosts, url, is_shown):
    assert StorageToken(LabIssuer().token(audience), hosts).is_for(parse_url(url)) == is_shown


def test_results_wait_if_the_token_has_expired_and_are_sent_with_a_new_one(
    token_site, ada, storage
):
    old = saved_token(storage.url, exp=time.time() + 5)
    flags = "--storage-token=storage.jwt", f"--out=out={storage.url}/out", "--hold=stage-out"
    job = ada.gramway("submit", *flags, "/bin/sh", "-c", "echo result >out").stdout.strip()
    eventually(lambda: time.time() > claims_in(old)["exp"])
    assert ada.gramway("release", job).returncode == 0
    status = eventually(
        lambda: (
            (now := json.loads(ada.gramway("status", "--json", job).stdout))["state"] == "FAILED"
            and now
        )
    )
    assert ("gramway renew --storage-token" in status["reason"], storage.seen) == (True, set())
    assert "expired at" in ada.gramway("renew", job, "--storage-token=storage.jwt").stderr
    assert ada.gramway("get", job, "out").returncode == 0
    assert Path("out").read_text() == "result\n"
    saved_token("https://other.example.org")
    assert "the new one is not" in ada.gramway("renew", job, "--storage-token=storage.jwt").stderr
    new = saved_token(storage.url)
    assert ada.gramway("renew", job, "--storage-token=storage.jwt").returncode == 0
    assert (ada.gramway("wait", job).returncode, storage.files["/out"]) == (0, b"result\n")
    assert storage.seen == {new}
    folder = token_site.settings.jobs_folder / status["id"]
    eventually(lambda: not (folder / "token").exists())


def test_a_running_job_of_a_proxy_s_owner_finds_its_renewed_token(site):
    old = saved_token("ANY")
    os.mkfifo("gate")
    script = 'cat "$BEARER_TOKEN_FILE" >first; cat gate "$BEARER_TOKEN_FILE"'
    with site.connect() as client:
        job = client.submit(
            executable="/bin/sh",
            arguments=["-c", script],
            directory=Path.cwd(),
            storage_token=Path("storage.jwt"),
        )
        eventually(lambda: Path("first").exists() and Path("first").read_text() == f"{old}\n")
        new = saved_token("ANY")
        job.renew(storage_token="storage.jwt")
        Path("gate").write_text("")
        assert (job.wait().exit_code, job.output()) == (0, f"{new}\n".encode())
        with pytest.raises(gramway.Error, match="local files"):  # The site has named the file.
            job.rerun()


def test_a_rerun_reads_the_token_s_file_again_if_the_user_agrees(ada):
    saved_token("ANY")
    script = 'cat "$BEARER_TOKEN_FILE"'
    job = ada.gramway(
        "submit", "--storage-token=storage.jwt", "/bin/sh", "-c", script
    ).stdout.strip()
    assert ada.gramway("wait", job).returncode == 0
    new = saved_token("ANY")
    assert "storage.jwt; to send that, add --send-files" in ada.gramway("rerun", job).stderr
    again = ada.gramway("rerun", "--send-files", job).stdout.strip()
    assert ada.gramway("logs", "-f", again).stdout == f"{new}\n"


def test_renew_gives_a_job_a_new_proxy_if_it_has_one(ada, site):
    script = 'openssl x509 -noout -serial -in "$X509_USER_PROXY"'
    flags = "--interactive", "/bin/sh", "-c", f"{script}; read line; {script}"
    job = site.gramway("submit", *flags).stdout.strip()
    eventually(lambda: site.gramway("logs", job).stdout)
    assert site.gramway("renew", job).returncode == 0
    assert len(set(site.gramway("attach", job, input="\n").stdout.split())) == 2
    job = ada.gramway("submit", "/bin/true").stdout.strip()
    assert "has no proxy" in ada.gramway("renew", job).stderr


def test_a_token_that_cannot_be_used_is_refused_at_once(ada, site, token_site):
    Path("other").write_text(token_site.token(aud="ANY", scope="storage.read:/ compute.read"))
    assert "let the job log in" in ada.gramway("run", "--storage-token=other", "/bin/true").stderr
    Path("other").write_text(token_site.token(aud="ANY", scope="storage.read:/"))
    assert ada.gramway("run", "--storage-token=other", "/bin/true").returncode == 0
    assert (
        "holds the token of your login"
        in ada.gramway("run", f"--storage-token={ada.file}", "/bin/true").stderr
    )
    assert "No such file" in ada.gramway("run", "--storage-token=missing", "/bin/true").stderr
    saved_token("ANY")
    done = site.gramway(
        "run", "--storage-token=storage.jwt", "/bin/true", env={"GRAMWAY_PROTOCOL": "gram"}
    )
    assert "none came with the request" in done.stderr
