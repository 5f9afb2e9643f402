"""The actions that query a scheduler: for all of an account's jobs at once, and for its queues."""

from dataclasses import replace
from pathlib import Path

from adapters.base import Adapter, Phase, Sighting
from adapters.commands import Command
from adapters.errors import Unavailable
from adapters.tags import SubmittedJob
from gram.errors import Code, GramError
from jobmanager.link import Link
from jobmanager.model.protocol import Observation, Outcome, ServiceDetails, plain_text
from jobmanager.workspace.host import JobHost

WAITING_IN = "it is waiting in"  # `gramway adapter check` looks for this text


def poll_scheduler(link: Link, *, jobs: list[tuple[str, str, str, str]]) -> None:
    """Report the jobs whose phase or reason has changed.

    Each item of `jobs` has a job's scheduler id, its folder, and its stored phase and reason.
    """
    submitted = [SubmittedJob(job_id, Path(folder)) for job_id, folder, _, _ in jobs]
    try:
        scheduler = JobHost(link.assignment).scheduler
        sightings = scheduler.poll(submitted)
    except Unavailable as error:
        link.send(Outcome(Code.NOT_NOW, str(error)))
        return
    for index, (_, _, phase, reason) in enumerate(jobs):
        sighting = with_readable_reason(sightings[submitted[index]], scheduler.adapter)
        has_changed = (sighting.phase, sighting.reason) != (phase, reason)
        if has_changed and sighting.phase is not Phase.UNCHANGED:
            link.send(Observation(index, sighting=sighting))
    link.send(Outcome())


def describe_service(link: Link) -> None:
    """Report the service's queues, and the attributes that it supports."""
    try:
        scheduler = JobHost(link.assignment).scheduler
        queues, attributes = scheduler.queues(), scheduler.supported_attributes()
    except Unavailable as error:
        raise GramError(Code.NOT_NOW, f"the scheduler cannot be queried: {error}") from None
    if not link.job.is_batch:  # Fork on this host checks this attribute. Fork by SSH does not.
        attributes.append("min_memory")
    if len(queues) == 1:
        queues = [replace(queues[0], is_default=True)]
    link.send(Outcome())
    link.send(ServiceDetails(tuple(queues), tuple(attributes)))


def find_home(link: Link) -> None:
    """Report the account's home folder on the service's SSH host."""
    host = JobHost(link.assignment)
    assert host.ssh
    try:
        reply = host.ssh.run(Command(["printenv", "HOME"]), host.service.command_seconds)
    except Unavailable as error:
        raise GramError(Code.NOT_NOW, str(error)) from None
    link.send(Outcome())
    link.send(ServiceDetails(home=reply.stdout.removesuffix("\n")))


def with_readable_reason(sighting: Sighting, adapter: Adapter) -> Sighting:
    """Return the sighting with its reason in the words that the job's owner will read."""
    summary = {
        Phase.PENDING: f"{WAITING_IN} {adapter.title}",
        Phase.SUSPENDED: f"the job is suspended in {adapter.title}",
        Phase.FAILED: f"{adapter.title} ended the job",
        Phase.STUCK: f"{adapter.title} will not run the job any further",
    }.get(sighting.phase)
    reason = ": ".join(filter(None, [summary, sighting.reason])) if summary else ""
    return replace(sighting, reason=plain_text(reason))
