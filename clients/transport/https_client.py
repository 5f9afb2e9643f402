"""Requests to a gramway site's REST face, on connections that are kept open and reused."""

import json
import math
import os
import socket
import threading
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import Any
from urllib.parse import urlencode

from clients.transport.gram_client import REPLY_SECONDS, connect, open_channel, ping
from clients.transport.http_connection import HttpConnection, ResponseHead
from clients.transport.user import User, takes_no_tokens
from common import linux
from gram.contacts import DEFAULT_SERVICE, ServiceContact, host_and_port, is_ssh
from gram.errors import Code, GramError, NotSubmitted
from gram.job_json import Json
from gsi import delegation, proxy
from gsi.channel import CONNECT_SECONDS, TlsChannel
from gsi.credential import certificate_pem
from rsl.errors import printable, quoted

_MAX_RESPONSE_BYTES = 256 << 20
_MAX_IDLE = 16
_MIN_SECONDS = 0.001  # A time-out of 0 would make a socket non-blocking.

_Body = Json | bytes | Iterable[bytes] | None


class _Delegations:
    """The number of proxies that this process has delegated to a site, with its lock."""

    def __init__(self) -> None:
        self.lock, self.count = threading.Lock(), 0


_DELEGATIONS: dict[tuple[str, int], _Delegations] = {}
_CLIENTS = weakref.WeakSet["HttpsClient"]()


def _leave_connections_to_parent() -> None:
    """Drop a forked child's connections, since a TLS session breaks if two processes use it."""
    _DELEGATIONS.clear()
    for api in _CLIENTS:
        for channel in (*api._busy, *(http.channel for http in api._idle)):
            channel.close()  # This closes only the child's descriptor.
        api._idle, api._busy, api._lock = [], set(), threading.Lock()


os.register_at_fork(after_in_child=_leave_connections_to_parent)


def prefers_https(user: User, site: ServiceContact) -> bool:
    """True if the client should ask a site for HTTPS.

    A limited proxy always uses GRAM. It may do more there, and its rights must not depend on the
    protocol that the client chooses.
    """
    wants_gram = _wants_gram()
    if is_ssh(site.host) or (user := user.at(site.host, site.port)).token:
        return True
    return not (proxy.is_limited(user.proxy.chain) or wants_gram)


def how_to_get_https() -> str:
    """Return the hint for a user whose client uses GRAM at a gramway site."""
    return "unset GRAMWAY_PROTOCOL" if _wants_gram() else "run grid-proxy-init for a full proxy"


def _wants_gram() -> bool:
    protocol = os.environ.get("GRAMWAY_PROTOCOL", "").strip()
    if protocol.lower() not in ("", "gram", "https"):
        message = f"GRAMWAY_PROTOCOL is {quoted(protocol)}; set it to gram or https, or unset it"
        raise GramError(Code.NOT_IMPLEMENTED, message)
    return protocol.lower() == "gram"


class HttpsResponse:
    """A response whose head has arrived, and whose body can be read."""

    def __init__(self, connection: HttpConnection, head: ResponseHead) -> None:
        self._connection, self.is_taken_over = connection, False
        self.status, self.headers = head

    def chunks(self) -> Iterator[bytes]:
        return self._connection.body()

    def json(self) -> Any:
        data = bytearray()
        for chunk in self.chunks():
            data += chunk
            if len(data) > _MAX_RESPONSE_BYTES:
                break
        try:
            return json.loads(data) if data else None
        except (ValueError, RecursionError):
            message = "the site's response is not JSON; check the port"
            raise GramError(Code.BAD_MESSAGE, message) from None

    def take_over(self) -> TlsChannel:
        """Return the connection after a change of protocol. The caller must close it."""
        self.is_taken_over = True
        return self._connection.channel


class HttpsClient:
    """A pool of connections to one site. Any thread may use it. Every error is a `GramError`."""

    def __init__(
        self,
        user: User,
        site: ServiceContact,
        connection: TlsChannel | None = None,
        unreachable: Code = Code.CANNOT_CONNECT,
    ) -> None:
        self.user, self.site, self._unreachable = user.at(site.host, site.port), site, unreachable
        self._idle = [HttpConnection(connection)] if connection else []
        self._busy: set[TlsChannel] = set()
        self._lock, self.is_retired = threading.Lock(), False
        _CLIENTS.add(self)

    def clone(self) -> "HttpsClient":
        """Return a client for the same site and user, with connections of its own."""
        return HttpsClient(self.user, self.site, None, self._unreachable)

    def take_idle_from(self, other: "HttpsClient") -> None:
        """Take over an idle connection of another client of the site, if this one has none."""
        with other._lock, self._lock:
            if other._idle and not self._idle and not self.is_retired:
                self._idle.append(other._idle.pop())

    def close(self) -> None:
        """Close all connections. Requests in progress fail, and a later request connects again."""
        with self._lock:
            idle, self._idle = self._idle, []
            for channel in self._busy:
                with suppress(OSError):
                    channel.socket.shutdown(socket.SHUT_RDWR)
        for http in idle:
            http.channel.close()

    def retire(self) -> None:
        """Close permanently, so that a thread that was about to connect leaves nothing open."""
        self.is_retired = True
        self.close()

    def call(self, method: str, path: str, body: _Body = None, /, **query: object) -> Any:
        """Send a request, and return the JSON body of its response."""
        with self.exchange(method, path, query, body=body) as response:
            return response.json()

    @contextmanager
    def exchange(
        self,
        method: str,
        path: str,
        query: Mapping[str, object],
        headers: Mapping[str, str] = {},
        body: _Body = None,
        *,
        no_timeout: bool = False,
        deadline: float = math.inf,
    ) -> Iterator[HttpsResponse]:
        """Send a request, and yield its response. An error response raises `GramError`.

        The caller's block must not raise a `ConnectionError` of its own. A site that has not
        responded by the monotonic `deadline` counts as unreachable.
        """
        if is_ssh(self.site.host):
            self._log_in_for(method, path)
        if self.user.token:
            headers = {**headers, "Authorization": f"Bearer {self.user.token.current().text}"}
        texts = {key: _query_text(value) for key, value in query.items() if value is not None}
        target = f"/v1{path}?{urlencode(texts, doseq=True, errors='surrogateescape')}".rstrip("?")
        http, response = self._acquire(deadline), None
        set_timeout = http.channel.socket.settimeout
        try:
            with self.user.translating_errors(self.site.host, self.site.port):
                set_timeout(_timeout(deadline, REPLY_SECONDS))
                response = HttpsResponse(http, self._send(http, method, target, headers, body))
                if response.status >= 300:
                    raise error_in(response.json())
                set_timeout(None if no_timeout else _timeout(deadline, REPLY_SECONDS))
                yield response
        finally:
            self._release(http, may_close=not (response and response.is_taken_over))

    def sign_offer(self, *, limited: bool) -> Json:
        """Ask the site for a new key and sign a proxy for it. Return `offer` and `certificate`."""
        offer = self.call("POST", "/delegations")
        with self.user.translating_errors(self.site.host, self.site.port):
            signed = delegation.sign_pem_request(offer["request"], self.user.proxy, limited=limited)
        return {"offer": offer["offer"], "certificate": certificate_pem(signed).decode()}

    def submit(self, path: str, body: Json, account: str | None, *, limited: bool) -> Json:
        """Post a submission, and delegate a proxy only if the site has no suitable one."""
        delegations = _DELEGATIONS.setdefault((self.site.host, self.site.port), _Delegations())
        while True:
            before = delegations.count
            try:
                return dict(self.call("POST", path, body))
            except GramError as error:
                if error.code != Code.NO_DELEGATION:
                    raise
            with delegations.lock:  # A delegation costs the site a key, so threads share one.
                if delegations.count == before:
                    signed = self.sign_offer(limited=limited)
                    signed |= {"account": account} if account else {}
                    self.call("PUT", f"/delegations/{signed.pop('offer')}", signed)
                    delegations.count += 1
                    return dict(self.call("POST", path, body))

    def _log_in_for(self, method: str, path: str) -> None:
        """Log in to an SSH site's cluster, unless the site itself has all that a request needs."""
        from clients.ssh.site import ssh_site

        if method == "POST" and path in ("/jobs", "/batches"):
            ssh_site(self.site.host).log_in()
        elif method != "GET" or path.endswith(("/file", "/folder", "/info")):
            ssh_site(self.site.host).try_to_log_in()

    def _send(
        self,
        http: HttpConnection,
        method: str,
        target: str,
        headers: Mapping[str, str],
        body: _Body,
    ) -> ResponseHead:
        fields = {"Host": host_and_port(self.site.host, self.site.port), **headers}
        if isinstance(body, dict):
            body, fields["Content-Type"] = json.dumps(body).encode(), "application/json"
        if body is None or isinstance(body, bytes):
            return http.request(method, target, fields, body or b"")
        return http.upload(method, target, fields, body)

    def _acquire(self, deadline: float) -> HttpConnection:
        with self._lock:
            while self._idle:
                http = self._idle.pop()
                if not linux.is_closed_by_peer(http.channel.socket):
                    self._busy.add(http.channel)
                    return http
                http.channel.close()
        seconds = _timeout(deadline, CONNECT_SECONDS)
        channel = connect(
            self.user, self.site, self._unreachable, request_http=True, seconds=seconds
        )
        if not channel.session.is_http:
            channel.close()
            where = host_and_port(self.site.host, self.site.port)
            message = f"this operation needs a gramway site, and {where} is stock Globus"
            raise GramError(Code.NOT_IMPLEMENTED, message)
        with self._lock:
            if self.is_retired:
                channel.close()
                raise GramError(Code.NOT_NOW, "the connection to the site has been closed")
            self._busy.add(channel)
        return HttpConnection(channel)

    def _release(self, http: HttpConnection, *, may_close: bool) -> None:
        with self._lock:
            self._busy.discard(http.channel)
            if http.is_reusable and len(self._idle) < _MAX_IDLE and not self.is_retired:
                self._idle.append(http)
            elif may_close:
                http.channel.close()


def issuers_of(user: User, site: ServiceContact) -> list[Json]:
    """Return the issuers whose tokens a site takes. This shows the site no credential."""
    address = host_and_port(site.host, site.port)
    with open_channel(user, None, site) as channel, user.translating_errors(site.host, site.port):
        if not channel.session.is_http:
            raise takes_no_tokens(address)
        http = HttpConnection(channel)
        match HttpsResponse(http, http.request("GET", "/v1/login", {"Host": address})).json():
            case {"address": str(own), "issuers": list(issuers)} if all(map(_is_issuer, issuers)):
                if issuers and own.lower() != address.lower():  # Its jobs would need another login.
                    message = f"the site calls itself {quoted(own)}; log in with that address"
                    raise GramError(Code.BAD_SERVICE_CONTACT, message)
                return issuers
    return []  # An earlier version of gramway has no such route.


def _is_issuer(value: Any) -> bool:
    match value:
        case {"name": str(), "url": str(), "client_id": str() | None, "audiences": [_, *_]}:
            lists = value["audiences"], value.get("scopes")
            return all(type(texts) is list and set(map(type, texts)) <= {str} for texts in lists)
    return False


def check_access(user: User, site: ServiceContact) -> None:
    """Raise `GramError` unless the user is mapped at a site, and the contact's service exists."""
    if not user.at(site.host, site.port).token:
        return ping(user, site)
    service, _, account = site.service.lower().partition("@")
    with closing(HttpsClient(user, site)) as api:
        info = api.call("GET", "/info", seconds=0, account=account or None)
    if service not in [DEFAULT_SERVICE, *(names := [item["name"] for item in info["services"]])]:
        message = f"the site has no service {quoted(service)}; use one of {', '.join(names)}"
        raise GramError(Code.UNKNOWN_SERVICE, printable(message))


def _query_text(value: object) -> object:
    return str(value).lower() if isinstance(value, bool) else value


def _timeout(deadline: float, longest: float) -> float:
    return max(_MIN_SECONDS, min(deadline - time.monotonic(), longest))


def error_in(body: Any) -> GramError:
    try:
        problem = body["error"]
        kind = NotSubmitted if "not_submitted" in problem else GramError
        return kind(problem["code"], printable(problem["message"]), problem.get("offset"))
    except (TypeError, KeyError, ValueError):
        return GramError(Code.BAD_MESSAGE, "the site refused the request with an invalid response")
