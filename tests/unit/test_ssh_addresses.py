"""The addresses of SSH sites, the user's settings file, and the patterns of `--exclude`."""

from pathlib import Path

import pytest

from clients.settings import SiteSettings, default_site, user_settings
from gram.contacts import JobContact, ServiceContact, ssh_destination
from gram.errors import GramError
from gram.locations import is_excluded
from gramway._cli.site_flags import default_flags
from gsi.ssh import LoginRefused, login_error


@pytest.mark.parametrize(
    ("text", "destination", "service"),
    [
        ("ssh://hpc", ("", "hpc", 0), "jobmanager"),
        (" SSH://Ada@Big.example.org:2222/Slurm/ ", ("Ada", "Big.example.org", 2222), "slurm"),
        ("ssh://ada@lab.org@[::1]/fork", ("ada@lab.org", "::1", 0), "fork"),
    ],
)
def test_an_address_gives_a_destination_and_a_scheduler(text, destination, service):
    contact = ServiceContact.parse(text)
    assert (ssh_destination(contact.host), contact.service) == (destination, service)
    assert ServiceContact.parse(str(contact)) == contact
    job = JobContact.parse(f"{contact.host}/123")
    assert (str(job), job.job_id) == (f"{contact.host}/123/", 123)


@pytest.mark.parametrize(
    "rest", ["", "-oProxyCommand=id", "-l@hpc", "a b", "hpc:0", "hpc/~/x", "$(id)"]
)
def test_an_address_cannot_become_an_option_of_ssh(rest):
    with pytest.raises(GramError, match="write ssh://"):
        ServiceContact.parse(f"ssh://{rest}")


def test_a_time_out_is_not_taken_for_a_refusal():
    banner = "Authorized users only\n\n"
    assert isinstance(
        login_error("h", f"{banner}a@h: Permission denied (publickey).\n"), LoginRefused
    )
    assert isinstance(
        login_error("h", "Connection timed out during banner exchange"), ConnectionError
    )


@pytest.fixture
def settings_file(monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(Path.cwd()))
    monkeypatch.delenv("GRAMWAY_SITE", raising=False)
    Path("gramway").mkdir()
    return Path("gramway/settings.toml")


def test_settings_are_read_as_people_save_them(settings_file, monkeypatch):
    text = '\ufeffSite = " ssh://hpc "\r\n\r\n[Sites."ssh://hpc"]\r\n'
    text += "Flags = \"-A 'a b'\"\r\nidle-minutes = 2\r\n"
    settings_file.write_bytes(text.encode())
    assert user_settings().sites == {"ssh://hpc": SiteSettings(("-A", "a b"), idle_minutes=2)}
    assert default_site() == "ssh://hpc"
    monkeypatch.setenv("GRAMWAY_SITE", "other")
    assert default_site() == "other"


def test_a_section_that_lacks_the_scheme_of_an_ssh_site_gets_a_warning(settings_file, capfd):
    settings_file.write_text('[sites.hpc]\nflags = "-c 2"')
    assert default_flags(ServiceContact.parse("ssh://hpc")) is None
    assert 'write [sites."ssh://hpc"]' in capfd.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("site = ssh://hpc", "not valid TOML"),
        ('[sites.a]\nflag = "-c 2"', 'did you mean "flags"'),
        ('[sites.a]\nflags = ["-c"]', "takes a text"),
        ("[sites.a]\nidle_minutes = 0", "above 0"),
        ("sites = 3", "takes sections"),
        ("format = 2", "upgrade gramway"),
    ],
)
def test_an_error_in_the_settings_names_the_file_and_the_cure(settings_file, text, message):
    settings_file.write_text(text)
    with pytest.raises(GramError, match=f"settings.toml: .*{message}"):
        user_settings()


@pytest.mark.parametrize(
    ("pattern", "left_out"),
    [
        ("*.log", ["a.log", "b/.c.log"]),
        ("b", ["b/", "d/b/", "e/b"]),
        ("b/", ["b/", "d/b/"]),
        ("/b", ["b/"]),
        ("d/b", ["d/b/"]),
    ],
)
def test_exclusions_match_as_in_rsync(pattern, left_out):
    def is_left_out(path):
        return is_excluded(path.strip("/").split("/"), [pattern], is_folder=path.endswith("/"))

    assert list(filter(is_left_out, ["a.log", "b/", "b/.c.log", "d/b/", "e/b"])) == left_out
