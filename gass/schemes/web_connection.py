"""A reusable HTTP connection to a server: plain, TLS, or through a relay."""

import errno
import select
import socket
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial

import h11

from gass.access import PROXY_EXPIRED, StorageAccess, trust_error
from gass.errors import TransferError, TryLater
from gass.http import FOLDER_HEADER, ByteStream, HttpChannel, PlainStream, header, retry_after
from gass.relay import connect_relay, is_relayed
from gass.rules import own_host_error
from gass.schemes import web_proxy
from gass.storage import folder_error
from gram import VERSION
from gram.contacts import host_and_port
from gram.locations import DEFAULT_PORTS, Url
from gsi.channel import TlsChannel
from gsi.credential import Credential
from gsi.errors import (
    BrokenConnection,
    GsiError,
    OutsideGridTrust,
    TlsAlert,
    TruncatedMessage,
    UntrustedCa,
)
from gsi.tls import TlsSession, context_for
from gsi.trust import NO_TRUSTED_ISSUER
from rsl.errors import printable

REDIRECTS = (301, 302, 303, 307, 308)

_TEMPORARY_STATUSES = (408, 423, 425, 429, 500, 502, 503, 504)
_MAX_SKIPPED_BYTES = 1 << 20
_RENEW_TOKEN = "give the job a new one with gramway renew --storage-token"
_TOKEN_NOT_SHOWN = "; it was not shown the storage token, since it is not named for that token"


class WebConnection:
    """The client's end of one HTTP connection."""

    def __init__(self, access: StorageAccess, url: Url, *, with_credentials: bool = True) -> None:
        self.is_own = is_relayed(url)  # True if the server has the user's identity, as GASS has
        self._has_expired = self._must_be_owner = False
        self._storage_token, self._token_hint = access.storage_token, ""
        self._web_proxy = None if is_relayed(url) else web_proxy.proxy_for(access, url)
        is_forwarded = self._web_proxy and url.scheme == "http"
        self._responder = "the server or the web proxy" if is_forwarded else "the server"
        self._headers = {
            "Host": host_and_port(url.host, url.port).removesuffix(f":{DEFAULT_PORTS[url.scheme]}"),
            "User-Agent": f"gramway/{VERSION}",
        }
        if url.user and with_credentials:
            self._headers["Authorization"] = web_proxy.basic_login(url)
        self._wire = self._open(access, url, with_credentials and access.sends_proxy_to_web)
        self.socket = self._wire.socket
        self.socket.settimeout(access.rules.stall_seconds)
        self._http = HttpChannel(self._wire, h11.CLIENT)

    @property
    def is_reusable(self) -> bool:
        is_done = self._http.machine.states == {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}
        watch = select.poll()
        watch.register(self.socket, select.POLLIN)  # An idle socket is readable only if closed.
        return is_done and not watch.poll(0)

    def start(self, method: str, url: Url, headers: Mapping[str, str]) -> None:
        if self._http.machine.our_state is h11.DONE:
            self._http.machine.start_next_cycle()
        target, fields = url.target, self._token_header(url) | self._headers | dict(headers)
        if self._web_proxy and url.scheme == "http":
            target = f"http://{host_and_port(url.host, url.port)}{url.target}"
            fields |= web_proxy.headers_for(self._web_proxy)
        self._send(h11.Request(method=method, target=target, headers=list(fields.items())))

    def _token_header(self, url: Url) -> dict[str, str]:
        """Return the header with the job's storage token, if this server may see the token."""
        token = self._storage_token()
        if not token.is_for(url):
            self._token_hint = _TOKEN_NOT_SHOWN if token.text and url.scheme == "https" else ""
            return {}
        if error := token.expiry_error():
            raise TransferError(f"{error}; {_RENEW_TOKEN}")
        self._token_hint = f"; it refused the storage token, so {_RENEW_TOKEN}"
        return {"Authorization": f"Bearer {token.text}"}

    def write(self, data: bytes) -> None:
        self._send(h11.Data(data))

    def early_response(self, seconds: float) -> h11.Response | None:
        """Return the response to `Expect: 100-continue`, or None if the body may be sent.

        Raise `TimeoutError` if the server is silent for `seconds`.
        """
        before = self.socket.gettimeout()
        self.socket.settimeout(seconds)
        try:
            event = self._next_event()
        finally:
            self.socket.settimeout(before)
        return self.checked(event) if isinstance(event, h11.Response) else None

    def finish(self) -> h11.Response:
        """End the request and return its response, which is a success or a redirect."""
        self._send(h11.EndOfMessage())
        return self.checked(self._response())

    def body(self) -> Iterator[bytes]:
        return self._http.body()

    def skip_body(self) -> None:
        """Read and discard a short body, so that the connection can be reused."""
        skipped = 0
        if self._http.machine.our_state is h11.DONE:  # and not MUST_CLOSE
            with suppress(ConnectionError):
                for chunk in self.body():
                    skipped += len(chunk)
                    if skipped > _MAX_SKIPPED_BYTES:
                        return

    def checked(self, response: h11.Response) -> h11.Response:
        """Return a success or a redirect. For any other response, raise the matching error."""
        if (status := response.status_code) < 300 or status in REDIRECTS:
            return response
        if header(response, FOLDER_HEADER):
            raise folder_error()
        reason = printable(response.reason.decode("latin-1")[:200])
        text = f"{self._responder} replied {status} {reason}".rstrip()
        if self._has_expired and status in (400, 401, 403):
            raise TransferError(PROXY_EXPIRED)
        text += self._token_hint if status in (401, 403) else ""
        text += "; the folder may be missing, or permission denied" if status == 409 else ""
        if status in _TEMPORARY_STATUSES:
            if (seconds := retry_after(response)) > 0:
                raise TryLater(f"{text}, and asks for a wait of {seconds:,.0f} s", seconds)
            raise ConnectionError(text)
        raise (FileNotFoundError(errno.ENOENT, text) if status == 404 else HttpError(status, text))

    def close(self) -> None:
        self.socket.close()

    def _send(self, event: h11.Event) -> None:
        try:
            self._http.send(event)
        except (BrokenPipeError, ConnectionResetError):
            response = None
            with suppress(ConnectionError):
                response = self._response()  # The server may have sent the cause before closing.
            if response:
                self.checked(response)
            raise

    def _response(self) -> h11.Response:
        for _ in range(10):
            if isinstance(response := self._next_event(), h11.Response):
                return response
        raise BrokenConnection("the server sent too many interim responses")

    def _next_event(self) -> h11.Response | h11.InformationalResponse:
        try:
            if isinstance(event := self._http.next_event(), h11.ConnectionClosed):
                raise TruncatedMessage("the transfer was cut short")
        except ConnectionError as error:
            raise self._explain(error) from None
        assert isinstance(event, h11.Response | h11.InformationalResponse)
        return event

    def _explain(self, error: ConnectionError) -> OSError:
        if self._has_expired:
            return TransferError(PROXY_EXPIRED)
        if isinstance(error, TlsAlert):
            hint = "if it needs no proxy, add (stage_with_proxy=no)"
            return TransferError(f"the server refused your proxy ({error}); {hint}")
        if isinstance(error, TruncatedMessage):
            return NoResponse("the server closed the connection without a response")
        return error

    def _open(self, access: StorageAccess, url: Url, sends_proxy: bool) -> ByteStream:
        if is_relayed(url):
            return PlainStream(connect_relay(access.relay_address, access.identity, url))
        if url.scheme == "http":
            return PlainStream(
                access.connect(self._web_proxy or url, is_checked=bool(self._web_proxy))
            )
        proxy = access.credential() if sends_proxy else None
        self._has_expired = bool(proxy and proxy.seconds_left <= 0)
        try:
            return self._open_grid(access, url, None if self._has_expired else proxy)
        except GsiError as error:
            if isinstance(error, OutsideGridTrust) and not self._must_be_owner:
                with self._connect_for_tls(access, url) as connection:
                    if not self._must_be_owner:  # DNS may have returned another address.
                        return _open_public(connection, url, error)
            if self._has_expired:
                raise TransferError(PROXY_EXPIRED) from None
            raise (own_host_error(url) if self._must_be_owner else trust_error(error)) from None
        except ConnectionError as error:
            raise self._explain(error) from None

    def _open_grid(self, access: StorageAccess, url: Url, proxy: Credential | None) -> TlsChannel:
        session = TlsSession(context_for(proxy), server_name=url.host)
        connection = self._connect_for_tls(access, url)
        check = partial(access.check_server, url=url, must_be_owner=self._must_be_owner)
        channel = TlsChannel(connection, session, access.trust, check)
        self.is_own = channel.peer.identity == access.identity
        return channel

    def _connect_for_tls(self, access: StorageAccess, url: Url) -> socket.socket:
        if self._web_proxy and (tunnel := web_proxy.open_tunnel(access, self._web_proxy, url)):
            return tunnel
        connection = access.connect(url, will_verify=True)
        self._must_be_owner = access.must_be_owner(url, connection)
        return connection


class HttpError(TransferError):
    """An HTTP response that reports a permanent error."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status


class NoResponse(BrokenConnection):
    """The server closed the connection without sending a response."""


def _open_public(connection: socket.socket, url: Url, grid_error: GsiError) -> ByteStream:
    """Start TLS with the system's CAs and no proxy, for a server that no grid CA has signed."""
    import ssl

    try:
        context = ssl.create_default_context()
        return PlainStream(context.wrap_socket(connection, server_hostname=url.host))
    except ssl.SSLCertVerificationError as error:
        if error.verify_code not in NO_TRUSTED_ISSUER:
            raise trust_error(GsiError(error.verify_message)) from None
        raise trust_error(_with_web_advice(grid_error)) from None
    except ssl.SSLError as error:
        raise BrokenConnection(f"TLS failed: {error.reason}") from None


def _with_web_advice(error: GsiError) -> GsiError:
    """Return the error for a web server, whose CA need not be a grid CA."""
    if not isinstance(error, UntrustedCa):
        return error
    return GsiError(
        f'its CA "{error.name}" is neither in {error.folder} nor among the system\'s CAs; '
        "ask the admin of the machine that makes the transfer to add it, or on your own machine "
        "set SSL_CERT_FILE to the CA's certificate"
    )
