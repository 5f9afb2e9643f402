"""Programs that a site runs by name, and identities that may run nothing else."""

from pathlib import Path

import pytest

import gramway
from gatekeeper.ca import users
from gatekeeper.config import settings_file
from gatekeeper.errors import SiteError
from gram.states import Signal
from support.gram import refusal
from support.harness import Harness
from support.rsl import KEPT, q

SECTIONS = r"""
[applications.Greet]
executable = "/bin/sh"
setup = ["GREETING=hello", "export GREETING"]
arguments = ['-c', 'echo \$GREETING; pwd; ls', 'cat in >out']
attributes = ["count"]
progress = ['(?P<percent>\d+)% done']
defaults = { count = 1 }
ceilings = { count = 2 }

[applications.other]
executable = "/bin/true"
"""
GREET = f"&(application=greet)(arguments=-c {q('echo $GREETING; pwd; ls')})"


@pytest.fixture(scope="module")
def app_site(tmp_path_factory):
    site = Harness(tmp_path_factory.mktemp("site"), sections=SECTIONS)
    users.add_user(site.settings, "guest", None)
    with (site.folder / "gramway.toml").open("a") as file:
        file.write(f'[confined]\n"{site.user("guest").identity}" = ["greet"]\n')
    with site:
        yield site
    site.check_log()


def test_a_user_runs_an_application_by_its_name(app_site):
    with app_site.connect() as client:
        assert client.applications == ("greet", "other")
        script = r"echo $GREETING; printf '10%% done\r75%% done\r' >&2"
        job = client.submit(application="GREET", arguments=["-c", script])
        assert (job.wait().progress, job.output()) == ({"percent": "75"}, b"hello\n")
        assert "greet" in refusal(client.submit, application="gret")[1]
        assert "at most 2" in refusal(client.submit, application="greet", count=3)[1]
        assert "remove it" in refusal(client.submit, application="greet", executable="/bin/ls")[1]
    assert (
        app_site.gramway("run", "--app", "greet", "--", "-c", "echo $GREETING").stdout == "hello\n"
    )


def test_a_confined_identity_runs_its_application_in_a_fresh_directory(app_site):
    with app_site.connect("guest") as client:
        assert client.applications == ("greet",)
        (job := client.submit(GREET)).wait()
    greeting, directory = job.output().decode().split()
    assert (greeting, Path(directory).parent) == ("hello", app_site.home / "gramway-jobs")
    Path("in").write_text("text")
    flags = "--app", "greet", "--in", "in", "--out", "out", "--", "-c", "cat in >out"
    app_site.gramway("run", *flags, user="guest", check=True)
    assert Path("out").read_text() == "text"


@pytest.mark.parametrize(
    "rsl",
    [
        "&(executable=/bin/true)",
        "&(application=other)",
        "&(application=greet)(arguments=-c id)",
        *(
            GREET + more
            for more in (
                "(executable=/bin/true)",
                "(environment=(A b))",
                "(library_path=/tmp)",
                "(directory=/tmp)",
                "(queue=any)",
                "(stdin=/etc/passwd)",
                "(stdin=file:/etc/passwd)",
                "(stdout=../out)",
                "(stderr=~/out)",
                "(&(stdout=$(HOME)/out))",
                "(file_stage_in=(file:/etc/passwd in))",
                "(file_stage_out=(/etc/passwd https://localhost:1/x))",
                "(stdin=sftp://localhost:1/etc/passwd)",
                "(file_stage_in=(x-gass-cache://https://h:1/2/3/stdout in))",
                "(file_sync_out=(../* https://localhost:1/x))",
            )
        ),
    ],
)
def test_any_other_request_of_a_confined_identity_is_refused_on_both_faces(app_site, rsl):
    with app_site.connect("guest") as client:
        code, _ = refusal(client.submit, rsl)
    assert code == refusal(app_site.submit, rsl, app_site.user("guest"))[0]
    assert code == 162 or "-c id" in rsl


def test_a_confined_identity_cannot_stage_from_the_site_s_own_host(app_site):
    request = GREET + "(file_stage_in=(http://127.0.0.1:1/x x))"
    assert "site's own host" in refusal(app_site.submit, request, app_site.user("guest"))[1]
    by_name = request.replace("127.0.0.1", "localhost")
    assert "site's own host" in app_site.finish(by_name, user=app_site.user("guest")).reason


def test_a_confined_identity_cannot_escape_by_changing_its_job_after_submission(app_site):
    guest, outside = app_site.user("guest"), Path("out").absolute()
    job = app_site.submit(GREET + KEPT + "(hold_state=start)", guest)
    assert refusal(job.signal, Signal.STDIO_UPDATE, f"&(stdout={outside})")[0] == 162
    assert refusal(app_site.submit, f"&(restart={job.contact})(stdout={outside})", guest)[0] == 162
    assert refusal(app_site.submit, f"&(restart={job.contact})(environment=(A b))", guest)
    with app_site.connect("guest") as client:
        handle = client.job(str(job.contact))
        assert refusal(handle.add_output, "/etc/passwd", "https://localhost:1/x")[0] == 162
        assert refusal(handle.add_output, "out", outside.as_uri())[0] == 162
        assert refusal(handle.ls, "..")[0] == refusal(handle.set_priority, 9)[0] == 162
        handle.release()
        assert handle.wait().state is gramway.State.DONE
    assert not outside.exists()


def test_a_confined_identity_cannot_escape_through_the_helper_job_of_a_clean(app_site):
    script = "bad=0; globus-gass-cache -cleanup-url x-gass-cache://none/stdout "
    rsl = f"&(executable=globus-sh-exec)(arguments=-exec {q(script)})"
    job = app_site.submit(rsl, app_site.user("guest"))
    assert refusal(job.signal, Signal.STDIO_UPDATE, "&(stdout=.profile)")[0] == 162
    with app_site.connect("guest") as client:
        assert refusal(client.job(str(job.contact)).ls)[0] == 162


def test_a_confined_identity_that_is_not_mapped_causes_a_warning(new_site):
    site = new_site(sections='[confined]\n"/O=Typo/CN=Ada" = []')
    assert "cn=ada, who is not in the grid-mapfile" in site.log.read_text().lower()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[applications.a]\nservice='fork'", "no executable"),
        ("[applications.a]\nexecutable='a'", "full path"),
        ("[applications.a]\nexecutable='/a'\nservice='slurm'", "no service"),
        ("[applications.a]\nexecutable='/a'\narguments=['(']", "not a valid regular expression"),
        ("[applications.a]\nexecutable='/a'\nprogress=['x']", "named group"),
        ("[applications.a]\nexecutable='/a'\nattributes=['Environment']", "escape the confinement"),
        ("[applications.a]\nexecutable='/a'\nsetpu=''", 'did you mean "setup"'),
        ("[confined]\n'/CN=A'=['b']", "unknown application"),
        ("[confined]\nada=[]", "/O=Example"),
    ],
)
def test_an_invalid_application_or_confinement_setting_is_explained(text, expected):
    Path("gramway.toml").write_text(f"format = 1\n{text}")
    with pytest.raises(SiteError, match=expected):
        settings_file.load(Path.cwd())
