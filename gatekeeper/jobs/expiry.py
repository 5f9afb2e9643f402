"""Clearing old jobs away in the background, with their folders and proxies.

A job with results that nobody has fetched stays, unless the admin has set `keep_results_days`.
"""

import logging
import math
import sqlite3
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from gatekeeper.config.settings import Settings
from gatekeeper.jobs.contact_ports import ContactPorts
from gatekeeper.jobs.effects import Effects
from gatekeeper.jobs.expiry_clock import ExpiryClock
from gatekeeper.net.reactor import Reactor, pause
from gatekeeper.store.job_rows import NoSuchJob
from gatekeeper.store.store import Store
from gram.job_json import format_iso_time
from gram.states import Hold
from jobmanager.model import controls
from jobmanager.model.job import Job
from jobmanager.model.record import Files

log = logging.getLogger(__name__)

_DAY_SECONDS = 86400
_SHORTEST_ROUND_SECONDS, _LONGEST_ROUND_SECONDS = 1.0, 3600.0
_NOTICE_SECONDS = 365 * _DAY_SECONDS  # for which a job's status tells that its results have gone


async def expire_for_ever(
    reactor: Reactor, settings: Settings, store: Store, effects: Effects, ports: ContactPorts
) -> None:
    keep_seconds, results_seconds = (
        max(days * _DAY_SECONDS, _SHORTEST_ROUND_SECONDS) if days is not None else math.inf
        for days in (settings.keep_days, settings.keep_results_days)
    )
    between = max(min(keep_seconds, results_seconds) / 10, _SHORTEST_ROUND_SECONDS)

    async def change_each(job_ids: list[int], edit: Callable[[Job], Job]) -> None:
        for job_id in job_ids:  # one at a time, to disturb nobody
            with suppress(NoSuchJob):
                await store.change(job_id, edit)
                await effects.until(job_id, lambda job: not job.needs_manager)

    async def forget(cutoff: float, now: float) -> None:
        if count := await store.forget(cutoff, now - _NOTICE_SECONDS):
            log.info("deleted %d job(s) that ended before %s", count, format_iso_time(cutoff))

    clock, last_round, is_behind = ExpiryClock(*store.expiry_clock()), reactor.seconds(), False
    while True:
        system_time, was_behind = time.time(), is_behind
        clock = clock.advanced(reactor.seconds() - last_round, system_time)
        now, last_round, is_behind = clock.now, reactor.seconds(), clock.now < system_time
        if is_behind and not was_behind:
            log.warning(
                "the clock has jumped by %.1f days, or the site was stopped for that long; "
                "that time counts towards the expiry of jobs once the site has run for a day",
                (system_time - now) / _DAY_SECONDS,
            )
        cutoff = now - keep_seconds
        try:
            await store.set_expiry_clock(*clock)
            await forget(cutoff, now)
            await change_each(store.held_since(cutoff), _lift_last_hold)
            await change_each(store.collected_before(cutoff), partial(_expire, cutoff))
            if settings.keep_results_days is not None:
                overdue = store.uncollected_since(now - results_seconds)
                await change_each(overdue, partial(_remove_results, now))
            await forget(cutoff, now)
            ports.close_unused()
        except sqlite3.Error as error:
            log.error("cannot clear old jobs: %s", error)
        await pause(reactor, min(between, _LONGEST_ROUND_SECONDS))


def _lift_last_hold(job: Job) -> Job:
    """Let the clean-up run, unless the hold is all that keeps files which nobody has fetched."""
    if job.uncollected and not job.control.expects_fetch:
        return job
    return job.with_control(holds=job.control.holds & ~Hold.CLEAN_UP)


def _expire(cutoff: float, job: Job) -> Job:
    """The job is looked at again, since its owner may have had it retried meanwhile."""
    is_old = (
        job.status.files is Files.KEPT
        and (job.status.collected_at or job.status.ended_at or cutoff) < cutoff
    )
    return controls.discard(job) if is_old and not job.uncollected else job


def _remove_results(now: float, job: Job) -> Job:
    is_settled = job.status.files is Files.KEPT or (
        job.held_before and not job.control.expects_fetch
    )
    if not (is_settled and job.uncollected):
        return job
    kinds = " and ".join(job.uncollected.words)
    log.info("job %d: removing its unfetched %s, as keep_results_days says", job.id, kinds)
    return controls.discard(job).with_status(removed=job.uncollected, removed_at=now)
