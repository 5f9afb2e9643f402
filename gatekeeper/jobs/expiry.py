"""The expiry of old jobs: they are deleted in the background, with their folders and proxies.

A job with results that nobody has fetched stays, unless the admin has set `keep_results_days`.
"""

import logging
import math
import sqlite3
import time
from contextlib import suppress
from functools import partial

from gatekeeper.jobs.contact_ports import ContactPorts
from gatekeeper.jobs.expiry_clock import ExpiryClock
from gatekeeper.jobs.orders import Edit, Orders
from gatekeeper.net.reactor import Reactor, pause
from gatekeeper.store.job_rows import NoSuchJob
from gram.job_json import format_iso_time
from gram.states import Hold
from jobmanager.model import controls
from jobmanager.model.job import Job
from jobmanager.model.record import Files

log = logging.getLogger(__name__)

_DAY_SECONDS = 86400
_SHORTEST_ROUND_SECONDS, _LONGEST_ROUND_SECONDS = 1.0, 3600.0
_NOTICE_SECONDS = 365 * _DAY_SECONDS  # how long a job's status reports deleted results


async def expire_old_jobs(reactor: Reactor, orders: Orders, ports: ContactPorts) -> None:
    """Delete old jobs at intervals, for as long as the gatekeeper runs."""
    settings, store = orders.settings, orders.store
    keep_seconds, results_seconds = (
        max(days * _DAY_SECONDS, _SHORTEST_ROUND_SECONDS) if days is not None else math.inf
        for days in (settings.keep_days, settings.keep_results_days)
    )
    interval = max(min(keep_seconds, results_seconds) / 10, _SHORTEST_ROUND_SECONDS)

    async def change_each(job_ids: list[int], edit: Edit) -> None:
        for job_id in job_ids:  # One at a time, so that other work is not slowed.
            with suppress(NoSuchJob):
                await store.change(job_id, edit)
                await orders.wait_until(job_id, lambda job: not job.needs_manager)

    async def delete_ended(cutoff: float, now: float) -> None:
        if count := await store.delete_expired(cutoff, now - _NOTICE_SECONDS):
            log.info("deleted %d job(s) that ended before %s", count, format_iso_time(cutoff))

    clock, last_round, is_behind = ExpiryClock(*store.expiry_clock()), reactor.seconds(), False
    while True:
        system_time, was_behind = time.time(), is_behind
        clock = clock.advanced(reactor.seconds() - last_round, system_time)
        if settings.ssh_address:  # Such a site is stopped for most of the time.
            clock = clock._replace(now=system_time)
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
            await delete_ended(cutoff, now)
            await change_each(store.held_since(cutoff), _release_clean_up_hold)
            await change_each(store.collected_before(cutoff), partial(_expire, cutoff))
            if settings.keep_results_days is not None:
                overdue = store.uncollected_since(now - results_seconds)
                await change_each(overdue, partial(_remove_results, now))
            await delete_ended(cutoff, now)
            ports.close_unused()
        except sqlite3.Error as error:
            log.error("cannot delete old jobs: %s", error)
        await pause(reactor, min(interval, _LONGEST_ROUND_SECONDS))


def _release_clean_up_hold(job: Job) -> Job:
    """Let the clean-up run, unless only the hold protects files that nobody has fetched."""
    if job.uncollected and not job.control.expects_fetch:
        return job
    return job.with_control(holds=job.control.holds & ~Hold.CLEAN_UP)


def _expire(cutoff: float, job: Job) -> Job:
    """Discard a job if it is still old enough. Its owner may have retried it since the query."""
    last_used = job.status.collected_at or job.status.ended_at or cutoff
    is_old = job.status.files is Files.KEPT and last_used < cutoff
    return controls.discard(job) if is_old and not job.uncollected else job


def _remove_results(now: float, job: Job) -> Job:
    """Discard a job's unfetched results, and record in its status that they were removed."""
    is_held = job.held_before and not job.control.expects_fetch
    if not job.uncollected or not (job.status.files is Files.KEPT or is_held):
        return job
    kinds = " and ".join(job.uncollected.words)
    log.info("job %d: removing its unfetched %s, as keep_results_days says", job.id, kinds)
    return controls.remove_results(now, job)
