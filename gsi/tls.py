"""TLS with no I/O: a session takes bytes from the network and returns bytes to send.

The handshake proves only that the peer has the key of the chain that it sent. Do not trust a
peer until `TrustFolder.verify` has accepted that chain. Because verification is a separate step,
contexts stay valid when CAs change, and a site can tell a refused user the reason.
A client verifies as soon as it has the server's chain, before its own certificate is sent.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache

from OpenSSL import SSL, crypto

from gsi import framing
from gsi.credential import Credential
from gsi.errors import GsiError, connection_error

_BUFFER_BYTES = 1 << 18
_RECORD_BYTES = 1 << 14
_HTTP = b"http/1.1"

# After a block of this size has been freed, glibc stops returning freed buffers to the kernel.
# Otherwise the kernel would have to clear them again for each chunk of a transfer.
bytes(4 << 20)


def new_context(credential: Credential | None) -> SSL.Context:
    """Return a new TLS context. `credential` is None for a client that shows no certificate."""
    context = SSL.Context(SSL.TLS_METHOD)
    context.set_min_proto_version(SSL.TLS1_2_VERSION)
    # A resumed session has no chain to verify.
    context.set_options(SSL.OP_NO_TICKET | SSL.OP_NO_RENEGOTIATION)
    context.set_session_cache_mode(SSL.SESS_CACHE_OFF)
    context.set_verify(SSL.VERIFY_PEER, lambda *_: True)
    if credential is None:
        return context
    try:
        context.use_certificate(credential.certificate)
        for certificate in credential.chain[1:]:
            context.add_extra_chain_cert(certificate)
        context.use_privatekey(credential.key)
    except SSL.Error as error:
        raise GsiError(
            f"OpenSSL will not use this credential ({_reason(error)}); get one with a "
            "2048-bit key and a SHA-256 signature"
        ) from None
    return context


def offer_http(context: SSL.Context) -> None:
    """Offer HTTP to clients that request it by ALPN. No stock client does."""
    context.set_alpn_select_callback(
        lambda _, offered: _HTTP if _HTTP in offered else SSL.NO_OVERLAPPING_PROTOCOLS
    )


context_for = lru_cache(maxsize=256)(new_context)


class TlsSession:
    """One end of a TLS connection. Decrypted bytes collect in `inbox`."""

    def __init__(
        self, context: SSL.Context, *, server_name: str | None, request_http: bool = False
    ) -> None:
        """Start a session. A client passes the server's name, and a server passes None."""
        self.inbox = bytearray()
        self.established = self.is_http = self.closed_by_peer = False
        self.is_server = server_name is None
        self._check_server: Callable[[list[crypto.X509]], object] | None = None
        self._tls = SSL.Connection(context)
        if server_name is None:
            self._tls.set_accept_state()
        else:
            self._tls.set_tlsext_host_name(server_name.encode())
            if request_http:
                self._tls.set_alpn_protos([_HTTP])
            self._tls.set_connect_state()
            self._advance()

    def check_server_with(self, check: Callable[[list[crypto.X509]], object]) -> None:
        """Make `receive` pass the server's chain to `check`, which raises an error to refuse it."""
        self._check_server = check

    def receive(self, data: bytes) -> None:
        self._tls.bio_write(data)
        self._advance()

    def send(self, data: bytes) -> None:
        """Encrypt data, starting a new record. Stock peers depend on where records end."""
        try:
            self._tls.sendall(data)
        except SSL.Error as error:
            raise connection_error(f"TLS failed: {_reason(error)}") from None

    def finish(self) -> None:
        with suppress(SSL.Error):
            self._tls.shutdown()

    def outgoing(self) -> bytes:
        """Return the bytes that must now be sent to the peer."""
        if self._check_server and self.peer_chain():
            return b""  # The server is not verified, so do not send the client's certificate.
        chunks = []
        with suppress(SSL.WantReadError):
            while True:
                chunks.append(self._tls.bio_read(_BUFFER_BYTES))
        return b"".join(chunks)

    @property
    def is_tls13(self) -> bool:
        return self._tls.get_protocol_version() >= SSL.TLS1_3_VERSION

    def peer_chain(self) -> list[crypto.X509]:
        chain = self._tls.get_peer_cert_chain() or []
        # A server's copy of the chain lacks the client's own certificate.
        leaf = self._tls.get_peer_certificate() if self.is_server else None
        return [leaf, *chain] if leaf else chain

    def _advance(self) -> None:
        try:
            if not self.established:
                self._shake_hands()
                self.established = True
                self.is_http = self._tls.get_alpn_proto_negotiated() == _HTTP
                self._on_established()
            while True:
                self.inbox += self._tls.recv(_RECORD_BYTES)
        except SSL.WantReadError:
            pass
        except SSL.ZeroReturnError:
            self.closed_by_peer = True
        except SSL.Error as error:
            raise connection_error(f"TLS failed: {_reason(error)}") from None

    def _shake_hands(self) -> None:
        try:
            self._tls.do_handshake()
        except SSL.WantReadError:
            # Under TLS 1.2, a client's certificate goes out in the middle of the handshake.
            if self._check_server and self.peer_chain():
                self._apply_check()
            raise
        self._apply_check()

    def _apply_check(self) -> None:
        if self._check_server:
            self._check_server(self.peer_chain())
            self._check_server = None

    def _on_established(self) -> None:
        """Do what a subclass needs after the handshake."""


class GatekeeperSession(TlsSession):
    """The server's end of a connection to the gatekeeper, where GSI adds its own framing to TLS."""

    def __init__(self, context: SSL.Context) -> None:
        super().__init__(context, server_name=None)
        self._wire = bytearray()
        self._client_frames = False
        self._last_token = b""

    def receive(self, data: bytes) -> None:
        if self.is_http and not self._wire:  # An HTTP client never frames its records.
            super().receive(data)
            return
        self._wire += data
        self._client_frames |= framing.is_framed(self._wire)
        while (records := framing.take_records(self._wire)) is not None:
            if records:
                super().receive(records)

    def outgoing(self) -> bytes:
        token, self._last_token = self._last_token, b""
        return token + super().outgoing()

    def _on_established(self) -> None:
        # The C client waits for exactly one token after its Finished message, but TLS 1.3 sends
        # none. Some OpenSSL versions add tickets anyway, so send everything as one token.
        if self.is_tls13 and not self.is_http:
            self.send(b"\0")
            records = super().outgoing()
            self._last_token = framing.token(records) if self._client_frames else records


def _reason(error: SSL.Error) -> str:
    match error.args:
        case [[*_, (_, _, str(reason))]]:
            return reason
    return str(error)
