"""Making a site, and reading its settings."""

import shlex
from datetime import timedelta
from pathlib import Path

import pytest

from gatekeeper.admin.site_folder import create
from gatekeeper.config import settings_file
from gatekeeper.errors import SiteError
from gsi.credential import read_proxy
from gsi.proxy import make_proxy
from support.processes import run


def loaded(text, encoding="utf-8"):
    Path("gramway.toml").write_bytes(text.encode(encoding))
    return settings_file.load(Path.cwd())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_settings_may_have_a_bom_crlf_any_letter_case_and_quoted_numbers(encoding):
    text = (
        'format = "1"\r\n  Port = "2200" \r\nKEEP-DAYS=0.5\r\n'
        'listen = " 0.0.0.0"\r\njobs_folder = "~/j"\r\n'
        '[Environment]\r\nOmp_Threads = 2\r\n[SERVICES.Jobmanager-X]\r\nAdapter = "Fork"'
    )
    settings = loaded(text, encoding)
    assert (settings.port, settings.keep_days, settings.listen) == (2200, 0.5, "0.0.0.0")
    assert (settings.jobs_folder, settings.environment) == (Path.home() / "j", {"Omp_Threads": "2"})
    assert list(settings.services) == ["jobmanager", "jobmanager-fork", "jobmanager-x"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\nprot = 1", ':2: unknown setting "prot"; did you mean "port"?'),
        ("# port = 1\nport = 70000", ":2: port takes a number from 1"),
        ("port = 1\nPORT = 2", "port is set twice"),
        ("host = \u201cgk\u201d", ":1: \u201c is a typographic quote"),
        ("\n\nhost = gk\n", ":3: invalid value"),
        ('host = "gk:2119"', "with no port"),
        ("keep_days = -1", "0 or more"),
        ("keep_days = true", "0 or more"),
        ('job_ports = "9,1"', "lowest and highest"),
        ("port =\u00a01", ':1: retype the invisible "\\xa0"'),
        ("format = 2", "upgrade gramway"),
        ('default_service = "slurm"', ':1: there is no service "slurm"; add a [services]'),
        (
            'default_service = "a"\n[services.a]\nadapter = "fork"\n'
            '[services.jobmanager]\nadapter = "fork"',
            "remove [services.jobmanager]",
        ),
        ("[staging]\nown_ports = [0]", ":2: own_ports takes a list of ports"),
        ("services = 1", "must be a section"),
        (
            '[services.a]\nadapter = "fork"\n[services.b]\nadapter = "frok"',
            ':4: adapter cannot be "frok"',
        ),
        ('[services.a]\nadapter = "fork"\nport = 1', "move it above the first [section]"),
        ("[environment]\nA = [1]", 'NAME = "value"'),
        ("a = " + "[" * 5000, "too deep"),
    ],
)
def test_bad_settings_are_named_with_their_line(text, message):
    with pytest.raises(SiteError) as raised:
        loaded(text)
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("requested", "default", "services"),
    [
        ([], "jobmanager", {"jobmanager", "jobmanager-fork"}),
        (["fork", "slurm"], "jobmanager-slurm", {"jobmanager-slurm", "jobmanager-fork"}),
        (["slurm"], "jobmanager-slurm", {"jobmanager-slurm", "jobmanager-fork"}),
    ],
)
def test_a_personal_site_s_first_scheduler_is_its_default_service(requested, default, services):
    settings = create(Path("site"), 0, requested)
    assert (settings.service_named("JobManager"), set(settings.services)) == (default, services)


def exports(*arguments):
    lines = run("gramway", "env", *arguments, check=True).stdout.splitlines()
    return dict(shlex.split(line)[1].split("=", 1) for line in lines)


def test_init_add_user_and_env_set_up_a_site_and_refuse_bad_arguments():
    run("gramway", "init", "my site", "--port", "0", "--service", "quick=fork", check=True)
    settings = settings_file.load(Path("my site"))
    assert settings.folder.stat().st_mode & 0o777 == 0o700
    assert (settings.listen, settings.services["jobmanager-quick"].adapter) == ("127.0.0.1", "fork")
    added = run("gramway", "add-user", "my site", "Ada Lovelace", check=True)
    assert "each other's proxies" in added.stderr
    assert f'"{added.stdout.strip()}" ' in settings.grid_mapfile.read_text()

    variables = exports("my site", "--user", "Ada Lovelace")
    assert variables["GRAMWAY_SITE"] == f"localhost:{settings.port}"
    path = Path(variables["X509_USER_PROXY"])
    make_proxy(read_proxy(path), timedelta(minutes=1)).save(path)
    exports("my site", "--user", "Ada Lovelace")
    assert read_proxy(path).seconds_left > 11 * 3600

    for arguments, message in [
        (["init", "my site"], "already exists and is not an empty folder"),
        (["init", "other", "--service", "nosuch"], "choose from"),
        (["add-user", "my site", "ada lovelace"], "already"),
        (["add-user", "my site", "../x"], "invalid user name"),
        (["add-user", "my site", "bo", "--account", "nobody"], "leave out --account"),
        (["env", "my site", "--user", "usr"], 'did you mean "user"?'),
        (["serve", "other"], "gramway init other"),
    ]:
        done = run("gramway", *arguments)
        assert (done.returncode, message in done.stderr) == (1, True), done.stderr
    assert not Path("other").exists()
