"""Helpers that run `gramway check` and `gramway admin check` and read their results."""

from pathlib import Path

from support.clusters import section
from support.fakes import FakeAdapter
from support.processes import run


def verdicts(done):
    rows = (line.split(maxsplit=2) for line in done.stdout.splitlines() if line[0] != " ")
    return [tuple(row) for row in rows]


def assert_failed_step(done, step, message):
    """Assert that the check ended at the failed `step`, with the message and a hint or a cause."""
    *before, (verdict, title, text) = verdicts(done)
    assert (done.returncode, verdict, title, message in text) == (1, "FAIL", step, True), (
        done.stdout
    )
    assert "FAIL" not in (row[0] for row in before)
    assert "; " in text or " because " in text


def check(site, *arguments, prefix=(), **env):
    return site.command(*prefix, "gramway", "check", *arguments, env=env)


def admin_check(site, *arguments):
    return run("gramway", "admin", "check", site.folder, *arguments)


def ca_file(site, suffix):
    return next(site.settings.trust_folder.glob("*.0")).with_suffix(suffix)


def broken_scheduler(site):
    (fake_adapter := FakeAdapter(Path("puppet"))).on("poll", "echo cannot connect >&2; exit 1")
    with (site.folder / "gramway.toml").open("a") as file:
        file.write(section("it", adapter=str(fake_adapter.path)))
