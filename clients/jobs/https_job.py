"""The job handle that speaks HTTPS, which only a gramway site offers."""

import math
import secrets
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from clients.jobs.gram_job import GramJob, gatekeeper_of
from clients.jobs.handle import JobHandle, Update, Wake
from clients.transport.https_client import HttpsClient, how_to_get_https, prefers_https
from clients.transport.retry import OUTAGE_SECONDS, is_temporary, with_retries
from clients.transport.user import User
from common.retry import Backoff, retry
from gram.contacts import JobContact, is_ssh
from gram.errors import SENDING_FAILED, Code, GramError
from gram.job_json import MAX_STDIN_BYTES, Json, from_json
from gram.messages import OutputRequest, Status
from gram.moved import Moved
from gram.states import Hold, Signal, State
from gsi import proxy
from rsl.errors import printable

if TYPE_CHECKING:
    from duroc.routing import Messages
    from gram.subjob import World

BEFORE_QUEUE = ("UNSUBMITTED", "STAGE_IN")  # the states in which a job may still need its inputs

_WAIT_SECONDS, _STATE_SECONDS = 50.0, 15.0
_REFUSAL_BACKOFF = Backoff(first=1.0, longest=5.0)
RETRY_PAUSE_SECONDS = 0.5
GRACE_SECONDS = 2.0  # for a response that is in transit when the caller's time runs out
_Download = Generator[bytes, None, int]  # It yields data, and returns the offset of the end.
_SIGNALS = {
    Signal.CANCEL: ("cancel", None),
    Signal.SUSPEND: ("suspend", None),
    Signal.RESUME: ("resume", None),
    Signal.STOP_MANAGER: ("detach", None),
    Signal.COMMIT_REQUEST: ("commit", {"phase": "start"}),
    Signal.COMMIT_END: ("commit", {"phase": "end"}),
}


class HttpsJob(JobHandle):
    """A job handle that can also reach the job's files, results, stdin and messages."""

    def __init__(self, api: HttpsClient, contact: JobContact, fields: Json | None = None) -> None:
        self.api, self.contact = api, contact
        self.fields = fields or {}
        self.is_two_phase = bool(self.fields.get("two_phase"))
        # No job has an id of another length, and a short one must not pass for a prefix.
        self._array_path = f"/jobs/{contact.job_id if contact.job_id < 10**15 else 0:015}"
        self._path = self._array_path + ("" if contact.task is None else f"_{contact.task}")

    @classmethod
    def of(cls, api: HttpsClient, fields: Json) -> "HttpsJob":
        return cls(api, JobContact.parse(fields["job"]), fields)

    @property
    def service(self) -> str:
        """Return the job's service and account, as in a contact. This needs the job's status."""
        return "@".join(filter(None, [self.fields["service"], self.fields["account"]]))

    @property
    def has_tasks(self) -> bool:
        """True for an array, and for a task of one. This needs the job's status."""
        return bool(self.fields.get("tasks") or self.fields.get("task"))

    @property
    def user(self) -> User:
        return self.api.user

    @user.setter
    def user(self, user: User) -> None:
        self.api.user = user
        self.api.close()

    def status(self) -> Status:
        return self._ask("GET", "")

    def subjobs(self) -> Sequence["HttpsJob"]:
        self.status()
        contacts = (JobContact.parse(subjob["job"]) for subjob in self.fields["subjobs"])
        return [HttpsJob(self.api, contact) for contact in contacts]

    def cancel(self) -> Status:
        return self.signal(Signal.CANCEL)

    def signal(self, signal: Signal, argument: str = "") -> Status:
        if signal is Signal.PRIORITY:
            return self._ask("POST", "/priority", {"priority": int(argument)})
        return self._ask("POST", f"/{_SIGNALS[signal][0]}", _SIGNALS[signal][1])

    def renew(self, *, limited: bool = True) -> None:
        if not (is_ssh(self.contact.host) or self.user.token):  # Such a job has no proxy.
            self._ask("POST", "/proxy", self.api.sign_offer(limited=limited))

    def renew_storage_token(self, token: str) -> Status:
        """Give the job a new token, and retry its stage-out if that has failed."""
        status = self._ask("POST", "/token", {"storage_token": token})
        has_run = status.state is State.FAILED and status.exit_code is not None
        return self.retry() if has_run and status.failure_code in SENDING_FAILED else status

    def clean(self) -> Status:
        return self._ask("DELETE", "")

    def hold(self, step: Hold) -> Status:
        return self._ask("POST", "/hold", {"before": step.word})

    def release(self) -> Status:
        return self._ask("POST", "/release")

    def retry(self) -> Status:
        """Retry a failed stage-out, with a new proxy, since the old one may be the cause."""
        if self.status().state is State.FAILED:
            self.renew()
        return self._ask("POST", "/retry")

    def renew_lease(self) -> None:
        self._ask("POST", "/lease")

    def release_barrier(self, world: "World") -> Status:
        return self._ask("POST", "/barrier", world.to_json())

    def messages(self) -> Iterator["Messages"]:
        """Yield the subjob's messages, from the first, until the job has ended."""
        from duroc.routing import MessageReader

        reader = MessageReader()
        with self.api.exchange("GET", f"{self._path}/messages", {}, no_timeout=True) as response:
            try:
                yield from map(reader.feed, response.chunks())
            except ValueError as error:
                raise GramError(Code.BAD_MESSAGE, str(error)) from None

    def deliver(self, messages: "Messages") -> None:
        self.api.call("POST", f"{self._path}/messages", {"messages": messages})

    def add_output(self, path: str, url: str) -> Status:
        return self._ask("POST", "/outputs", {"path": path, "url": url})

    def request(self) -> str:
        return str(self.api.call("GET", f"{self._array_path}/request")["rsl"])

    def output(self, request: OutputRequest) -> Iterator[bytes]:
        return self._read(request.stream, request)

    def peek(self, request: OutputRequest) -> _Download:
        """Yield a stream without marking it as read, and return the offset of its end."""
        return self._read(request.stream, request, peek=True)

    def peek_part(self, stream: str, start: int, end: int | None) -> Iterator[bytes]:
        """Like `peek`, for the bytes between two offsets. None is the stream's end."""
        with closing(self.peek(OutputRequest(stream, start))) as chunks:
            for chunk in chunks:
                yield chunk if end is None else chunk[: end - start]
                if end is not None and (start := start + len(chunk)) >= end:
                    return

    def output_to_save(self, request: OutputRequest) -> Iterator[bytes]:
        end = yield from self.peek(request)
        if end and request.lines is None:
            yield from self.output(OutputRequest(request.stream, end))

    def read_file(self, path: str, request: OutputRequest) -> Iterator[bytes]:
        return self._read("file", request, path=path)

    def results(
        self, names: list[str] | None, *, folders: bool, skip: int
    ) -> Generator[bytes, None, None]:
        """Yield the pieces of the response that `clients.results.download` reads."""
        choice = {"folders": folders, "skip": skip, **({} if names is None else {"names": names})}
        with self.api.exchange("POST", f"{self._path}/results", {}, body=choice) as response:
            yield from response.chunks()

    def collect(
        self,
        kinds: Sequence[str],
        moved: Moved | None = None,
        *,
        keep_others: bool = True,
        some_files: bool = False,
    ) -> Status:
        """Report that the client has these results, and wait until the site has cleaned up."""
        totals = {"files": moved.files, "bytes": moved.bytes} if moved else {}
        body = {"kinds": list(kinds), "keep_others": keep_others, "some_files": some_files}
        return self._ask("POST", "/collected", body | totals)

    def list_tasks(self, states: Sequence[str], first: int, limit: int) -> Json:
        query = {"state": states, "first": first, "limit": limit}
        return dict(self.api.call("GET", f"{self._path}/tasks", None, **query))

    def task_results(
        self, names: list[str] | None, folders: bool, after: int, streams: bool
    ) -> Generator[bytes, None, None]:
        """Like `results`, for the ended tasks of this array, or for this one task."""
        choice = {"names": names, "folders": folders, "after": after, "streams": streams}
        body = _without_none(choice | {"index": self.contact.task})
        with self.api.exchange("POST", f"{self._array_path}/tasks/results", {}, body=body) as reply:
            yield from reply.chunks()

    def collect_tasks(self, indices: object, names: list[str] | None, folders: bool) -> None:
        body = _without_none({"indices": str(indices), "names": names, "folders": folders})
        self.api.call("POST", f"{self._array_path}/tasks/collected", body)

    def list_folder(self, path: str) -> list[Json]:
        return list(self.api.call("GET", f"{self._path}/folder", path=path)["entries"])

    def write_file(self, path: str, chunks: Iterable[bytes], *, executable: bool = False) -> None:
        self.api.call("PUT", f"{self._path}/file", iter(chunks), path=path, executable=executable)

    def write_stdin(self, data: bytes, *, end: bool = False) -> None:
        """Write to the job's stdin, and wait if the job reads slowly. No data is added twice."""
        for start in range(0, len(data) or 1, MAX_STDIN_BYTES):
            is_last = start + MAX_STDIN_BYTES >= len(data)
            piece = data[start : start + MAX_STDIN_BYTES]
            self.write_piece(piece, key=secrets.token_hex(8), end=end and is_last)

    def write_piece(self, piece: bytes, **query: object) -> None:
        """Write one piece of stdin. The site drops a piece whose `key` it has seen."""
        while True:
            try:
                with_retries(partial(self.api.call, "POST", f"{self._path}/stdin", piece, **query))
                return
            except GramError as error:
                if error.code == Code.NOT_NOW:
                    time.sleep(RETRY_PAUSE_SECONDS)
                elif error.code != Code.STILL_STREAMING:
                    raise

    def _next_update(self, wake: Wake, previous: Update | None, deadline: float) -> Update:
        wait = partial(self._wait, wake, previous.fields["cursor"] if previous else 0, deadline)
        # A command that shows its job's output does not give up at a short refusal.
        seconds = _STATE_SECONDS if wake is Wake.STATE else 0
        fields = self.fields = retry(wait, _is_refusal, seconds, _REFUSAL_BACKOFF)
        status = status_in(fields)
        last_step = max(_notable_states(previous.fields), default=0) if previous else 0
        states = (state for step, state in _notable_states(fields).items() if step > last_step)
        reached = [status if state is status.state else Status(state) for state in states]
        if fields["detached"] and not status.state.is_final:  # This ends a client, as in GRAM.
            reached.append(Status(State.FAILED, Code.MANAGER_STOPPED, Code.MANAGER_STOPPED.meaning))
        # After a wait that has timed out, a state that is not notable counts too.
        return Update(status, fields, reached or [status])

    def _wait(self, wake: Wake, cursor: int, deadline: float) -> Json:
        self.use_valid_proxy()
        # The wait ends just after the proxy expires, so that a new proxy is loaded in time.
        proxy_seconds = math.inf if self.user.token else max(0, self.user.proxy.seconds_left) + 1
        longest = _STATE_SECONDS if wake is Wake.STATE else _WAIT_SECONDS
        query = {
            "seconds": round(max(0, min(deadline - time.monotonic(), proxy_seconds, longest)), 3),
            "after": None if wake is Wake.END else cursor,
            "notable": wake is Wake.STATE,
            "progress": wake is Wake.PROGRESS,
        }
        return get_by_deadline(deadline, self.api, f"{self._path}/wait", query)

    def _read(self, route: str, request: OutputRequest, **more: object) -> _Download:
        """Yield a stream or file. After the first response, resume if the connection breaks."""
        offset, lines, give_up_at = request.offset, request.lines, 0.0
        path = f"{self._path}/{route}"
        while True:
            query = {"offset": offset, "lines": lines, "follow": request.follow, **more}
            try:
                with self.api.exchange("GET", path, query, no_timeout=request.follow) as response:
                    offset, lines = int(response.headers.get("gramway-offset") or 0), None
                    give_up_at = give_up_at or time.monotonic() + OUTAGE_SECONDS
                    try:
                        for chunk in response.chunks():
                            offset += len(chunk)
                            give_up_at = time.monotonic() + OUTAGE_SECONDS
                            yield bytes(chunk)
                    finally:
                        if request.follow:  # The stream may have been silent for days.
                            give_up_at = time.monotonic() + OUTAGE_SECONDS
                    return offset
            except GramError as error:
                if not is_temporary(error) or time.monotonic() > give_up_at:
                    raise
            time.sleep(RETRY_PAUSE_SECONDS)

    def _ask(self, method: str, tail: str, body: Json | None = None, /, **query: object) -> Status:
        self.fields = self.api.call(method, self._path + tail, body, **query)
        return status_in(self.fields)


def _without_none(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def _is_refusal(error: Exception) -> bool:
    """True if the site was reached, and did not carry out a request."""
    is_from_site = isinstance(error, GramError) and error.code != Code.PROXY_EXPIRING
    return is_from_site and not is_temporary(error)


def _notable_states(fields: Json) -> dict[int, State]:
    return {step["step"]: State[step["state"]] for step in fields["history"] if step["notable"]}


def get_by_deadline(deadline: float, api: HttpsClient, path: str, query: Json) -> Json:
    """Send a GET request that times out shortly after the monotonic `deadline`."""
    deadline = max(deadline, time.monotonic()) + GRACE_SECONDS
    with api.exchange("GET", path, query, deadline=deadline) as response:
        return dict(response.json())


def open_job(user: User, contact: JobContact) -> JobHandle:
    """Return a handle for a job, with the best protocol that its site and the proxy allow."""
    site = gatekeeper_of(contact)
    if site and prefers_https(user, site):
        return HttpsJob(HttpsClient(user, site, None, Code.JOB_UNREACHABLE), contact)
    if contact.task is not None:
        message = f"a task can be reached only by HTTPS; {how_to_get_https()}"
        raise GramError(Code.BAD_JOB_CONTACT, message)
    return GramJob(user.at(contact.host, None), contact)


def over_https(job: JobHandle) -> HttpsJob | None:
    """Return the job with its status as HTTPS gives it, or None if HTTPS cannot reach its files."""
    if isinstance(job, HttpsJob):
        return job
    site = gatekeeper_of(job.contact)
    if not site or proxy.is_limited(job.user.proxy.chain):
        return None
    https_job = HttpsJob(HttpsClient(job.user, site), job.contact)
    with_retries(https_job.status)
    return https_job


class KeptResults(NamedTuple):
    """What a job's status says of its results."""

    waiting: tuple[str, ...] = ()
    directory: str = ""
    expects_fetch: bool = False
    has_unsent_files: bool = False  # The job has failed, and had files to stage out.
    has_other_files: bool = False  # The directory holds files that the owner has not fetched.
    is_cleaned: bool = False
    removed: tuple[str, ...] = ()
    removed_at: datetime | None = None

    @property
    def has_files(self) -> bool:
        return "files" in self.waiting

    @property
    def removal_message(self) -> str:
        """Return a message that says which results the site has deleted, and when."""
        when = f"{self.removed_at.astimezone():%Y-%m-%d %H:%M:%S}" if self.removed_at else ""
        what = printable(" and ".join(self.removed))
        return (
            f"the site deleted its unfetched {what} at {when}, by keep_results_days or by the admin"
        )


def results_in(fields: Json) -> KeptResults:
    if not (results := fields.get("results")):  # A status that has come over GRAM has none.
        return KeptResults()
    return KeptResults(
        waiting=tuple(results["waiting"]),
        directory=results["directory"] or "",
        expects_fetch=results["expects_fetch"],
        has_unsent_files=results["unsent"],
        has_other_files=results["passed_over"],
        is_cleaned=results["cleaned"],
        removed=tuple(results["removed"]),
        removed_at=results["removed_at"] and datetime.fromisoformat(results["removed_at"]),
    )


def status_in(fields: Json) -> Status:
    try:
        return from_json(fields)
    except (KeyError, TypeError, ValueError):
        raise GramError(Code.BAD_MESSAGE, "the site sent an invalid job status") from None
