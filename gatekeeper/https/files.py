"""The HTTPS operations that move bytes. A manager opens every file, as the job's account."""

import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from gatekeeper.access import Access
from gatekeeper.admission import nobody_s_job
from gatekeeper.https.api import Call
from gatekeeper.https.exchange import Exchange
from gatekeeper.manager_link import ManagerLink
from gatekeeper.managers import Managers
from gatekeeper.relays import Relays
from gatekeeper.settings import Settings
from gram.contacts import DEFAULT_SERVICE
from gram.errors import Code, GramError
from gram.job_json import MAX_STDIN_BYTES
from gsi.framing import take_token
from jobmanager.protocol import Task

_BYTES = "application/octet-stream"


@dataclass(frozen=True)
class Moving:
    site: Settings
    access: Access
    managers: Managers
    relays: Relays

    async def stdout(self, call: Call) -> None:
        await pass_on(self.managers, call, _BYTES, Task.OUTPUT, stream="stdout", **_reading(call))

    async def stderr(self, call: Call) -> None:
        await pass_on(self.managers, call, _BYTES, Task.OUTPUT, stream="stderr", **_reading(call))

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
        nobody_s = nobody_s_job(self.site, identity, account, DEFAULT_SERVICE)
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
    on_lost = call.exchange.connection.on_lost
    async with managers.errand(task, call.job, None, **options) as manager:
        on_lost.append(manager.abort)
        try:
            if call.exchange.connection.is_lost:
                manager.abort()
            yield manager
        finally:
            on_lost.remove(manager.abort)


async def _relay_pieces(manager: ManagerLink, exchange: Exchange, kind: str) -> None:
    exchange.start(kind, {"Gramway-Offset": str(manager.offset)} if kind == _BYTES else {})
    while not exchange.connection.is_lost and (data := await manager.read(take_token)):
        await exchange.write(data)
    exchange.end()


def _reading(call: Call) -> dict[str, object]:
    return {name: call.given.get(name) for name in ("offset", "lines", "follow")}
