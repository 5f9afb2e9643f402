"""The routes that describe the site. A manager queries each scheduler, and the result is cached."""

import logging
import math
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

from twisted.internet.defer import Deferred, gatherResults

from adapters import registry
from adapters.service import FORK, Service
from gatekeeper.auth.rights import Right
from gatekeeper.config.drains import refusal_reason
from gatekeeper.config.policy import AttributeRule, ServicePolicy
from gatekeeper.faces.rest.api import RouteRequest, with_date
from gatekeeper.faces.rest.info_formats import respond_with_info
from gatekeeper.faces.rest.paths import SPEC
from gatekeeper.jobs.admission import placeholder_job
from gatekeeper.jobs.service import JobService
from gatekeeper.launcher.accounts import Account
from gatekeeper.net.reactor import spawn
from gatekeeper.net.waiters import Waiters
from gatekeeper.scheduling.slots import Slots
from gram import VERSION
from gram.attributes import ATTRIBUTES, SCHEDULER_ATTRIBUTES
from gram.contacts import DEFAULT_SERVICE
from gram.errors import GramError
from gram.job_json import Json, format_iso_time
from gram.queues import Queue
from jobmanager.model.protocol import Action, ServiceDetails
from rsl.tree import Literal, canonical

log = logging.getLogger(__name__)

_SLOW = "the scheduler has not replied yet; try again"


@dataclass
class _CachedInfo:
    """A service's description. It is for one account only, since a user controls their manager."""

    described: ServiceDetails | None = None
    measured_at: float = 0
    queried_at: float = -math.inf
    error: str = ""
    is_querying: bool = False


@dataclass(frozen=True)
class InfoRoutes:
    """Each public method handles the operation of the same name."""

    jobs: JobService
    slots: Slots
    queries: Waiters  # the requests that wait for a query, by service and account
    _cache: dict[tuple[str, str], _CachedInfo] = field(default_factory=dict)

    async def describe(self, request: RouteRequest) -> None:
        async with self.jobs.guard.on_site(request.principal, Right.STATUS):
            request.exchange.respond(200, SPEC)

    async def site(self, request: RouteRequest) -> None:
        settings, caller = self.jobs.settings, request.principal.caller
        async with self.jobs.guard.on_site(request.principal, Right.ASK):
            allowed, accounts = settings.confinement_of(caller.identity), []
            with suppress(GramError):  # The owner of a job may no longer be mapped.
                accounts = self.jobs.guard.authorizer.accounts_of(caller)
            fields = {
                "version": VERSION,
                "identity": caller.identity,
                "groups": caller.groups or caller.fqans,
                "accounts": accounts,
                "services": list(settings.services),
                "applications": list(settings.applications if allowed is None else allowed),
            }
            request.exchange.respond(200, fields, with_date({}))

    async def info(self, request: RouteRequest) -> None:
        settings = self.jobs.settings
        async with self.jobs.guard.on_account(request.principal, Right.ASK) as account:
            queries = (self._service(request, account, name) for name in settings.services)
            services = await gatherResults(map(Deferred.fromCoroutine, queries), True)
        allowed = settings.confinement_of(request.principal.identity)
        applications = [
            {"name": name, "service": application.service}
            for name, application in settings.applications.items()
            if allowed is None or name in allowed
        ]
        fields = {"version": VERSION, "services": services, "applications": applications}
        respond_with_info(request.exchange, settings, fields)

    async def _service(self, request: RouteRequest, account: Account, name: str) -> Json:
        """Describe one service. If its cached description is old, start a query and wait for it."""
        settings, key, now = self.jobs.settings, (name, account.name), self.jobs.reactor.seconds()
        service, cached = settings.services[name], self._cache.setdefault(key, _CachedInfo())
        if not cached.is_querying and not 0 <= now - cached.queried_at < service.info_seconds:
            cached.is_querying, cached.queried_at = True, now
            spawn(self._query(cached, request.principal.identity, account, name))
        names = [name, DEFAULT_SERVICE] if name == settings.default_service else [name]
        if cached.is_querying and request.args.get("service", name).lower() in names:
            with suppress(ConnectionError):
                await self.queries.wait(key, request.args["seconds"], request.exchange.connection)
        described, policy = cached.described or ServiceDetails(), settings.policies[name]
        adapter = registry.BUILT_IN.get(service.adapter)
        limits = {"count": settings.max_count, **(adapter._ceilings if adapter else {})}
        queues = (self._with_own_jobs(name, queue) for queue in _allowed(described.queues, policy))
        return {
            "name": name,
            "is_default": name == settings.default_service,
            "scheduler": service.signature.partition("@")[0],
            "measured": format_iso_time(cached.measured_at) if cached.described else None,
            "trouble": cached.error or (_SLOW if not cached.described else None),
            "closed": refusal_reason(settings, name, self.jobs.store.maintenance.error()),
            "attributes": _accepted_attributes(described, service, policy),
            "images": list(service.container.images) if _may_run_containers(service) else [],
            "facts": {**settings.facts, **service.facts},
            "queues": [_queue_json(queue, limits, policy.ceilings) for queue in queues],
        }

    async def _query(self, cached: _CachedInfo, identity: str, account: Account, name: str) -> None:
        """Have a manager describe a service, and put the result or the error in the cache."""
        job, started_at = placeholder_job(self.jobs.settings, identity, account, name), time.time()
        try:
            async with self.jobs.managers.action(Action.DESCRIBE, job, "") as manager:
                message = await manager.message()
                if not isinstance(message, ServiceDetails):
                    raise ValueError("the manager sent no description")
            cached.described, cached.measured_at, cached.error = message, started_at, ""
        except GramError as error:
            cached.error = str(error)
        except (OSError, ValueError) as error:
            log.error("%s: cannot describe the service for %s: %s", name, account.name, error)
            cached.error = "the service could not be described; tell the site's admin"
        finally:
            cached.is_querying = False
            self.queries.notify((name, account.name))

    def _with_own_jobs(self, name: str, queue: Queue) -> Queue:
        """Add what only the gatekeeper knows: fork's slots, and the jobs not yet in a scheduler."""
        service, total = self.jobs.settings.services[name], self.jobs.settings.fork_slots
        running, waiting = self.slots.usage_of(service)
        if service.adapter == FORK:
            free = max(0, total - running)
            return replace(queue, total_slots=total, free_slots=free, waiting_jobs=waiting)
        if queue.is_default and queue.waiting_jobs is not None:
            return replace(queue, waiting_jobs=queue.waiting_jobs + running + waiting)
        return queue


def _allowed(queues: tuple[Queue, ...], policy: ServicePolicy) -> list[Queue]:
    """Return the queues that users may name. The admin's default overrides the scheduler's."""
    rule = policy.rules.get("queue", AttributeRule("queue"))
    if not rule.is_allowed:
        return [queue for queue in queues if queue.is_default]
    choices = {choice.lower() for choice in rule.choices}
    shown = [queue for queue in queues if not choices or queue.name.lower() in {"", *choices}]
    value = rule.default[0] if rule.default else None
    default = value.text if isinstance(value, Literal) else None
    if any(queue.name == default for queue in shown):
        return [replace(queue, is_default=queue.name == default) for queue in shown if queue.name]
    return shown


def _may_run_containers(service: Service) -> bool:
    """On a user's own cluster, a job may load a module that has the runtime."""
    return bool(service.container.runtime) or service.uses_own_login


def _accepted_attributes(
    described: ServiceDetails, service: Service, policy: ServicePolicy
) -> list[str]:
    """Return the attributes that the service's adapter supports and its policy allows."""
    supported = set(map(canonical, described.honoured))
    unsupported = {name for name in SCHEDULER_ATTRIBUTES if canonical(name) not in supported}
    unsupported |= set() if _may_run_containers(service) else {"container_image"}
    names = [name for name in ATTRIBUTES if name not in unsupported] + policy.added
    forbidden = {key for key, rule in policy.rules.items() if not rule.is_allowed}
    return sorted(name for name in names if canonical(name) not in forbidden)


def _queue_json(queue: Queue, *ceilings: Mapping[str, float]) -> Json:
    """Return a queue's fields, with the lowest of its own limits and the ceilings as `limits`."""
    fields = dict(vars(queue))
    own = {"count": fields.pop("max_count"), "max_wall_time": fields.pop("max_wall_time")}
    limits = {name: limit for name, limit in own.items() if limit is not None}
    for name, limit in (pair for table in ceilings for pair in table.items()):
        limits[name] = min(limit, limits.get(name, limit))
    return {**fields, "limits": limits}
