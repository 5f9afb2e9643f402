"""The user log: a job's events, in the format that `condor_wait` and users' scripts read."""

import os
from datetime import datetime

from clients.jobs.https_job import HttpsJob, status_in
from clients.results.plan import OutputPlan
from gram.states import State
from rsl.errors import printable


def log_submission(plan: OutputPlan, job: HttpsJob) -> None:
    accepted = status_in(job.fields).history[0][1]
    text = f"Job submitted from host: <{os.uname().nodename}>\n    {job.contact}"
    _append(plan, _event(plan, 0, accepted, text))


def log_end(plan: OutputPlan, job: HttpsJob) -> None:
    status, events = status_in(job.fields), ""
    ended = status.history[-1][1]
    if status.has_run:
        started = next((time for state, time in status.history if state is State.ACTIVE), ended)
        events = _event(plan, 1, started, f"Job executing on host: <{job.api.site.host}>")
    if status.state is State.DONE:
        usages = (
            f"\t\tUsr {_duration(seconds)}, Sys {_duration(0)}  -  {span} {side} Usage"
            for span in ("Run", "Total")
            for side, seconds in [("Remote", status.usage.cpu_seconds or 0), ("Local", 0)]
        )
        outcome = f"\t(1) Normal termination (return value {status.exit_code})"
        events += _event(plan, 5, ended, "\n".join(["Job terminated.", outcome, *usages]))
    else:
        events += _event(plan, 9, ended, f"Job was aborted.\n\t{printable(status.reason)}")
    _append(plan, events)


def _event(plan: OutputPlan, kind: int, time: float, text: str) -> str:
    moment = datetime.fromtimestamp(time).astimezone()
    job = f"{plan.cluster:03}.{plan.process:03}.000"
    return f"{kind:03} ({job}) {moment:%Y-%m-%d %H:%M:%S} {text}\n...\n"


def _duration(seconds: float) -> str:
    total = round(seconds)
    return f"{total // 86400} {total // 3600 % 24:02}:{total // 60 % 60:02}:{total % 60:02}"


def _append(plan: OutputPlan, text: str) -> None:
    """Append to the log in a single write, because many jobs may share the file."""
    if plan.log:
        with open(plan.log, "ab", buffering=0) as file:
            file.write(os.fsencode(text))
