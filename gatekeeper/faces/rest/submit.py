"""The routes that delegate proxies and submit jobs."""

from dataclasses import dataclass, field, replace
from itertools import starmap
from weakref import WeakValueDictionary

from twisted.internet.defer import DeferredLock, gatherResults

from adapters.units import batches
from gatekeeper.auth.delegations import Delegations, kind_of
from gatekeeper.auth.principal import Principal
from gatekeeper.auth.rights import Right
from gatekeeper.faces.rest.api import RouteRequest, error_json
from gatekeeper.jobs.service import JobService
from gatekeeper.net.reactor import start_in_turns
from gram.contacts import DEFAULT_SERVICE
from gram.errors import Code, GramError
from gram.job_json import Json, format_iso_time
from gsi.credential import Credential
from jobmanager.model.job import Job

_COMMITTED_TOGETHER = 50  # how many jobs of a batch are stored at the same time


@dataclass(frozen=True)
class SubmitRoutes:
    """Each public method handles the operation of the same name."""

    jobs: JobService
    delegations: Delegations
    # One identity's batches take turns, so that more connections give it no more of the reactor.
    _locks: WeakValueDictionary[str, DeferredLock] = field(default_factory=WeakValueDictionary)

    async def offer(self, request: RouteRequest) -> None:
        async with self.jobs.guard.on_site(request.principal, Right.SUBMIT):
            name, pem = await self.delegations.offer(request.principal)
        request.exchange.respond(201, {"offer": name, "request": pem})

    async def delegate(self, request: RouteRequest) -> None:
        async with self.jobs.guard.on_account(request.principal, Right.SUBMIT) as account:
            proxy = await self._accept(request)
            self.delegations.hold(request.principal, account.name, proxy)
        expires = format_iso_time(proxy.expires.timestamp())
        request.exchange.respond(200, {"proxy": kind_of(proxy), "expires": expires})

    async def renew(self, request: RouteRequest) -> Job:
        return await self.jobs.renew(*request.target, lambda: self._accept(request))

    async def renew_storage_token(self, request: RouteRequest) -> Job:
        return await self.jobs.renew_storage_token(*request.target, request.args["storage_token"])

    async def _accept(self, request: RouteRequest) -> Credential:
        return self.delegations.accept(
            request.principal, request.args["offer"], request.args["certificate"]
        )

    async def submit(self, request: RouteRequest) -> None:
        (principal,) = await self._with_proxies(request.principal, [request.args])
        response = await self._submit(principal, request.args)
        request.exchange.respond(200 if "dry_run" in response else 201, response)

    async def submit_many(self, request: RouteRequest) -> None:
        async def result(principal: Principal, fields: Json) -> Json:
            # Each job has its own line in the audit log.
            entry = replace(principal.audit_entry, action="submit")
            try:
                return await self._submit(replace(principal, audit_entry=entry), fields)
            except GramError as error:
                return error_json(error)

        jobs, results = request.args["jobs"], []
        pairs = list(zip(await self._with_proxies(request.principal, jobs), jobs, strict=True))
        lock = self._locks.setdefault(request.principal.identity, DeferredLock())
        for batch in batches(pairs, _COMMITTED_TOGETHER):
            async with lock:
                started = await start_in_turns(self.jobs.reactor, starmap(result, batch))
            results += await gatherResults(started)
        request.exchange.respond(200, {"results": results})

    async def _with_proxies(self, principal: Principal, jobs: list[Json]) -> list[Principal]:
        """Return the principal with each job's account and proxy, or else refuse them all."""
        keys = [(fields.get("account"), fields.get("proxy")) for fields in jobs]
        principals = {}
        for key, fields in zip(keys, jobs, strict=True):
            if key not in principals:
                asking = replace(principal, account=key[0])
                account = await self.jobs.guard.account_for(asking, Right.SUBMIT)
                self.jobs.settings.service_named(fields.get("service", DEFAULT_SERVICE))
                # A proxy needs a login with a certificate, and an SSH site has no use for one.
                proxy = None
                if principal.peer and not self.jobs.settings.ssh_address:
                    proxy = self.delegations.take(principal, account.name, key[1])
                principals[key] = replace(principal, account=account.name, credential=proxy)
        return [principals[key] for key in keys]

    async def _submit(self, principal: Principal, fields: Json) -> Json:
        service, key = fields.get("service", DEFAULT_SERVICE), fields.get("submission_id")
        if token := fields.get("storage_token"):
            principal = replace(principal, storage_token=token)
        try:
            job = await self.jobs.submit(principal, service, fields["rsl"], key)
        except GramError as error:
            if error.code == Code.DRY_RUN:
                return {"dry_run": True}
            raise
        return self.jobs.views.as_json(self.jobs.store.job(job.id))
