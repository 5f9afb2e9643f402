"""Asking a service's scheduler, and its host, what they have."""

from dataclasses import replace

from adapters.errors import Unavailable
from gram.errors import Code, GramError
from jobmanager.link import Link
from jobmanager.model.protocol import Described, Outcome
from jobmanager.workspace.host import Host


def describe_service(link: Link) -> None:
    try:
        scheduler = Host(link.assignment).scheduler
        queues, honoured = scheduler.queues(), scheduler.honoured()
    except Unavailable as error:
        raise GramError(Code.NOT_NOW, f"its scheduler cannot be asked: {error}") from None
    if not link.job.is_batch:  # fork here, unlike fork by SSH, checks it
        honoured.append("min_memory")
    if len(queues) == 1:
        queues = [replace(queues[0], is_default=True)]
    link.send(Outcome())
    link.send(Described(tuple(queues), tuple(honoured)))
