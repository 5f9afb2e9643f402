"""The routes for the tasks of an array. In some of a job's routes, `ID_7` names its task 7."""

from dataclasses import dataclass

from gatekeeper.faces.rest.api import RouteRequest
from gatekeeper.faces.rest.files import JSON_TYPE, part_of, reply
from gatekeeper.jobs.task_service import TaskService
from gram.tasks import TaskStatus
from jobmanager.model.job import Job
from jobmanager.model.protocol import Action


@dataclass(frozen=True)
class ArrayRoutes:
    """Each public method handles the operation of the same name."""

    tasks: TaskService

    async def list_tasks(self, request: RouteRequest) -> None:
        args, send = request.args, reply(request, JSON_TYPE)
        query = {"states": args.get("state", []), "first": args["first"], "limit": args["limit"]}
        await self.tasks.read(*request.target, Action.TASKS, send, **query)

    async def read_task_results(self, request: RouteRequest) -> None:
        keys = "names", "folders", "after", "streams", "index"
        selection = {key: request.args.get(key) for key in keys}
        await self.tasks.read(*request.target, Action.TASK_RESULTS, reply(request), **selection)

    async def collect_task_results(self, request: RouteRequest) -> Job:
        selection = {key: request.args.get(key) for key in ("indices", "names", "folders")}
        return await self.tasks.collect(*request.target, **selection)


@dataclass(frozen=True)
class TaskRoutes:
    """Each public method handles the operation of the same name, if its path names a task."""

    tasks: TaskService

    async def status(self, request: RouteRequest) -> None:
        await self.wait(request)

    async def wait(self, request: RouteRequest) -> None:
        seconds, client = request.args.get("seconds", 0), request.exchange.connection
        self._respond(
            request, *await self.tasks.wait(*request.target, _index(request), seconds, client)
        )

    async def cancel(self, request: RouteRequest) -> None:
        self._respond(request, *await self.tasks.cancel(*request.target, _index(request)))

    def _respond(self, request: RouteRequest, job: Job, task: TaskStatus) -> None:
        request.exchange.respond(200, self.tasks.jobs.views.task_as_json(job, task))

    async def stdout(self, request: RouteRequest, stream: str = "stdout") -> None:
        options = {"index": request.task, "stream": stream, **part_of(request)}
        await self.tasks.read(*request.target, Action.TASK_OUTPUT, reply(request), **options)

    async def stderr(self, request: RouteRequest) -> None:
        await self.stdout(request, "stderr")

    async def read_file(self, request: RouteRequest) -> None:
        options = {"task": request.task, "path": request.args["path"], **part_of(request)}
        await self.tasks.read(*request.target, Action.READ, reply(request), **options)

    async def list_folder(self, request: RouteRequest) -> None:
        options = {"task": request.task, "path": request.args["path"]}
        await self.tasks.read(*request.target, Action.LIST, reply(request, JSON_TYPE), **options)


def _index(request: RouteRequest) -> int:
    assert request.task is not None
    return request.task
