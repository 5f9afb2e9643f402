"""The HTTPS operations that move bytes. A manager opens every file, as the job's account."""

import secrets
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass

from gatekeeper.auth.authorization import Access
from gatekeeper.config.settings import Settings
from gatekeeper.faces.rest.api import Call
from gatekeeper.faces.rest.exchange import Exchange
from gatekeeper.faces.rest.relays import Relays
from gatekeeper.jobs.admission import nobody_s_job
from gatekeeper.jobs.service import Jobs
from gatekeeper.managers.manager_link import ManagerLink
from gatekeeper.managers.pool import Managers
from gram.errors import Code, GramError
from gram.job_json import MAX_STDIN_BYTES, Json
from gram.messages import OutputRequest
from gram.moved import Moved
from gram.results import Results
from gsi.framing import take_token
from jobmanager.model.protocol import Task

_BYTES = "application/octet-stream"


@dataclass(frozen=True)
class Moving:
    site: Settings
    access: Access
    jobs: Jobs
    managers: Managers
    relays: Relays

    async def stdout(self, call: Call) -> None:
        await self._send_output(call, "stdout")

    async def stderr(self, call: Call) -> None:
        await self._send_output(call, "stderr")

    async def _send_output(self, call: Call, stream: str) -> None:
        async def send(manager: ManagerLink) -> int:
            with _ending_with_connection(call, manager):
                return await _relay_pieces(manager, call.exchange, _BYTES)

        await self.jobs.send_output(
            call.job, OutputRequest(stream, **_reading(call)), send, is_peek=call.given["peek"]
        )

    async def read_results(self, call: Call) -> None:
        await self.jobs.await_clean_up(call.job)
        options = {name: call.given.get(name) for name in ("names", "folders", "skip")}
        await pass_on(self.managers, call, _BYTES, Task.RESULTS, **options)

    async def collect_results(self, call: Call) -> None:
        given = call.given
        kinds = Results(sum({Results[each.upper()] for each in given["kinds"]}))
        size, count = given["bytes"], given["files"]
        moved = Moved(size, size, count, count) if count else None
        await self.jobs.collect(
            call.job,
            kinds,
            moved,
            passes_over_files=given["keep_others"],
            is_partial=given["some_files"],
        )
        call.exchange.answer(200, self.jobs.as_json(call.job.id))

    async def read_file(self, call: Call) -> None:
        await pass_on(
            self.managers, call, _BYTES, Task.READ, path=call.given["path"], **_reading(call)
        )

    async def list_folder(self, call: Call) -> None:
        await pass_on(self.managers, call, "application/json", Task.LIST, path=call.given["path"])

    async def write_file(self, call: Call) -> None:
        options = {"path": call.given["path"], "is_executable": call.given["executable"]}
        async with _errand(self.managers, call, Task.WRITE, **options) as manager:
            async for chunk in call.exchange.chunks():
                await manager.give(chunk)
                if manager.is_lost:
                    break
            await manager.conclude()
        call.exchange.answer(204)

    async def write_stdin(self, call: Call) -> None:
        data = await call.exchange.body(MAX_STDIN_BYTES)
        if not call.job.is_interactive:
            message = "the job takes no input as it runs; submit it with (interactive=yes)"
            raise GramError(Code.BAD_STDIN, message)
        options = {
            "key": call.given.get("key", secrets.token_hex(8)).strip(),
            "end": call.given["end"],
        }
        async with _errand(self.managers, call, Task.INPUT, **options) as manager:
            await manager.give(data)
            await manager.conclude()
        call.exchange.answer(204)

    async def list_cache(self, call: Call) -> None:
        await self._tend_cache(call, clears=False)

    async def clear_cache(self, call: Call) -> None:
        await self._tend_cache(call, clears=True)

    async def _tend_cache(self, call: Call, *, clears: bool) -> None:
        identity, given = call.caller.identity, call.given
        if given.get("folder") and self.site.confinement_of(identity) is not None:
            raise GramError(Code.NOT_THE_OWNER, "the cache's folder is not for you to name")
        account = await self.access.account_for(call.caller, given.get("account"))
        nobody_s = nobody_s_job(self.site, identity, account, self.site.default_service)
        options = {"clears": clears, "url": given.get("url"), "folder": given.get("folder")}
        async with self.managers.errand(Task.CACHE, nobody_s, "", **options) as manager:
            await _relay_pieces(manager, call.exchange, "application/json")

    async def relay(self, call: Call) -> None:
        if (call.exchange.header("upgrade") or "").lower() != "gass":
            raise GramError(Code.BAD_MESSAGE, "a relay needs the header Upgrade: gass")
        await self.relays.offer(call.caller.identity, call.given["name"], call.exchange)


async def pass_on(managers: Managers, call: Call, kind: str, task: Task, **options: object) -> None:
    async with _errand(managers, call, task, **options) as manager:
        await _relay_pieces(manager, call.exchange, kind)


@asynccontextmanager
async def _errand(
    managers: Managers, call: Call, task: Task, **options: object
) -> AsyncIterator[ManagerLink]:
    async with managers.errand(task, call.job, None, **options) as manager:
        with _ending_with_connection(call, manager):
            yield manager


@contextmanager
def _ending_with_connection(call: Call, manager: ManagerLink) -> Iterator[None]:
    on_lost = call.exchange.connection.on_lost
    on_lost.append(manager.abort)
    try:
        if call.exchange.connection.is_lost:
            manager.abort()
        yield
    finally:
        on_lost.remove(manager.abort)


async def _relay_pieces(manager: ManagerLink, exchange: Exchange, kind: str) -> int:
    """Pass the manager's bytes on as the answer, and return how many they were."""
    exchange.start(kind, {"Gramway-Offset": str(manager.offset)} if kind == _BYTES else {})
    count = 0
    while not exchange.connection.is_lost and (data := await manager.read(take_token)):
        await exchange.write(data)
        count += len(data)
    exchange.end()
    return count


def _reading(call: Call) -> Json:
    return {name: call.given.get(name) for name in ("offset", "lines", "follow")}
