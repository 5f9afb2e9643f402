"""The routes that transfer bytes. A manager opens every file, as the job's account."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial

from gatekeeper.auth.rights import Right
from gatekeeper.faces.rest.api import RouteRequest
from gatekeeper.faces.rest.relays import Relays
from gatekeeper.jobs.service import JobService, Transfer
from gatekeeper.managers.manager_link import ManagerLink
from gram.errors import Code, GramError
from gram.job_json import MAX_STDIN_BYTES, Json
from gram.messages import OutputRequest
from gram.moved import Moved
from gram.results import Results
from jobmanager.model.job import Job

_BYTES, JSON_TYPE = "application/octet-stream", "application/json"


@dataclass(frozen=True)
class FileRoutes:
    """Each public method handles the operation of the same name."""

    jobs: JobService
    relays: Relays

    async def stdout(self, request: RouteRequest, stream: str = "stdout") -> None:
        part, is_peek = OutputRequest(stream, **part_of(request)), request.args["peek"]
        is_peek |= Right.CONTROL not in request.principal.rights  # Collected output expires.
        await self.jobs.read_output(*request.target, part, reply(request), is_peek=is_peek)

    async def stderr(self, request: RouteRequest) -> None:
        await self.stdout(request, "stderr")

    async def read_results(self, request: RouteRequest) -> None:
        selection = {name: request.args.get(name) for name in ("names", "folders", "skip")}
        await self.jobs.read_results(*request.target, reply(request), **selection)

    async def collect_results(self, request: RouteRequest) -> Job:
        args = request.args
        kinds = Results(sum({Results[kind.upper()] for kind in args["kinds"]}))
        size, count = args["bytes"], args["files"]
        moved = Moved(size, size, count, count) if count else None
        options = {"skips_files": args["keep_others"], "is_partial": args["some_files"]}
        return await self.jobs.collect_results(*request.target, kinds, moved, **options)

    async def read_file(self, request: RouteRequest) -> None:
        path = request.args["path"]
        await self.jobs.read_file(*request.target, reply(request), path, **part_of(request))

    async def list_folder(self, request: RouteRequest) -> None:
        await self.jobs.list_folder(
            *request.target, reply(request, JSON_TYPE), request.args["path"]
        )

    async def collect(self, request: RouteRequest) -> None:
        await self.jobs.read_messages(*request.target, reply(request, "application/x-ndjson"))

    async def write_file(self, request: RouteRequest) -> None:
        receive = partial(_receive, request, request.exchange.chunks())
        path, is_executable = request.args["path"], request.args["executable"]
        await self.jobs.write_file(*request.target, receive, path, is_executable)

    async def write_stdin(self, request: RouteRequest) -> None:
        data = await request.exchange.body(MAX_STDIN_BYTES)

        async def chunks() -> AsyncIterator[bytes]:
            yield data

        receive = partial(_receive, request, chunks())
        key, is_last = request.args.get("key"), request.args["end"]
        await self.jobs.write_stdin(*request.target, receive, key, is_last)

    async def list_cache(self, request: RouteRequest, clear: bool = False) -> None:
        url, folder = request.args.get("url"), request.args.get("folder")
        await self.jobs.list_cache(request.principal, reply(request, JSON_TYPE), url, folder, clear)

    async def clear_cache(self, request: RouteRequest) -> None:
        await self.list_cache(request, clear=True)

    async def relay(self, request: RouteRequest) -> None:
        async with self.jobs.guard.on_site(request.principal, Right.SUBMIT):
            if (request.exchange.header("upgrade") or "").lower() != "gass":
                raise GramError(Code.BAD_MESSAGE, "a relay needs the header Upgrade: gass")
            await self.relays.offer(
                request.principal.identity, request.args["name"], request.exchange
            )


def reply(request: RouteRequest, content_type: str = _BYTES) -> Transfer:
    """Return the transfer that sends a manager's bytes as the response."""

    async def send(manager: ManagerLink) -> int:
        exchange, count = request.exchange, 0
        headers = {"Gramway-Offset": str(manager.offset)} if content_type == _BYTES else {}
        with manager.stop_on_disconnect(exchange.connection):
            exchange.start(content_type, headers)
            while not exchange.connection.is_lost and (data := await manager.piece()):
                await exchange.write(data)
                count += len(data)
            exchange.end()
        return count

    return send


async def _receive(request: RouteRequest, body: AsyncIterator[bytes], manager: ManagerLink) -> None:
    """Pass the pieces of a request's body to a manager, and wait for its outcome."""
    with manager.stop_on_disconnect(request.exchange.connection):
        async for chunk in body:
            await manager.send_data(chunk)
            if manager.is_lost:
                break
        await manager.finish_data()


def part_of(request: RouteRequest) -> Json:
    """Return which part of a file or stream is requested."""
    return {name: request.args.get(name) for name in ("offset", "lines", "follow")}
