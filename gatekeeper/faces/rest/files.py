"""The routes that transfer bytes. A manager opens every file, as the job's account."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial

from gatekeeper.auth.principal import Right
from gatekeeper.faces.rest.api import Call
from gatekeeper.faces.rest.exchange import Exchange
from gatekeeper.faces.rest.relays import Relays
from gatekeeper.jobs.service import JobService, Transfer
from gatekeeper.managers.manager_link import ManagerLink
from gram.errors import Code, GramError
from gram.job_json import MAX_STDIN_BYTES, Json
from gram.messages import OutputRequest
from gram.moved import Moved
from gram.results import Results
from gsi.framing import take_token
from jobmanager.model.job import Job

_BYTES, _JSON = "application/octet-stream", "application/json"


@dataclass(frozen=True)
class FileRoutes:
    jobs: JobService
    relays: Relays

    async def stdout(self, call: Call, stream: str = "stdout") -> None:
        request, is_peek = OutputRequest(stream, **_part(call)), call.args["peek"]
        await self.jobs.read_output(*call.target, request, _reply(call), is_peek=is_peek)

    async def stderr(self, call: Call) -> None:
        await self.stdout(call, "stderr")

    async def read_results(self, call: Call) -> None:
        selection = {name: call.args.get(name) for name in ("names", "folders", "skip")}
        await self.jobs.read_results(*call.target, _reply(call), **selection)

    async def collect_results(self, call: Call) -> Job:
        args = call.args
        kinds = Results(sum({Results[kind.upper()] for kind in args["kinds"]}))
        size, count = args["bytes"], args["files"]
        moved = Moved(size, size, count, count) if count else None
        return await self.jobs.collect_results(
            *call.target,
            kinds,
            moved,
            skips_files=args["keep_others"],
            is_partial=args["some_files"],
        )

    async def read_file(self, call: Call) -> None:
        await self.jobs.read_file(*call.target, _reply(call), call.args["path"], **_part(call))

    async def list_folder(self, call: Call) -> None:
        await self.jobs.list_folder(*call.target, _reply(call, _JSON), call.args["path"])

    async def collect(self, call: Call) -> None:
        await self.jobs.read_messages(*call.target, _reply(call, "application/x-ndjson"))

    async def write_file(self, call: Call) -> None:
        receive = partial(_receive, call.exchange, call.exchange.chunks())
        await self.jobs.write_file(
            *call.target, receive, call.args["path"], call.args["executable"]
        )
        call.exchange.answer(204)

    async def write_stdin(self, call: Call) -> None:
        data = await call.exchange.body(MAX_STDIN_BYTES)

        async def chunks() -> AsyncIterator[bytes]:
            yield data

        receive = partial(_receive, call.exchange, chunks())
        await self.jobs.write_stdin(*call.target, receive, call.args.get("key"), call.args["end"])
        call.exchange.answer(204)

    async def list_cache(self, call: Call, clears: bool = False) -> None:
        url, folder = call.args.get("url"), call.args.get("folder")
        await self.jobs.list_cache(call.principal, _reply(call, _JSON), url, folder, clears)

    async def clear_cache(self, call: Call) -> None:
        await self.list_cache(call, clears=True)

    async def relay(self, call: Call) -> None:
        async with self.jobs.guard.on_site(call.principal, Right.FILES):
            if (call.exchange.header("upgrade") or "").lower() != "gass":
                raise GramError(Code.BAD_MESSAGE, "a relay needs the header Upgrade: gass")
            await self.relays.offer(call.principal.identity, call.args["name"], call.exchange)


def _reply(call: Call, content_type: str = _BYTES) -> Transfer:
    """Return the transfer that sends a manager's bytes as the response."""

    async def send(manager: ManagerLink) -> int:
        exchange, count = call.exchange, 0
        headers = {"Gramway-Offset": str(manager.offset)} if content_type == _BYTES else {}
        with manager.ending_with(exchange.connection):
            exchange.start(content_type, headers)
            while not exchange.connection.is_lost and (data := await manager.read(take_token)):
                await exchange.write(data)
                count += len(data)
            exchange.end()
        return count

    return send


async def _receive(exchange: Exchange, chunks: AsyncIterator[bytes], manager: ManagerLink) -> int:
    count = 0
    with manager.ending_with(exchange.connection):
        async for chunk in chunks:
            await manager.give(chunk)
            count += len(chunk)
            if manager.is_lost:
                break
        await manager.conclude()
    return count


def _part(call: Call) -> Json:
    """Return which part of a file or stream is requested."""
    return {name: call.args.get(name) for name in ("offset", "lines", "follow")}
