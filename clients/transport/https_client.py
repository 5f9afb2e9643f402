"""Requests to a gramway site's HTTPS face, on connections that are kept for the next."""

import json
import math
import os
import socket
import threading
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlencode

import h11

from clients.transport.gram_client import dial
from clients.transport.user import REPLY_SECONDS, User
from common import linux
from gass.http import HttpChannel, header
from gram.contacts import ServiceContact, host_and_port
from gram.errors import Code, GramError, NotSubmitted
from gram.job_json import Json
from gsi import delegation, proxy
from gsi.channel import CONNECT_SECONDS, TlsChannel
from gsi.credential import certificate_pem
from rsl.errors import printable

_MAX_ANSWER_BYTES = 256 << 20
_MOST_IDLE = 16
_LEAST_SECONDS = 0.001  # a socket takes a time-out of 0 to mean that it must not block


@dataclass
class _Turn:
    lock: threading.Lock = field(default_factory=threading.Lock)
    count: int = 0


_DELEGATING: dict[tuple[str, int], _Turn] = {}
_ALL = weakref.WeakSet["Api"]()


def _leave_connections_to_parent() -> None:
    """A TLS session breaks if two processes use it, so a forked child connects for itself."""
    _DELEGATING.clear()
    for api in _ALL:
        for channel in (*api._busy, *(channel for channel, _ in api._idle)):
            channel.close()  # only the child's descriptor
        api._idle, api._busy, api._lock = [], set(), threading.Lock()


os.register_at_fork(after_in_child=_leave_connections_to_parent)


def prefers_https(user: User) -> bool:
    """A limited proxy may do more over GRAM, and must mean the same whichever we use."""
    is_refused = os.environ.get("GRAMWAY_PROTOCOL", "").strip().lower() == "gram"
    return not is_refused and not proxy.is_limited(user.proxy.chain)


class Answer:
    def __init__(
        self, http: HttpChannel, channel: TlsChannel, head: h11.Response | h11.InformationalResponse
    ) -> None:
        self._http, self._channel, self._head = http, channel, head
        self.status = head.status_code
        self.is_taken_over = False

    def header(self, name: str) -> str | None:
        return header(self._head, name)

    def chunks(self) -> Iterator[bytes]:
        return self._http.body()

    def json(self) -> Any:
        data = bytearray()
        for chunk in self.chunks():
            data += chunk
            if len(data) > _MAX_ANSWER_BYTES:
                break
        try:
            return json.loads(data) if data else None
        except (ValueError, RecursionError):
            raise GramError(
                Code.BAD_MESSAGE, "the site's answer is not JSON; check the port"
            ) from None

    def take_over(self) -> TlsChannel:
        """After a change of protocol. The caller closes it."""
        self._channel.session.inbox[:0] = self._http.machine.trailing_data[0]
        self.is_taken_over = True
        return self._channel


class Api:
    """Any thread may use it. Every fault is a `GramError`."""

    def __init__(
        self,
        user: User,
        site: ServiceContact,
        first: TlsChannel | None = None,
        unreachable: Code = Code.CANNOT_CONNECT,
    ) -> None:
        self.user, self.site, self._unreachable = user, site, unreachable
        self._idle = [(first, HttpChannel(first, h11.CLIENT))] if first else []
        self._busy: set[TlsChannel] = set()
        self._lock, self._is_retired = threading.Lock(), False
        _ALL.add(self)

    def another(self) -> "Api":
        return Api(self.user, self.site, None, self._unreachable)

    def take_spare_of(self, other: "Api") -> None:
        """An idle connection of another's to the same site, if we have none."""
        with other._lock, self._lock:
            if other._idle and not self._idle and not self._is_retired:
                self._idle.append(other._idle.pop())

    def close(self) -> None:
        """Requests that are under way fail. A later one connects anew."""
        with self._lock:
            idle, self._idle = self._idle, []
            for channel in self._busy:
                with suppress(OSError):
                    channel.socket.shutdown(socket.SHUT_RDWR)
        for channel, _ in idle:
            channel.close()

    def retire(self) -> None:
        """Close for good, so that a thread that was about to connect leaves nothing open."""
        self._is_retired = True
        self.close()

    def ask(
        self, method: str, path: str, body: Json | bytes | None = None, /, **query: object
    ) -> Any:
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        kind = {"Content-Type": "application/json"} if isinstance(body, dict) else {}
        with self.exchange(method, path, query, kind, data) as answer:
            return answer.json()

    @contextmanager
    def exchange(
        self,
        method: str,
        path: str,
        query: Mapping[str, object],
        headers: Mapping[str, str] = {},
        body: bytes | Iterable[bytes] | None = None,
        *,
        is_patient: bool = False,
        deadline: float = math.inf,
    ) -> Iterator[Answer]:
        """Do nothing inside it that can raise a `ConnectionError` of its own.

        A site that is silent at the monotonic `deadline` counts as out of reach.
        """
        given = {key: value for key, value in query.items() if value is not None}
        texts = {
            key: str(each).lower() if isinstance(each, bool) else each
            for key, each in given.items()
        }
        target = f"/v1{path}?{urlencode(texts, doseq=True, errors='surrogateescape')}".rstrip("?")
        (channel, http), answer = self._take(deadline), None
        try:
            with self.user.faults_of(self.site.host, self.site.port):
                channel.socket.settimeout(_until(deadline, REPLY_SECONDS))
                answer = Answer(http, channel, self._send(http, method, target, headers, body))
                if answer.status >= 300:
                    raise refusal_in(answer.json())
                channel.socket.settimeout(None if is_patient else _until(deadline, REPLY_SECONDS))
                yield answer
        finally:
            self._give_back(channel, http, is_ours=not (answer and answer.is_taken_over))

    def sign_offer(self, *, limited: bool) -> Json:
        """A proxy on a new key of the site's, as `offer` and `certificate`."""
        offer = self.ask("POST", "/delegations")
        with self.user.faults_of(self.site.host, self.site.port):
            signed = delegation.sign_pem_request(offer["request"], self.user.proxy, limited=limited)
        return {"offer": offer["offer"], "certificate": certificate_pem(signed).decode()}

    def submit(self, path: str, body: Json, account: str | None, *, limited: bool) -> Json:
        """Delegates only if the site does not hold a proxy that will do."""
        turn = _DELEGATING.setdefault((self.site.host, self.site.port), _Turn())
        while True:
            before = turn.count
            try:
                return dict(self.ask("POST", path, body))
            except GramError as error:
                if error.code != Code.NO_DELEGATION:
                    raise
            with turn.lock:  # each costs the site a key, and another thread's may do for us
                if turn.count == before:
                    signed = self.sign_offer(limited=limited)
                    signed |= {"account": account} if account else {}
                    self.ask("PUT", f"/delegations/{signed.pop('offer')}", signed)
                    turn.count += 1
                    return dict(self.ask("POST", path, body))

    def _send(
        self,
        http: HttpChannel,
        method: str,
        target: str,
        headers: Mapping[str, str],
        body: bytes | Iterable[bytes] | None,
    ) -> h11.Response | h11.InformationalResponse:
        fields = {"Host": host_and_port(self.site.host, self.site.port), **headers}
        if body is None or isinstance(body, bytes):
            fields |= {"Content-Length": str(len(body))} if body else {}
            request = h11.Request(method=method, target=target, headers=list(fields.items()))
            http.send(request, *([h11.Data(body)] if body else []), h11.EndOfMessage())
            return _head(http)
        # So that a refusal comes before a large file has been sent in vain.
        fields |= {"Transfer-Encoding": "chunked", "Expect": "100-continue"}
        http.send(h11.Request(method=method, target=target, headers=list(fields.items())))
        if (head := _head(http)).status_code != 100:
            return head
        with suppress(BrokenPipeError, ConnectionResetError):  # it may have said why
            for chunk in body:
                http.send(h11.Data(chunk))
            http.send(h11.EndOfMessage())
        return _head(http)

    def _take(self, deadline: float) -> tuple[TlsChannel, HttpChannel]:
        with self._lock:
            while self._idle:
                channel, http = self._idle.pop()
                if not linux.is_closed_by_peer(channel.socket):
                    self._busy.add(channel)
                    return channel, http
                channel.close()
        seconds = _until(deadline, CONNECT_SECONDS)
        channel = dial(self.user, self.site, self._unreachable, request_http=True, seconds=seconds)
        if not channel.session.is_http:
            channel.close()
            where = host_and_port(self.site.host, self.site.port)
            raise GramError(
                Code.NOT_IMPLEMENTED, f"that needs a gramway site, and {where} is stock Globus"
            )
        with self._lock:
            if self._is_retired:
                channel.close()
                raise GramError(Code.NOT_NOW, "the connection to the site has been closed")
            self._busy.add(channel)
        return channel, HttpChannel(channel, h11.CLIENT)

    def _give_back(self, channel: TlsChannel, http: HttpChannel, *, is_ours: bool) -> None:
        with self._lock:
            self._busy.discard(channel)
            is_reusable = http.machine.states == {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}
            if is_reusable and len(self._idle) < _MOST_IDLE and not self._is_retired:
                http.machine.start_next_cycle()
                self._idle.append((channel, http))
            elif is_ours:
                channel.close()


def _until(deadline: float, most: float) -> float:
    return max(_LEAST_SECONDS, min(deadline - time.monotonic(), most))


def _head(http: HttpChannel) -> h11.Response | h11.InformationalResponse:
    if not isinstance(head := http.next_event(), h11.Response | h11.InformationalResponse):
        raise ConnectionResetError("the site hung up")
    return head


def refusal_in(answer: Any) -> GramError:
    try:
        problem = answer["error"]
        kind = NotSubmitted if "not_submitted" in problem else GramError
        return kind(problem["code"], printable(problem["message"]), problem.get("offset"))
    except (TypeError, KeyError, ValueError):
        return GramError(Code.BAD_MESSAGE, "the site refused, but not as a gramway site does")
