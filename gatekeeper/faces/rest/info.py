"""What a site says of itself. Schedulers are asked by managers, and seldom."""

import logging
import math
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

from twisted.internet.defer import Deferred, gatherResults

from adapters import registry
from adapters.service import FORK
from gatekeeper.auth.principal import Right
from gatekeeper.config.drains import refusal_reason
from gatekeeper.config.policy import ServicePolicy
from gatekeeper.config.settings import Settings
from gatekeeper.faces.rest.api import Call, dated
from gatekeeper.faces.rest.spec import SPEC
from gatekeeper.jobs.admission import placeholder_job
from gatekeeper.jobs.changes import Changes
from gatekeeper.jobs.guard import Guard
from gatekeeper.launcher.accounts import Account
from gatekeeper.managers.pool import Managers
from gatekeeper.net.reactor import Reactor, spawn
from gatekeeper.scheduling.slots import Slots
from gatekeeper.store.store import Store
from gram import VERSION
from gram.attributes import ATTRIBUTES, SCHEDULER_ATTRIBUTES
from gram.contacts import DEFAULT_SERVICE
from gram.errors import GramError
from gram.job_json import Json, format_iso_time
from gram.queues import Queue
from jobmanager.model.protocol import Described, Task
from rsl.tree import Literal, canonical

log = logging.getLogger(__name__)

_SLOW = "its scheduler is slow to answer; ask again"


@dataclass
class _Known:
    """For one account only, since a user can make a manager say anything."""

    described: Described | None = None
    measured_at: float = 0
    asked_at: float = -math.inf
    trouble: str = ""
    is_asking: bool = False


@dataclass
class InfoRoutes:
    reactor: Reactor
    settings: Settings
    guard: Guard
    managers: Managers
    slots: Slots
    store: Store
    _known: dict[tuple[str, str], _Known] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._news = Changes(self.reactor)

    async def describe(self, call: Call) -> None:
        async with self.guard.on_site(call.principal, Right.STATUS):
            call.exchange.answer(200, SPEC)

    async def site(self, call: Call) -> None:
        async with self.guard.on_site(call.principal, Right.FOLLOW):
            allowed = self.settings.confinement_of(call.principal.identity)
            fields = {
                "version": VERSION,
                "identity": call.principal.identity,
                "services": list(self.settings.services),
                "applications": list(self.settings.applications if allowed is None else allowed),
            }
            call.exchange.answer(200, fields, dated({}))

    async def info(self, call: Call) -> None:
        identity = call.principal.identity
        async with self.guard.on_account(call.principal) as account:
            asked = (self._service(call, account, name) for name in self.settings.services)
            services = await gatherResults(map(Deferred.fromCoroutine, asked), True)
        allowed = self.settings.confinement_of(identity)
        facts = {
            "version": VERSION,
            "services": services,
            "applications": [
                {"name": name, "service": each.service}
                for name, each in self.settings.applications.items()
                if allowed is None or name in allowed
            ],
        }
        call.exchange.answer(200, facts)

    async def _service(self, call: Call, account: Account, name: str) -> Json:
        site, key = self.settings, (name, account.name)
        service, known = site.services[name], self._known.setdefault(key, _Known())
        now = self.reactor.seconds()
        if not known.is_asking and not 0 <= now - known.asked_at < service.info_seconds:
            known.is_asking, known.asked_at = True, now
            spawn(self._ask(known, call.principal.identity, account, name))
        names = [name, DEFAULT_SERVICE] if name == site.default_service else [name]
        if known.is_asking and call.args.get("service", name).lower() in names:
            with suppress(ConnectionError):
                await self._news.next(key, call.args["seconds"], call.exchange.connection)
        described, policy = known.described or Described(), site.policies[name]
        kind = registry.BUILT_IN.get(service.adapter)
        limits = {"count": site.max_count, **(kind._ceilings if kind else {})}
        queues = (self._with_own_jobs(name, each) for each in _allowed(described.queues, policy))
        return {
            "name": name,
            "is_default": name == site.default_service,
            "scheduler": service.signature.partition("@")[0],
            "measured": format_iso_time(known.measured_at) if known.described else None,
            "trouble": known.trouble or (_SLOW if not known.described else None),
            "closed": refusal_reason(site, name, self.store.fault()),
            "attributes": _accepted(described, policy),
            "facts": {**site.facts, **service.facts},
            "queues": [_published(each, limits, policy.ceilings) for each in queues],
        }

    async def _ask(self, known: _Known, identity: str, account: Account, name: str) -> None:
        job, began_at = placeholder_job(self.settings, identity, account, name), time.time()
        try:
            async with self.managers.task(Task.DESCRIBE, job, "") as manager:
                if not isinstance(message := await manager.message(), Described):
                    raise ValueError("it gave no description")
            known.described, known.measured_at, known.trouble = message, began_at, ""
        except GramError as error:
            known.trouble = str(error)
        except (OSError, ValueError) as error:
            log.error("%s: cannot describe it for %s: %s", name, account.name, error)
            known.trouble = "it could not be described; tell the site's admin"
        finally:
            known.is_asking = False
            self._news.announce((name, account.name))

    def _with_own_jobs(self, name: str, queue: Queue) -> Queue:
        """Fork's slots are ours to count, and so are jobs that a scheduler has yet to hear of."""
        service = self.settings.services[name]
        running, waiting = self.slots.use_of(service)
        if service.adapter == FORK:
            total = self.settings.fork_slots
            free = max(0, total - running)
            return replace(queue, total_slots=total, free_slots=free, waiting_jobs=waiting)
        if queue.is_default and queue.waiting_jobs is not None:
            return replace(queue, waiting_jobs=queue.waiting_jobs + running + waiting)
        return queue


def _allowed(queues: tuple[Queue, ...], policy: ServicePolicy) -> list[Queue]:
    """The admin's choices and default beat the scheduler's."""
    rule = policy.rules.get("queue")
    choices = {each.lower() for each in rule.choices} if rule else set()
    if rule and not rule.is_allowed:
        return [each for each in queues if each.is_default]
    found = [each for each in queues if not (choices and each.name) or each.name.lower() in choices]
    default = (
        rule.default[0].text
        if rule and rule.default and isinstance(rule.default[0], Literal)
        else None
    )
    if any(each.name == default for each in found):
        return [replace(each, is_default=each.name == default) for each in found if each.name]
    return found


def _accepted(described: Described, policy: ServicePolicy) -> list[str]:
    honoured = set(map(canonical, described.honoured))
    names = (
        name
        for name in ATTRIBUTES
        if name not in SCHEDULER_ATTRIBUTES or canonical(name) in honoured
    )
    rules = policy.rules
    barred = {key for key, rule in rules.items() if not rule.is_allowed}
    return sorted(name for name in (*names, *policy.added) if canonical(name) not in barred)


def _published(queue: Queue, *ceilings: Mapping[str, float]) -> Json:
    figures = dict(vars(queue))
    own = {"count": figures.pop("max_count"), "max_wall_time": figures.pop("max_wall_time")}
    limits = {name: limit for name, limit in own.items() if limit is not None}
    for name, limit in (pair for each in ceilings for pair in each.items()):
        limits[name] = min(limit, limits.get(name, limit))
    return {**figures, "limits": limits}
