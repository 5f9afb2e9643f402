"""Clearing old jobs away in the background, with their folders and proxies."""

import logging
import sqlite3

from gatekeeper import controls
from gatekeeper.contact_ports import ContactPorts
from gatekeeper.effects import Effects
from gatekeeper.reactor import Reactor, pause
from gatekeeper.stored.store import Store
from jobmanager.job import Files

log = logging.getLogger(__name__)

_SHORTEST_ROUND_SECONDS, _LONGEST_ROUND_SECONDS = 1.0, 3600.0


async def expire_for_ever(
    reactor: Reactor, store: Store, effects: Effects, ports: ContactPorts, keep_seconds: float
) -> None:
    between = min(max(keep_seconds / 10, _SHORTEST_ROUND_SECONDS), _LONGEST_ROUND_SECONDS)
    while True:
        cutoff = reactor.seconds() - max(keep_seconds, _SHORTEST_ROUND_SECONDS)
        try:
            await store.forget(cutoff)
            for job_id in store.ended_before(cutoff):  # one at a time, to disturb nobody
                await store.change(job_id, controls.discard)
                await effects.until(job_id, lambda job: job.files is Files.GONE)
            await store.forget(cutoff)
            ports.close_unused()
        except sqlite3.Error as error:
            log.error("cannot clear old jobs: %s", error)
        await pause(reactor, between)
