"""The HTTPS operations by which jobs come to be."""

from dataclasses import dataclass, replace

from twisted.internet.defer import Deferred, gatherResults

from adapters.units import batches
from gatekeeper.auth.audit import Audit, Visit
from gatekeeper.auth.authorization import Access
from gatekeeper.auth.delegations import Delegations, kind_of
from gatekeeper.auth.host_credential import Host
from gatekeeper.config.settings import Settings
from gatekeeper.faces.refusals import as_refusals
from gatekeeper.faces.rest.api import Call, dated, problem
from gatekeeper.faces.rest.spec import SPEC
from gatekeeper.jobs.admission import Petition
from gatekeeper.jobs.intake import Intake
from gatekeeper.jobs.service import Jobs
from gatekeeper.launcher.accounts import Account
from gatekeeper.net.reactor import Reactor, pause
from gram import VERSION
from gram.contacts import DEFAULT_SERVICE
from gram.errors import Code, GramError
from gram.job_json import Json, moment
from gsi.credential import Credential

_COMMITTED_TOGETHER = 50

_Means = dict[tuple[str | None, str | None], tuple[Account, Credential]]


@dataclass(frozen=True)
class Submitting:
    reactor: Reactor
    settings: Settings
    host: Host
    access: Access
    audit: Audit
    delegations: Delegations
    intake: Intake
    jobs: Jobs

    async def describe(self, call: Call) -> None:
        call.exchange.answer(200, SPEC)

    async def site(self, call: Call) -> None:
        allowed = self.settings.confinement_of(call.caller.identity)
        facts = {
            "version": VERSION,
            "identity": call.caller.identity,
            "services": list(self.settings.services),
            "applications": list(self.settings.applications if allowed is None else allowed),
        }
        call.exchange.answer(200, facts, dated({}))

    async def offer(self, call: Call) -> None:
        name, request = await self.delegations.offer(call.caller)
        call.exchange.answer(201, {"offer": name, "request": request})

    async def delegate(self, call: Call) -> None:
        account = await self.access.account_for(call.caller, call.given.get("account"))
        call.visit.account = account.name
        proxy = self.delegations.accept(call.caller, call.given["offer"], call.given["certificate"])
        self.delegations.hold(call.caller, account.name, proxy)
        call.exchange.answer(
            200, {"proxy": kind_of(proxy), "expires": moment(proxy.expires.timestamp())}
        )

    async def renew(self, call: Call) -> None:
        proxy = self.delegations.accept(call.caller, call.given["offer"], call.given["certificate"])
        await self.jobs.renew(call.job, proxy)
        call.exchange.answer(200, self.jobs.as_json(call.job.id))

    async def submit(self, call: Call) -> None:
        means = await self._means(call, [call.given])
        answer = await self._submit(call, call.given, means, call.visit)
        call.exchange.answer(200 if "dry_run" in answer else 201, answer)

    async def submit_many(self, call: Call) -> None:
        means = await self._means(call, call.given["jobs"])

        async def result(asked: Json) -> Json:
            visit = replace(call.visit, action="submit")
            try:
                with as_refusals():
                    answer = await self._submit(call, asked, means, visit)
            except GramError as error:
                self.audit.record(visit, error)
                return problem(error)
            self.audit.record(visit)
            return answer

        results = []
        for some in batches(call.given["jobs"], _COMMITTED_TOGETHER):
            begun = []
            for each in some:
                begun.append(Deferred.fromCoroutine(result(each)))
                await pause(self.reactor, 0)  # others must not wait while we parse them all
            results += await gatherResults(begun)
        call.exchange.answer(200, {"results": results})

    async def _means(self, call: Call, requests: list[Json]) -> _Means:
        """The account and the proxy for each kind of request. Without all, none is taken."""
        means = {}
        for asked in requests:
            if (key := (asked.get("account"), asked.get("proxy"))) not in means:
                account = await self.access.account_for(call.caller, key[0])
                self.settings.service_named(asked.get("service", DEFAULT_SERVICE))
                means[key] = account, self.delegations.take(call.caller, account.name, key[1])
        return means

    async def _submit(self, call: Call, asked: Json, means: _Means, visit: Visit) -> Json:
        account, proxy = means[asked.get("account"), asked.get("proxy")]
        visit.account = account.name
        service = self.settings.service_named(asked.get("service", DEFAULT_SERVICE))
        identity, subject = call.caller.identity, self.host.subject
        petition = Petition(
            identity, account, service, asked["rsl"], subject, asked.get("submission_id")
        )
        try:
            job = await self.intake.submit(petition, proxy, None)
        except GramError as error:
            if error.code == Code.DRY_RUN:
                return {"dry_run": True}
            raise
        visit.job = job.id
        return self.jobs.as_json(job.id)
