"""The broker, which chooses a site and turns a request into exact values for that site."""

import json
from pathlib import Path

import pytest

from clients.jobs import site_session
from clients.transport import https_client
from gram.errors import Code, GramError
from gramway._cli.main import dispatch
from support.clusters import section
from support.fakes import FakeAdapter
from support.harness import Harness


@pytest.fixture(scope="module")
def grid(tmp_path_factory):
    """Serve two sites that accept each other's user, and yield the smaller one."""
    top = tmp_path_factory.mktemp("grid")

    def make_site(name, memory):
        facts = f'[environment]\nWHERE = "{name}"\n[facts]\nmemory = {memory}\ncpus = 32\n'
        return Harness(top / name, sections=facts)

    small, big = make_site("small", 40_000), make_site("big", 50_000)
    small.let_in(big), big.let_in(small)
    (top / "index").write_text(f"small {small.address}\nbig {big.address}\ndown localhost:1\n")
    small.indexed = {"GRAMWAY_INDEX": str(top / "index"), "GRAMWAY_SITE": ""}
    small.other = big
    with small, big:
        yield small
    small.check_log(), big.check_log()


def echo_rsl(more):
    return f'&(executable=/bin/sh)(arguments=-c "echo $WHERE $GRAMWAY_SIZE"){more}'


def test_the_first_alternative_that_fits_is_run_and_explained(grid):
    requirements = "(|(&(count=3)(free_slots<0))(&(count=2)(site!=small)))(opsys=LINUX)(memory>=10)"
    done = grid.gramway(
        "run", "--explain", "-f", "-", input=echo_rsl(requirements), env=grid.indexed
    )
    assert done.stdout == "big 2\nbig 2\n"
    lines = done.stderr.splitlines()
    assert (
        lines[0] == "big/jobmanager: chosen: count 2, load 6% with this job; with (min_memory=10)"
    )
    assert lines[1].startswith("down: ruled out: nothing listens at localhost:1")
    assert "small/jobmanager: ruled out: alternative 2: (site!=small) is not met" in done.stderr
    by_globusrun = grid.command("globusrun", "-o", echo_rsl(requirements), env=grid.indexed)
    assert by_globusrun.stdout == done.stdout


def test_if_no_site_fits_each_reason_is_printed_and_nothing_is_submitted(grid):
    done = grid.gramway("submit", "-x", "(memory>45000)(site=small)", "/bin/true", env=grid.indexed)
    assert (done.returncode, done.stdout) == (36, "")
    assert "small/jobmanager: (memory>45000) is not met, because its memory is 40000" in done.stderr
    assert "big/jobmanager: (site=small) is not met" in done.stderr


def test_a_named_site_is_the_only_candidate(grid):
    rsl = echo_rsl("(|(site=big)(count>=2))")
    env = {**grid.indexed, "GRAMWAY_SITE": grid.address}
    assert grid.gramway("run", "-f", "-", input=rsl, env=env).stdout == "small 2\nsmall 2\n"
    index = "--index", grid.indexed["GRAMWAY_INDEX"]
    assert grid.gramway("run", *index, "-f", "-", input=rsl).stdout == "big 1\n"


def test_the_broker_chooses_a_site_for_each_subjob(grid):
    subjobs = echo_rsl("(label=a)(site=big)"), echo_rsl("(label=b)(memory<45000)(count>1)(count<9)")
    rsl = "+" + "".join(f"({subjob})" for subjob in subjobs)
    done = grid.gramway("run", "--prefix", "-f", "-", input=rsl, env=grid.indexed)
    assert sorted(done.stdout.splitlines()) == ["a: big 1", "b: small 2", "b: small 2"]


def test_the_broker_prefers_a_batch_service_and_its_default_queue_if_the_job_fits(new_site):
    fake_adapter = FakeAdapter(Path("puppet"))
    queues = "name=long max_wall_time=900", "name=usual is_default=yes max_wall_time=60"
    fake_adapter.on("describe", "".join(f"echo {queue}\n" for queue in queues))
    fake_adapter.on("submit", 'echo "queue=$RSL_QUEUE" >>calls; echo 1')
    site = new_site(sections=section("it", adapter=str(fake_adapter.path)))
    Path("index").write_text(f"one {site.address}\n")
    for minutes, chosen in [("30", "usual"), ("90", "long")]:
        arguments = "submit", "--index", "index", "--explain", "--json", "-t", minutes, "/bin/true"
        done = site.gramway(*arguments)
        assert f"one/it queue {chosen}: chosen" in done.stderr
        request = site.https().get(f"/jobs/{json.loads(done.stdout)['id']}/request").json()["rsl"]
        assert ("(queue=long)" in request) == (chosen == "long")


def two_sites(new_site, **options):
    first, second = new_site(**options), new_site()
    second.let_in(first)
    Path("index").write_text(f"first {first.address}\nsecond {second.address}\n")
    return first, second


JOBS = {"rsl": "&(executable=/bin/true)", "submit file": "executable = /bin/true\nqueue\n"}


@pytest.mark.parametrize("kind", JOBS)
def test_a_job_that_one_site_refuses_is_submitted_to_the_next(new_site, kind):
    first, second = two_sites(new_site, settings_text="max_jobs = 1")
    first.submit("&(executable=/bin/true)(hold_state=stage-in)")
    done = first.gramway("submit", "--index", "index", "-f", "-", input=JOBS[kind])
    assert f"/{second.settings.port}/" in done.stdout
    assert "trying the next choice" in done.stderr


@pytest.mark.parametrize("kind", JOBS)
def test_a_job_that_may_have_been_accepted_is_not_submitted_to_another_site(
    new_site, monkeypatch, kind
):
    """The first site stores the job, and its reply never arrives."""
    first, second = two_sites(new_site)
    real = https_client.HttpsClient.submit

    def lose_reply(self, *arguments, **options):
        real(self, *arguments, **options)
        raise GramError(Code.CONNECTION_BROKE)

    monkeypatch.setattr(https_client.HttpsClient, "submit", lose_reply)
    monkeypatch.setattr(site_session, "with_retries", lambda request, *_: request())
    for name, value in (first.environment() | {"GRAMWAY_INDEX": "index"}).items():
        monkeypatch.setenv(name, value)
    Path("job").write_text(JOBS[kind])
    assert dispatch(["submit", "--index", "index", "-f", "job"]) == Code.MAYBE_SUBMITTED
    counts = [
        len(json.loads(first.gramway("jobs", "--json", "-r", site.address).stdout))
        for site in (first, second)
    ]
    assert counts == [1, 0]


def test_requirements_are_checked_against_a_named_site(grid):
    assert grid.gramway("run", "-x", "(opsys=linux)", "/bin/echo", "ok").stdout == "ok\n"
    assert "(arch=vax) is not met" in grid.gramway("run", "-x", "(arch=vax)", "/bin/true").stderr
    assert "unknown attribute" in grid.gramway("run", "-x", "(cuont=1)", "/bin/true").stderr


def test_the_broker_never_chooses_fork_for_a_job_that_names_a_queue(grid):
    assert (
        "it has no queues" in grid.gramway("run", "-q", "x", "/bin/true", env=grid.indexed).stderr
    )


def test_jobs_are_found_at_all_of_an_index_s_sites(grid):
    def command(*arguments):
        return grid.gramway(*arguments, env=grid.indexed)

    held = [
        command("submit", "--hold", "start", "-x", f"(site={name})", "/bin/true").stdout.strip()
        for name in ("small", "big")
    ]
    assert [job["job"] for job in json.loads(command("jobs", "--json", "-n", "2").stdout)] == held[
        ::-1
    ]
    assert command("release", held[1].split("/")[4][:8]).returncode == 0
    assert command("wait", held[1]).returncode == command("cancel", "--all").returncode == 0
    assert command("wait", held[0]).returncode == 8
