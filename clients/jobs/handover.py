"""The hand-over of a job at an SSH site to its scheduler, after which this machine may be off."""

from clients.jobs import requests
from clients.jobs.handle import JobHandle, Wake
from gram.contacts import THIS_MACHINE, is_ssh
from gram.job_json import BEING_STOPPED, TO_BE_SENT, Json
from gram.job_rules import RULES
from gram.messages import Status
from gram.states import State
from rsl.tree import Request, canonical

_STAYS_ON = "this machine must be on and logged in"


def is_cluster(host: str) -> bool:
    """True for an SSH site whose jobs run on another machine."""
    return is_ssh(host) and host != THIS_MACHINE


def is_decided(status: Status) -> bool:
    """True if the scheduler has the job, or if there is a reason why it will not get it soon."""
    if status.reason.startswith(BEING_STOPPED):  # The caller must get the failure.
        return status.state.is_final
    if status.state in (State.UNSUBMITTED, State.STAGE_IN):
        return bool(status.held_before)
    is_being_sent = not status.scheduler_id and status.reason in ("", TO_BE_SENT)
    return status.state is not State.PENDING or not is_being_sent


def await_handover(job: JobHandle) -> None:
    """Wait until `is_decided` is true for an array, and for any job at an SSH site."""
    if is_ssh(job.contact.host) or job.fields.get("tasks"):
        for update in job.follow(Wake.STATE):
            if is_decided(update.status):
                return


def held_back_notice(fields: Json) -> str | None:
    """Return a sentence if the scheduler has no room for some tasks of an array."""
    if not (count := (fields.get("tasks") or {}).get("held_back")):
        return None
    condition = f", and {_STAYS_ON} to send them" if is_ssh(fields["job"]) else ""
    return (
        f"{count:,} tasks do not fit the scheduler's limits yet; they wait until others have ended"
        f"{condition}; with --pack N, each scheduler job takes N tasks"
    )


def needs_of_this_machine(status: Status, request: Request, service: str) -> list[str]:
    """Return a sentence for each thing that a job at an SSH site cannot do by itself."""
    if status.state.is_final:
        return []
    sends_files = any(requests.has(request, name) for name in ("filestageout", "filesyncout"))
    is_unsent = not (status.scheduler_id or status.held_before)
    unsent = f"the scheduler does not have the job yet ({status.reason})"
    needs = {
        f"{unsent}; {_STAYS_ON} to send it": is_unsent,
        f"the job's files go to their URLs through this machine; {_STAYS_ON} for that": sends_files,
        f"the login node has no scheduler; {_STAYS_ON} to enforce the time limit": (
            service.endswith("fork")
            and requests.has(request, "maxwalltime")
            and not requests.is_array(request)
        ),
    }
    sentences = [sentence for sentence, applies in needs.items() if applies]
    return [*sentences, *filter(None, [restarts_need_this_machine(request, service)])]


def restarts_need_this_machine(request: Request, service: str) -> str:
    """Return a sentence if a job at an SSH site has restarts or rules that its scheduler lacks."""
    names = [name for name in ("max_retries", "success_exit_code", *RULES) if _has(request, name)]
    if names and not requests.is_array(request):
        return f"this machine applies the job's {' and '.join(names)}; {_STAYS_ON} for that"
    if not _has(request, "checkpoint_exit_code"):
        return ""
    from adapters.registry import BUILT_IN

    adapter = BUILT_IN.get(service)
    if not (adapter and adapter._requeue_command):
        return f"the scheduler cannot requeue the job after a checkpoint; {_STAYS_ON} for that"
    if _has(request, "warning_signal") or _has(request, "script"):
        return ""
    return (
        "at its time limit, the job waits for this machine to start it again; --signal avoids that"
    )


def _has(request: Request, name: str) -> bool:
    return requests.has(request, canonical(name))
