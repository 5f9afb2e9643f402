"""Commands and the library with a token: where they find it, and who may see it."""

import json
import os
import shutil
from datetime import timedelta
from itertools import takewhile
from pathlib import Path
from subprocess import PIPE

import pytest

import gramway
from clients.tokens.discovery import discover
from gram.errors import Code
from gsi.errors import GsiError
from gsi.files import write_private
from gsi.proxy import make_proxy
from gsi.tokens import WILDCARD_AUDIENCES
from support.checks import assert_failed_step, verdicts
from support.tokens import TokenUser


@pytest.fixture
def ada(token_site):
    return TokenUser(token_site, token_site.token())


def save_login(user, site):
    (path := user.home / f".local/state/gramway/logins/{site.address}.json").parent.mkdir(
        parents=True
    )
    session = dict.fromkeys(
        [
            "issuer",
            "client_id",
            "audience",
            "token_endpoint",
            "revocation_endpoint",
            "refresh_token",
        ],
        "",
    )
    session |= {"access_token": site.token("saved"), "expires_at": 4e9, "refresh_at": 4e9}
    path.touch(0o600)
    path.write_text(json.dumps({"format": 1, "session": session, "allowed_audiences": []}))
    return path


def test_the_commands_work_with_a_token_and_no_proxy(ada):
    Path("in").write_text("data\n")
    done = ada.gramway(
        "run",
        "--in",
        "in",
        "--out",
        "out",
        "/bin/sh",
        "-c",
        "cat - in >out; exit 3",
        input="stdin\n",
    )
    assert (done.returncode, Path("out").read_text()) == (3, "stdin\ndata\n")
    assert ada.gramway("run", "--array", "1-3", "/bin/echo", "{}").returncode == 0
    job = ada.command(
        "globus-job-submit", ada.environment["GRAMWAY_SITE"], "/bin/echo", "kept"
    ).stdout.strip()
    assert ada.gramway("wait", job).returncode == 0
    assert ada.command("globus-job-get-output", job).stdout == "kept\n"
    assert ada.command("globusrun", "-a", "-r", ada.environment["GRAMWAY_SITE"]).returncode == 0
    multi = "+(&(executable=/bin/echo)(arguments=a))(&(executable=/bin/echo)(arguments=b))"
    assert sorted(ada.gramway("run", "-f", "-", input=multi).stdout.split()) == ["a", "b"]
    assert {row[0] for row in verdicts(ada.gramway("check"))} == {"ok"}


def test_check_says_which_rule_refuses_a_token(token_site):
    done = TokenUser(token_site, token_site.token(scope="compute.read")).gramway("check")
    assert_failed_step(done, "job", "needs the scope compute.create")
    assert_failed_step(
        TokenUser(token_site, token_site.token(exp=1)).gramway("check"), "mapping", "it expired at"
    )
    assert_failed_step(
        TokenUser(token_site, token_site.token(aud="ANY")).gramway("check"),
        "token",
        "allow-audience",
    )


def test_discovery_takes_the_first_token_and_stops_at_a_malformed_one(monkeypatch):
    Path(f"bt_u{os.geteuid()}").write_text("runtime\n")
    Path("file").write_bytes(b"\xef\xbb\xbf file\r\n")
    for name, value in {
        "BEARER_TOKEN": " variable ",
        "BEARER_TOKEN_FILE": "file",
        "XDG_RUNTIME_DIR": ".",
    }.items():
        monkeypatch.setenv(name, value)
    assert discover().text == "variable"
    monkeypatch.setenv("BEARER_TOKEN", " ")
    assert discover().text == "file"
    Path("file").write_text("\n")
    assert discover().text == "runtime"
    Path("file").write_text("two words")
    with pytest.raises(GsiError, match="file does not hold a token"):
        discover()
    Path("file").unlink()
    with pytest.raises(GsiError, match="names file, which was not found"):
        discover()


def test_a_proxy_comes_first_even_if_expired_unless_a_setting_says_otherwise(token_site, ada):
    assert ada.whoami()["identity"] == f"{token_site.issuer.url},ada"
    shutil.copy(token_site.environment()["X509_USER_PROXY"], ada.home / "proxy")
    assert ada.whoami()["identity"] == token_site.user().identity
    make_proxy(token_site.user().proxy, timedelta(seconds=-1)).save(ada.home / "proxy")
    assert "expired at" in ada.gramway("jobs").stderr
    assert ada.whoami(env={"GRAMWAY_LOGIN": "Token"})["identity"].endswith(",ada")
    assert "GRAMWAY_LOGIN is" in ada.gramway("jobs", env={"GRAMWAY_LOGIN": "tokn"}).stderr
    (settings := ada.home / ".config/gramway/settings.toml").parent.mkdir(parents=True)
    settings.write_text(f'[sites."{token_site.address}"]\nlogin = "token"\n')
    assert ada.whoami()["identity"].endswith(",ada")


@pytest.mark.parametrize("other", [*WILDCARD_AUDIENCES, "https://storage.example.org"])
def test_a_token_that_is_valid_elsewhere_is_sent_only_with_consent(token_site, other):
    user = TokenUser(token_site, token_site.token(other, aud=[token_site.audience, other]))

    def was_seen():
        return any((line["identity"] or "").endswith(other) for line in token_site.audit())

    assert f"gramway allow-audience {token_site.address} {other}" in user.gramway("jobs").stderr
    assert user.gramway("allow-audience", "localhost:1", other).returncode == 0
    assert (user.gramway("jobs").returncode, was_seen()) == (7, False)
    assert user.gramway("allow-audience", token_site.address, other).returncode == 0
    assert (user.gramway("jobs").returncode, was_seen()) == (0, True)
    assert user.gramway("logout").returncode == 0
    assert "allow-audience" in user.gramway("jobs").stderr


def test_a_token_is_for_the_address_as_it_is_typed_and_no_subject_replaces_that(token_site, ada):
    port = token_site.settings.port
    assert "could use it at other servers" in ada.gramway("jobs", "-r", f"127.0.0.1:{port}").stderr
    ada.file.write_text(token_site.token(aud=f"https://{os.uname().nodename}.invalid:{port}"))
    assert "could use it at other servers" in ada.gramway("jobs").stderr
    ada.file.write_text(token_site.token(aud=f"https://127.1:{port}"))
    assert "not 127.1" in ada.gramway("jobs", "-r", f"127.1:{port}:host@localhost").stderr


def test_the_library_reads_a_token_anew_but_never_changes_its_identity(token_site, ada):
    with gramway.connect(
        token_site.address, token=ada.file, trust=token_site.settings.trust_folder
    ) as site:
        job = site.submit(executable="/bin/echo", arguments="hello")
        ada.file.write_text(token_site.token(scope="compute.read"))
        assert (job.wait().exit_code, job.output()) == (0, b"hello\n")
        with pytest.raises(gramway.Error, match=r"needs the scope compute\.create"):
            site.submit(executable="/bin/true")
        ada.file.write_text(token_site.token("bob"))
        with pytest.raises(gramway.Error, match=r"now has the token of \S+,bob"):
            job.status()


def test_stdin_waits_while_the_token_is_refused_and_none_of_it_is_lost(token_site, ada):
    with ada.spawn("run", "/bin/cat", stdin=PIPE) as command:
        print("one", file=command.stdin, flush=True)
        assert command.stdout.readline() == "one\n"
        write_private(ada.file, token_site.token(scope="compute.create compute.read").encode())
        print("two", file=command.stdin, flush=True)
        assert "stdin is held back, because your token needs" in command.stderr.readline()
        write_private(ada.file, token_site.token().encode())
        assert (command.communicate("three\n")[0], command.returncode) == ("two\nthree\n", 0)


def test_attach_gives_up_on_stdin_that_is_refused_for_good(token_site):
    user = TokenUser(token_site, token_site.token(scope="compute.create compute.read"))
    job = user.gramway("submit", "--interactive", "/bin/cat").stdout.strip()
    done = user.gramway("attach", job, input="line\n")
    assert (done.returncode, "could not be sent after its first 0 bytes" in done.stderr) == (
        Code.BAD_STDIN,
        True,
    )
    user.file.write_text(token_site.token())
    assert user.gramway("attach", job, input="line\n").stdout == "line\n"


def test_run_names_its_job_if_the_token_may_not_fetch_the_results(token_site):
    user = TokenUser(token_site, token_site.token(scope="compute.create compute.read"))
    done = user.gramway("run", "--out", "out", "/bin/sh", "-c", "echo result >out")
    assert "compute.modify" in done.stderr
    user.file.write_text(token_site.token())
    assert user.gramway(*done.stderr.split()[-2:]).returncode == 0
    assert Path("out").read_text() == "result\n"


def test_the_broker_leaves_out_a_site_at_which_the_user_has_no_login(token_site, site):
    user = TokenUser(token_site, GRAMWAY_SITE="", GRAMWAY_INDEX="index")
    Path("index").write_text(f"other {site.address}\nhome {token_site.address}\n")
    assert [user.gramway(*words).returncode for words in (["info"], ["run", "/bin/true"])] == [1, 1]
    save_login(user, token_site)
    assert user.gramway("run", "/bin/echo", "hello").stdout == "hello\n"


def test_a_dag_is_not_resumed_under_another_identity_if_a_job_could_run_twice(token_site, ada):
    Path("a.sub").write_text(f"executable = /bin/mktemp\narguments = {Path.cwd()}/ran.XXX\nqueue\n")
    Path("one.dag").write_text("JOB a a.sub\n")
    assert ada.gramway("dag", "one.dag").returncode == 0
    (journal,) = Path().glob("one.dag.*")
    lines = journal.read_text().splitlines(keepends=True)
    journal.write_text("".join(takewhile(lambda line: '"contact": "' not in line, lines)))
    ada.file.write_text(token_site.token("bob"))
    assert "so that it does not run twice" in ada.gramway("dag", "one.dag").stderr
    ada.file.write_text(token_site.token())
    assert (ada.gramway("dag", "one.dag").returncode, len(list(Path().glob("ran.*")))) == (0, 1)


def test_tokens_are_not_sent_with_a_folder_or_with_the_environment(token_site, ada):
    (ada.home / "notes").write_text("plain\n")
    done = ada.gramway("run", "--in", "home/", "/bin/ls", "home")
    assert (done.stdout, "tokens and private keys are not sent" in done.stderr) == ("notes\n", True)
    Path("job.sub").write_text("executable = /usr/bin/env\ngetenv = true\noutput = env\nqueue\n")
    variables = {"BEARER_TOKEN": token_site.token(), "KEPT": "yes"}
    assert ada.gramway("run", "-f", "job.sub", env=variables).returncode == 0
    assert ("KEPT=yes" in Path("env").read_text(), "BEARER" in Path("env").read_text()) == (
        True,
        False,
    )


def test_login_says_what_to_do_at_a_site_that_names_no_client(token_site, site):
    assert "names no client_id" in TokenUser(token_site).gramway("login").stderr
    alias = f"127.0.0.1:{token_site.settings.port}"
    assert "calls itself" in TokenUser(token_site).gramway("login", alias).stderr
    assert "takes no tokens" in TokenUser(site).gramway("login").stderr
    assert f"run gramway login {token_site.address}" in TokenUser(token_site).gramway("jobs").stderr


def test_a_login_of_format_1_is_used_and_a_damaged_one_is_cured_by_logout(token_site, ada):
    path = save_login(ada, token_site)
    assert ada.whoami()["identity"].endswith(",saved")
    path.write_text("{")
    assert f"it is damaged; run gramway logout {token_site.address}" in ada.gramway("jobs").stderr
    assert ada.gramway("logout", token_site.address).returncode == 0
    assert ada.whoami()["identity"].endswith(",ada")
