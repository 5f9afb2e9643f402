"""The user log: a job's events, in the format that `condor_wait` and users' scripts read."""

import os
import time
from datetime import datetime

from clients.jobs.https_job import HttpsJob, status_in
from clients.results.plan import OutputPlan
from gram.messages import Status
from gram.states import State
from gram.tasks import TaskState, TaskStatus, counts_in
from rsl.errors import printable


def log_submission(plan: OutputPlan, job: HttpsJob) -> None:
    accepted, counts = status_in(job.fields).history[0][1], counts_in(job.fields)
    for index in range(counts.total) if counts and plan.log else [None]:
        own, contact = plan if index is None else plan.for_task(index), job.contact.of_task(index)
        text = f"Job submitted from host: <{os.uname().nodename}>\n    {contact}"
        _append(own, _event(own, 0, accepted, text))


def log_end(plan: OutputPlan, job: HttpsJob) -> None:
    _log_end(plan, job.api.site.host, status_in(job.fields))


def log_task_end(plan: OutputPlan, job: HttpsJob, task: TaskStatus) -> None:
    """Log the end of a task. Its own times are not recorded, so the events have the present one."""
    state = State.FAILED if task.exit_code is None else State.DONE
    states = [state] if task.state is TaskState.NEVER_STARTED else [State.ACTIVE, state]
    history = tuple((step, time.time()) for step in states)
    _log_end(plan, job.api.site.host, Status(state, 0, task.reason, task.exit_code, history))


def _log_end(plan: OutputPlan, host: str, status: Status) -> None:
    ended, events = status.history[-1][1], ""
    if status.has_run:
        started = next((when for state, when in status.history if state is State.ACTIVE), ended)
        events = _event(plan, 1, started, f"Job executing on host: <{host}>")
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


def _event(plan: OutputPlan, kind: int, when: float, text: str) -> str:
    moment = datetime.fromtimestamp(when).astimezone()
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
