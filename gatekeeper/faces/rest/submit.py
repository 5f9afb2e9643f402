"""The routes that delegate proxies and submit jobs."""

from dataclasses import dataclass, replace

from twisted.internet.defer import Deferred, gatherResults

from adapters.units import batches
from gatekeeper.auth.delegations import Delegations, kind_of
from gatekeeper.auth.principal import Principal, Right
from gatekeeper.faces.rest.api import Call, problem
from gatekeeper.jobs.service import JobService
from gatekeeper.jobs.views import JobViews
from gatekeeper.net.reactor import pause
from gram.contacts import DEFAULT_SERVICE
from gram.errors import Code, GramError
from gram.job_json import Json, format_iso_time
from gsi.credential import Credential
from jobmanager.model.job import Job

_COMMITTED_TOGETHER = 50


@dataclass(frozen=True)
class SubmitRoutes:
    jobs: JobService
    views: JobViews
    delegations: Delegations

    async def offer(self, call: Call) -> None:
        async with self.jobs.guard.on_site(call.principal, Right.SUBMIT):
            name, request = await self.delegations.offer(call.principal)
        call.exchange.answer(201, {"offer": name, "request": request})

    async def delegate(self, call: Call) -> None:
        async with self.jobs.guard.on_account(call.principal) as account:
            proxy = await self._accept(call)
            self.delegations.hold(call.principal, account.name, proxy)
        expires = format_iso_time(proxy.expires.timestamp())
        call.exchange.answer(200, {"proxy": kind_of(proxy), "expires": expires})

    async def renew(self, call: Call) -> Job:
        return await self.jobs.renew(*call.target, lambda: self._accept(call))

    async def _accept(self, call: Call) -> Credential:
        return self.delegations.accept(call.principal, call.args["offer"], call.args["certificate"])

    async def submit(self, call: Call) -> None:
        (principal,) = await self._with_proxies(call.principal, [call.args])
        response = await self._submit(principal, call.args)
        call.exchange.answer(200 if "dry_run" in response else 201, response)

    async def submit_many(self, call: Call) -> None:
        async def result(principal: Principal, request: Json) -> Json:
            entry = replace(
                principal.audit_entry, action="submit"
            )  # Each job has its own audit line.
            try:
                return await self._submit(replace(principal, audit_entry=entry), request)
            except GramError as error:
                return problem(error)

        requests, results = call.args["jobs"], []
        pairs = list(zip(await self._with_proxies(call.principal, requests), requests, strict=True))
        for batch in batches(pairs, _COMMITTED_TOGETHER):
            started = []
            for principal, request in batch:
                started.append(Deferred.fromCoroutine(result(principal, request)))
                await pause(self.jobs.reactor, 0)  # Other clients must not wait for all of them.
            results += await gatherResults(started)
        call.exchange.answer(200, {"results": results})

    async def _with_proxies(self, principal: Principal, requests: list[Json]) -> list[Principal]:
        """Return the principal with each request's account and proxy, or else refuse them all."""
        keys = [(request.get("account"), request.get("proxy")) for request in requests]
        principals = {}
        for key, request in zip(keys, requests, strict=True):
            if key not in principals:
                account = await self.jobs.guard.account_for(replace(principal, account=key[0]))
                self.jobs.settings.service_named(request.get("service", DEFAULT_SERVICE))
                proxy = self.delegations.take(principal, account.name, key[1])
                principals[key] = replace(principal, account=account.name, credential=proxy)
        return [principals[key] for key in keys]

    async def _submit(self, principal: Principal, request: Json) -> Json:
        service, key = request.get("service", DEFAULT_SERVICE), request.get("submission_id")
        try:
            job = await self.jobs.submit(principal, service, request["rsl"], key)
        except GramError as error:
            if error.code == Code.DRY_RUN:
                return {"dry_run": True}
            raise
        return self.views.as_json(self.jobs.store.job(job.id))
