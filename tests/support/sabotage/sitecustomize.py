"""Python imports this into a test site's processes, so that they can be made to misbehave.

The plan is a JSON file that a test writes. With `point`, the process named by `watch` counts
the moments just before and just after a step is stored, and at that one kills the `victims`.
With `say`, a manager whose request holds "rogue" sends those bytes instead of doing its work.
With `before_storing_id`, the first manager to have submitted its job makes that file and dies.
With `die`, every manager dies "at once", or "moving": after it has reported a transfer's progress.
With `abandon_before`, the job of a multi-request is abandoned just before it has that event.
"""

import json
import os
import signal
import sys
from pathlib import Path

import psutil

PLAN = Path(os.environ["SABOTAGE_PLAN"])


def read_plan():
    try:
        return json.loads(PLAN.read_text())
    except (OSError, ValueError):
        return {}


def pass_a_point(watch):
    if (plan := read_plan()).get("watch") != watch:
        return
    with PLAN.with_suffix(".count").open("ab", buffering=0) as count:
        count.write(b".")
        if count.tell() != plan["point"]:
            return
    if watch == "manager" and "gatekeeper" in plan["victims"]:
        for sibling in psutil.Process().parent().children():
            if "gatekeeper" in (sibling.as_dict(["cmdline"])["cmdline"] or ()):  # or a zombie
                sibling.kill()
    if watch in plan["victims"]:
        os.kill(os.getpid(), signal.SIGKILL)


def die_before_storing_id(job):
    plan = read_plan()
    if (marker := plan.get("before_storing_id")) and not Path(marker).exists():
        Path(marker).touch()
        if plan.get("lose_answer"):
            Path(job.spec.folder, "submitted").unlink(missing_ok=True)
        os.kill(os.getpid(), signal.SIGKILL)


def die_if_planned(when):
    if read_plan().get("die") == when:
        os.kill(os.getpid(), signal.SIGKILL)


def sabotage_managers():
    from jobmanager.link import Link
    from jobmanager.manager import Manager

    report, run = Link.report, Manager.run

    def watched_report(link, message):
        if message.scheduler_id:
            die_before_storing_id(link.job)
        pass_a_point("manager")
        report(link, message)
        pass_a_point("manager")
        if message.moved and not message.events:
            die_if_planned("moving")

    def rogue_run(manager):
        die_if_planned("at once")
        link = manager._link
        if "rogue" not in link.assignment.rsl or not (data := read_plan().get("say")):
            return run(manager)
        link.send_bytes(bytes.fromhex(data))
        while True:
            link.wait([])

    Link.report, Manager.run = watched_report, rogue_run


def sabotage_gatekeeper():
    from gatekeeper.store.store import Store
    from jobmanager.model.lifecycle import Event
    from jobmanager.model.record import Files
    from jobmanager.model.reports import Report

    notify, apply = Store._notify_observers, Store.apply

    def watched_notify(store, job):
        pass_a_point("gatekeeper")
        notify(store, job)

    async def racing_apply(store, job_id, report, **options):
        if store.job(job_id).is_group and read_plan().get("abandon_before") in report.events:
            await store.change(
                job_id, lambda job: job.with_failure(9, "the site's admin cancelled it")
            )
            await apply(store, job_id, Report(events=(Event.FAILED,), files=Files.GONE))
        return await apply(store, job_id, report, **options)

    Store._notify_observers, Store.apply = watched_notify, racing_apply


if "serve" in sys.orig_argv:
    sabotage_managers()
elif "gatekeeper" in sys.orig_argv:
    sabotage_gatekeeper()
