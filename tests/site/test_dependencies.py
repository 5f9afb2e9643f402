"""Jobs that wait for other jobs."""

from pathlib import Path

from clients.jobs.handle import wait_for_end
from gatekeeper.ca import users
from gram.states import State
from support.gram import output_of, refusal
from support.processes import Pipe, eventually
from support.rsl import KEPT, q, sh


def after(name, *jobs):
    return f"({name}={' '.join(q(job.contact) for job in jobs)})"


def test_a_job_runs_what_its_forerunners_made_also_through_a_restart(new_site):
    site, pipe = new_site(), Pipe("pipe")
    early = site.submit(sh("true"))
    wait_for_end(early)
    maker = site.submit(sh("read _ <pipe; printf '#!/bin/sh\\necho made' >made; chmod +x made"))
    rsl = f"&(executable={q(Path('made').absolute())}){KEPT}{after('depends_on', early, maker)}"
    user = site.submit(rsl)
    eventually(lambda: user.status().state is State.PENDING)
    assert user.status().reason == "the job is waiting for its dependencies to end"
    site.kill()
    site.start()
    pipe.tell()
    assert (wait_for_end(user).exit_code, output_of(user)) == (0, "made\n")


def test_a_failure_ends_what_depends_on_it_but_not_what_only_runs_after(site):
    pipe = Pipe("pipe")
    bad, good = site.submit(sh("read _ <pipe; exit 3")), site.submit(sh("true"))
    dependent = site.submit(sh("touch ran", after("depends_on", bad, good)))
    chained = site.submit(sh("touch ran", after("depends_on", dependent)))
    tidier = site.submit(sh("true", after("runs_after", bad, dependent)))
    pipe.tell()
    assert (
        wait_for_end(dependent).reason == f"the job depends on {bad.contact}, which exited with 3"
    )
    assert wait_for_end(chained).reason.endswith("which failed")
    assert wait_for_end(tidier).state is State.DONE
    assert site.finish(sh("touch ran", after("depends_on", bad))).state is State.FAILED
    assert not Path("ran").exists()


def test_only_ones_own_jobs_can_be_waited_for(new_site):
    site = new_site()
    users.add_user(site.settings, "bob", users.account_for(site.settings, "bob", None))
    theirs = site.submit(sh("true"), site.user("bob"))
    assert "someone else's" in refusal(site.submit, sh("true", after("runs_after", theirs)))[1]
    for contact, words in [
        ("https://localhost:1/1/1/", "no such job"),
        ("4711", "no job of yours"),
        ("47", "not a job contact"),
    ]:
        assert words in refusal(site.submit, sh("true", f"(depends_on={contact})"))[1]
