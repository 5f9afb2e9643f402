"""The job handle that speaks HTTPS, which only a gramway site offers."""

import json
import secrets
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial

from clients.jobs.gram_job import GramJob
from clients.jobs.handle import JobHandle, Update, Wake
from clients.transport.https_client import Api, prefers_https
from clients.transport.retry import OUTAGE_SECONDS, is_temporary, with_retries
from clients.transport.user import User
from duroc.routing import MessageReader, Messages
from gram.contacts import JobContact, ServiceContact
from gram.errors import Code, GramError
from gram.job_json import MAX_STDIN_BYTES, Json, from_json
from gram.messages import OutputRequest, Status
from gram.moved import Moved
from gram.states import Hold, Signal, State
from gram.subjob import World
from gsi import proxy
from rsl.errors import printable

_WAIT_SECONDS = 50.0
RETRY_PAUSE_SECONDS = 0.5
GRACE_SECONDS = 2.0  # for an answer that is on its way as a caller's time runs out
_SIGNALS = {
    Signal.CANCEL: ("cancel", None),
    Signal.SUSPEND: ("suspend", None),
    Signal.RESUME: ("resume", None),
    Signal.STOP_MANAGER: ("detach", None),
    Signal.COMMIT_REQUEST: ("commit", {"phase": "start"}),
    Signal.COMMIT_END: ("commit", {"phase": "end"}),
}


class HttpsJob(JobHandle):
    """Beyond what every handle does, it can reach the job's files, results, stdin and messages."""

    def __init__(self, api: Api, contact: JobContact, facts: Json | None = None) -> None:
        self.api, self.contact = api, contact
        self.fields = facts or {}
        self.is_two_phase = bool(self.fields.get("two_phase"))
        # No job has an id of another length, and a short one must not pass for a prefix.
        self._path = f"/jobs/{contact.job_id if contact.job_id < 10**15 else 0:015}"

    @classmethod
    def of(cls, api: Api, facts: Json) -> "HttpsJob":
        return cls(api, JobContact.parse(facts["job"]), facts)

    @property
    def service(self) -> str:
        """Its service and account, as in a contact. Its status must have been asked for."""
        return "@".join(filter(None, [self.fields["service"], self.fields.get("account")]))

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
        return [
            HttpsJob(self.api, JobContact.parse(entry["job"])) for entry in self.fields["subjobs"]
        ]

    def cancel(self) -> Status:
        return self.signal(Signal.CANCEL)

    def signal(self, signal: Signal, argument: str = "") -> Status:
        if signal is Signal.PRIORITY:
            return self._ask("POST", "/priority", {"priority": int(argument)})
        return self._ask("POST", f"/{_SIGNALS[signal][0]}", _SIGNALS[signal][1])

    def renew(self, *, limited: bool = True) -> None:
        self._ask("POST", "/proxy", self.api.sign_offer(limited=limited))

    def clean(self) -> Status:
        return self._ask("DELETE", "")

    def hold(self, step: Hold) -> Status:
        return self._ask("POST", "/hold", {"before": step.word})

    def release(self) -> Status:
        return self._ask("POST", "/release")

    def retry(self) -> Status:
        """With a new proxy, since the job's own may be why it failed."""
        if self.status().state is State.FAILED:
            self.renew()
        return self._ask("POST", "/retry")

    def renew_lease(self) -> None:
        self._ask("POST", "/lease")

    def release_barrier(self, world: World) -> Status:
        return self._ask("POST", "/barrier", world.to_json())

    def messages(self) -> Iterator[Messages]:
        """From the first, until the job has ended."""
        reader = MessageReader()
        with self.api.exchange("GET", f"{self._path}/messages", {}, is_patient=True) as answer:
            try:
                yield from map(reader.feed, answer.chunks())
            except ValueError as error:
                raise GramError(Code.BAD_MESSAGE, str(error)) from None

    def deliver(self, messages: Messages) -> None:
        self.api.ask("POST", f"{self._path}/messages", {"messages": messages})

    def add_output(self, path: str, url: str) -> Status:
        return self._ask("POST", "/outputs", {"path": path, "url": url})

    def request(self) -> str:
        return str(self.api.ask("GET", f"{self._path}/request")["rsl"])

    def output(self, request: OutputRequest) -> Iterator[bytes]:
        return self._read(request.stream, request)

    def peek(self, request: OutputRequest) -> Generator[bytes, None, int]:
        """Yield a stream without its counting as read, and return the offset of its end."""
        return self._read(request.stream, request, peek=True)

    def output_to_save(self, request: OutputRequest) -> Iterator[bytes]:
        end = yield from self.peek(request)
        if end and request.lines is None:
            yield from self.output(OutputRequest(request.stream, end))

    def read_file(self, path: str, request: OutputRequest) -> Iterator[bytes]:
        return self._read("file", request, path=path)

    def results(
        self, names: list[str] | None, *, folders: bool, skip: int
    ) -> Generator[bytes, None, None]:
        """Yield the pieces of the answer that `clients.results.download` reads."""
        asked = {"folders": folders, "skip": skip, **({} if names is None else {"names": names})}
        body, headers = json.dumps(asked).encode(), {"Content-Type": "application/json"}
        with self.api.exchange("POST", f"{self._path}/results", {}, headers, body) as answer:
            yield from answer.chunks()

    def collect(
        self,
        kinds: Sequence[str],
        moved: Moved | None = None,
        *,
        keep_others: bool = True,
        some_files: bool = False,
    ) -> Status:
        """Say that we have these results. It returns once the site has cleaned up."""
        figures = {"files": moved.files, "bytes": moved.bytes} if moved else {}
        body = {"kinds": list(kinds), "keep_others": keep_others, "some_files": some_files}
        return self._ask("POST", "/collected", body | figures)

    def list_folder(self, path: str) -> list[Json]:
        return list(self.api.ask("GET", f"{self._path}/folder", path=path)["entries"])

    def write_file(self, path: str, chunks: Iterable[bytes], *, executable: bool = False) -> None:
        query = {"path": path, "executable": executable}
        with self.api.exchange("PUT", f"{self._path}/file", query, {}, iter(chunks)) as answer:
            answer.json()

    def write_stdin(self, data: bytes, *, end: bool = False) -> None:
        """Waits for as long as the job is slow to read. Each piece arrives once."""
        for start in range(0, len(data) or 1, MAX_STDIN_BYTES):
            is_last = start + MAX_STDIN_BYTES >= len(data)
            piece = data[start : start + MAX_STDIN_BYTES]
            query = {"key": secrets.token_hex(8), "end": end and is_last}
            send = partial(self.api.ask, "POST", f"{self._path}/stdin", piece, **query)
            while not _is_taken(send):
                pass

    def _next_update(self, wake: Wake, previous: Update | None, deadline: float) -> Update:
        self.use_valid_proxy()
        # The wait ends just after the proxy expires, so that a new proxy is loaded in time.
        proxy_seconds = max(0, self.user.proxy.seconds_left) + 1
        seconds = min(deadline - time.monotonic(), proxy_seconds, _WAIT_SECONDS)
        cursor = previous.fields["cursor"] if previous else 0
        query = {
            "seconds": round(max(0, seconds), 3),
            "after": None if wake is Wake.END else cursor,
            "notable": wake is Wake.STATE,
            "progress": wake is Wake.PROGRESS,
        }
        fields = self.fields = get_by_deadline(deadline, self.api, f"{self._path}/wait", query)
        status = status_in(fields)
        last_step = max(_notable_states(previous.fields), default=0) if previous else 0
        states = (state for step, state in _notable_states(fields).items() if step > last_step)
        reached = [status if state is status.state else Status(state) for state in states]
        if fields["detached"] and not status.state.is_final:  # This ends a client, as in GRAM.
            reached.append(Status(State.FAILED, Code.MANAGER_STOPPED, Code.MANAGER_STOPPED.meaning))
        return Update(status, fields, reached)

    def _read(
        self, route: str, wanted: OutputRequest, **more: object
    ) -> Generator[bytes, None, int]:
        """Once it has begun, a broken connection is taken up where it stopped."""
        offset, lines, give_up_at = wanted.offset, wanted.lines, 0.0
        while True:
            query = {"offset": offset, "lines": lines, "follow": wanted.follow, **more}
            try:
                with self.api.exchange(
                    "GET", f"{self._path}/{route}", query, is_patient=wanted.follow
                ) as answer:
                    offset, lines = int(answer.header("gramway-offset") or 0), None
                    give_up_at = give_up_at or time.monotonic() + OUTAGE_SECONDS
                    try:
                        for chunk in answer.chunks():
                            offset += len(chunk)
                            give_up_at = time.monotonic() + OUTAGE_SECONDS
                            yield bytes(chunk)
                    finally:
                        if wanted.follow:  # it may have been silent for days
                            give_up_at = time.monotonic() + OUTAGE_SECONDS
                    return offset
            except GramError as error:
                if not is_temporary(error) or time.monotonic() > give_up_at:
                    raise
            time.sleep(RETRY_PAUSE_SECONDS)  # a site that is down cannot tell us when it is back

    def _ask(self, method: str, tail: str, body: Json | None = None, /, **query: object) -> Status:
        self.fields = self.api.ask(method, self._path + tail, body, **query)
        return status_in(self.fields)


def _notable_states(fields: Json) -> dict[int, State]:
    return {step["step"]: State[step["state"]] for step in fields["history"] if step["notable"]}


def get_by_deadline(deadline: float, api: Api, path: str, query: Json) -> Json:
    deadline = max(deadline, time.monotonic()) + GRACE_SECONDS
    with api.exchange("GET", path, query, deadline=deadline) as answer:
        return dict(answer.json())


def _is_taken(send: Callable[[], object]) -> bool:
    try:
        with_retries(send)
    except GramError as error:
        if error.code not in (Code.STILL_STREAMING, Code.NOT_NOW):
            raise
        time.sleep(RETRY_PAUSE_SECONDS * (error.code == Code.NOT_NOW))
        return False
    return True


def open_job(user: User, contact: JobContact) -> JobHandle:
    if (port := contact.gatekeeper_port) and prefers_https(user):
        site = ServiceContact(contact.host, port, subject=contact.subject)
        return HttpsJob(Api(user, site, None, Code.JOB_UNREACHABLE), contact)
    return GramJob(user, contact)


def over_https(job: JobHandle) -> HttpsJob | None:
    """Return the job with its status as HTTPS gives it, or None if HTTPS cannot reach its files."""
    if isinstance(job, HttpsJob):
        return job
    if not (port := job.contact.gatekeeper_port) or proxy.is_limited(job.user.proxy.chain):
        return None
    site = ServiceContact(job.contact.host, port, subject=job.contact.subject)
    with_retries((found := HttpsJob(Api(job.user, site), job.contact)).status)
    return found


@dataclass(frozen=True, kw_only=True)
class KeptResults:
    """What a job's status says of its results."""

    waiting: tuple[str, ...]
    directory: str
    expects_fetch: bool
    has_unsent_files: bool  # it has failed, and had files to stage out
    has_other_files: bool  # in the directory, which its owner has passed over
    is_cleaned: bool
    removed: tuple[str, ...]
    removed_at: datetime | None

    @property
    def has_files(self) -> bool:
        return "files" in self.waiting

    @property
    def loss(self) -> str:
        """A sentence that says what the site has deleted, and when."""
        when = f"{self.removed_at.astimezone():%Y-%m-%d %H:%M:%S}" if self.removed_at else ""
        what = printable(" and ".join(self.removed))
        return f"the site deleted its unfetched {what} at {when}, as its keep_results_days says"


def results_in(facts: Json) -> KeptResults:
    results = facts.get("results") or {}  # a status that has come over GRAM has none
    removed_at = results.get("removed_at")
    return KeptResults(
        waiting=tuple(results.get("waiting", ())),
        directory=results.get("directory") or "",
        expects_fetch=bool(results.get("expects_fetch")),
        has_unsent_files=bool(results.get("unsent")),
        has_other_files=bool(results.get("passed_over")),
        is_cleaned=bool(results.get("cleaned")),
        removed=tuple(results.get("removed", ())),
        removed_at=datetime.fromisoformat(removed_at) if removed_at else None,
    )


def status_in(facts: Json) -> Status:
    try:
        return from_json(facts)
    except (KeyError, TypeError, ValueError):
        raise GramError(Code.BAD_MESSAGE, "the site gave a status that we cannot read") from None
