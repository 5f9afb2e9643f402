"""Jobs that wait for other jobs."""

from pathlib import Path

from clients.jobs.handle import wait_for_end
from gatekeeper.ca import users
from gram.states import State
from support.gram import output_of, refusal
from support.processes import Pipe, eventually
from support.rsl import KEPT, q, sh


def after_jobs(name, *jobs):
    return f"({name}={' '.join(q(job.contact) for job in jobs)})"


def test_a_job_runs_a_program_made_by_its_dependency_even_after_a_site_restart(new_site):
    site, pipe = new_site(), Pipe("pipe")
    early = site.submit(sh("true"))
    wait_for_end(early)
    writer = site.submit(sh("read _ <pipe; printf '#!/bin/sh\\necho made' >made; chmod +x made"))
    rsl = (
        f"&(executable={q(Path('made').absolute())}){KEPT}{after_jobs('depends_on', early, writer)}"
    )
    reader = site.submit(rsl)
    eventually(lambda: reader.status().state is State.PENDING)
    assert reader.status().reason == "the job is waiting for its dependencies to end"
    site.kill()
    site.start()
    pipe.send()
    assert (wait_for_end(reader).exit_code, output_of(reader)) == (0, "made\n")


def test_a_failed_job_fails_the_jobs_with_depends_on_but_not_those_with_runs_after(site):
    pipe = Pipe("pipe")
    bad, good = site.submit(sh("read _ <pipe; exit 3")), site.submit(sh("true"))
    dependent = site.submit(sh("touch ran", after_jobs("depends_on", bad, good)))
    chained = site.submit(sh("touch ran", after_jobs("depends_on", dependent)))
    clean_up_job = site.submit(sh("true", after_jobs("runs_after", bad, dependent)))
    pipe.send()
    assert (
        wait_for_end(dependent).reason == f"the job depends on {bad.contact}, which exited with 3"
    )
    assert wait_for_end(chained).reason.endswith("which failed")
    assert wait_for_end(clean_up_job).state is State.DONE
    assert site.finish(sh("touch ran", after_jobs("depends_on", bad))).state is State.FAILED
    assert not Path("ran").exists()


def test_a_job_can_depend_only_on_existing_jobs_of_the_same_owner(new_site):
    site = new_site()
    users.add_user(site.settings, "bob", users.account_for(site.settings, "bob", None))
    bobs_job = site.submit(sh("true"), site.user("bob"))
    assert (
        "someone else's" in refusal(site.submit, sh("true", after_jobs("runs_after", bobs_job)))[1]
    )
    for contact, expected in [
        ("https://localhost:1/1/1/", "the job was not found"),
        ("4711", "no job of yours"),
        ("47", "not a job contact"),
    ]:
        assert expected in refusal(site.submit, sh("true", f"(depends_on={contact})"))[1]
