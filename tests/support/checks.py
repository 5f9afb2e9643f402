"""Helpers that run `gramway check` and `gramway admin check` and read their results."""

from pathlib import Path

from support.clusters import section
from support.fakes import Puppet
from support.processes import run


def verdicts(done):
    rows = (line.split(maxsplit=2) for line in done.stdout.splitlines() if line[0] != " ")
    return [tuple(row) for row in rows]


def assert_fault(done, step, words):
    *before, (verdict, title, text) = verdicts(done)
    assert (done.returncode, verdict, title, words in text) == (1, "FAIL", step, True), done.stdout
    assert "FAIL" not in (each[0] for each in before)
    assert "; " in text or " because " in text


def check(site, *words, prefix=(), **env):
    return site.command(*prefix, "gramway", "check", *words, env=env)


def examine(site, *words):
    return run("gramway", "admin", "check", site.folder, *words)


def ca_file(site, suffix):
    return next(site.settings.trust_folder.glob("*.0")).with_suffix(suffix)


def broken_scheduler(site):
    (puppet := Puppet(Path("puppet"))).on("poll", "echo cannot connect >&2; exit 1")
    with (site.folder / "gramway.toml").open("a") as file:
        file.write(section("it", adapter=str(puppet.path)))
