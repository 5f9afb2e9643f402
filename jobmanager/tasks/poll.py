"""A poll: asking a scheduler about all of an account's jobs at once."""

from dataclasses import replace
from pathlib import Path

from adapters.base import Adapter, Phase, Sighting
from adapters.errors import Unavailable
from adapters.tags import SubmittedJob
from gram.errors import Code
from jobmanager.link import Link
from jobmanager.model.protocol import Outcome, Seen, plain_text
from jobmanager.workspace.host import Host

WAITING_IN = "it is waiting in"  # `gramway adapter check` looks for this text


def survey(link: Link, *, jobs: list[tuple[str, str, str, str]]) -> None:
    """Each job is its scheduler's id, its folder, and the phase and reason that are stored."""
    submitted = [SubmittedJob(job_id, Path(folder)) for job_id, folder, _, _ in jobs]
    try:
        scheduler = Host(link.assignment).scheduler
        seen = scheduler.poll(submitted)
    except Unavailable as error:
        link.send(Outcome(Code.NOT_NOW, str(error)))
        return
    for index, (_, _, phase, reason) in enumerate(jobs):
        sighting = worded(seen[submitted[index]], scheduler.adapter)
        is_news = (sighting.phase, sighting.reason) != (phase, reason)
        if is_news and sighting.phase is not Phase.UNCHANGED:
            link.send(Seen(index, sighting=sighting))
    link.send(Outcome())


def worded(sighting: Sighting, adapter: Adapter) -> Sighting:
    """With its reason as the job's owner will read it."""
    what = {
        Phase.PENDING: f"{WAITING_IN} {adapter.title}",
        Phase.SUSPENDED: f"it is suspended in {adapter.title}",
        Phase.FAILED: f"{adapter.title} ended it",
        Phase.STUCK: f"{adapter.title} will not run it any further",
    }.get(sighting.phase)
    reason = ": ".join(filter(None, [what, sighting.reason])) if what else ""
    return replace(sighting, reason=plain_text(reason))
