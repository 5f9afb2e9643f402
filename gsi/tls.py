"""TLS with no I/O: bytes from the network go in, and bytes for it come out.

The handshake proves only that the peer holds the key of the chain that it sent. Nothing may
be believed of a peer until `TrustFolder.verify` has passed that chain. Verifying afterwards
keeps contexts valid when CAs change, and lets a site tell a refused user the reason.
A client verifies as soon as it has the server's chain, before its own certificate is sent.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache

from OpenSSL import SSL, crypto

from gsi import framing
from gsi.credential import Credential
from gsi.errors import BrokenConnection, GsiError

_BUFFER = 1 << 18
_RECORD = 1 << 14
_HTTP = b"http/1.1"

# Once it has seen a block this large freed, glibc stops giving our buffers back to the kernel,
# which would have to clear them again for each chunk of a transfer.
bytes(4 << 20)


def new_context(credential: Credential | None) -> SSL.Context:
    """A client may have no credential to show."""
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
    """To clients that ask for it by ALPN, which no stock client does."""
    context.set_alpn_select_callback(
        lambda _, asked: _HTTP if _HTTP in asked else SSL.NO_OVERLAPPING_PROTOCOLS
    )


context_for = lru_cache(maxsize=256)(new_context)


class Session:
    """One end of a connection. Plain text collects in `inbox`."""

    def __init__(
        self, context: SSL.Context, *, server_name: str | None, asks_for_http: bool = False
    ) -> None:
        """A client names the server that it calls; a server passes None."""
        self.inbox = bytearray()
        self.established = self.is_http = False
        self.closed_by_peer = False
        self.is_server = server_name is None
        self._check_server: Callable[[list[crypto.X509]], object] | None = None
        self._tls = SSL.Connection(context)
        if server_name is None:
            self._tls.set_accept_state()
        else:
            self._tls.set_tlsext_host_name(server_name.encode("idna"))
            if asks_for_http:
                self._tls.set_alpn_protos([_HTTP])
            self._tls.set_connect_state()
            self._advance()

    def check_server_with(self, check: Callable[[list[crypto.X509]], object]) -> None:
        """Have `receive` pass the server's chain to `check`, which raises to refuse it."""
        self._check_server = check

    def receive(self, data: bytes) -> None:
        self._tls.bio_write(data)
        self._advance()

    def send(self, data: bytes) -> None:
        """Each call starts a new record. Stock peers depend on where records end."""
        try:
            self._tls.sendall(data)
        except SSL.Error as error:
            raise BrokenConnection(f"TLS failed: {_reason(error)}") from None

    def finish(self) -> None:
        with suppress(SSL.Error):
            self._tls.shutdown()

    def outgoing(self) -> bytes:
        if self._check_server and self.peer_chain():
            return b""  # the server has not passed, and our certificate may be in here
        chunks = []
        with suppress(SSL.WantReadError):
            while True:
                chunks.append(self._tls.bio_read(_BUFFER))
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
                self.inbox += self._tls.recv(_RECORD)
        except SSL.WantReadError:
            pass
        except SSL.ZeroReturnError:
            self.closed_by_peer = True
        except SSL.Error as error:
            raise BrokenConnection(f"TLS failed: {_reason(error)}") from None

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
        pass


class GatekeeperSession(Session):
    """The server's end on a gatekeeper's port, where GSI wraps TLS in habits of its own."""

    def __init__(self, context: SSL.Context) -> None:
        super().__init__(context, server_name=None)
        self._wire = bytearray()
        self._client_frames = False
        self._last_token = b""

    def receive(self, data: bytes) -> None:
        if self.is_http and not self._wire:  # no HTTP client frames its records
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
        # The C client awaits exactly one token after its Finished, and TLS 1.3 has none to
        # give. Some OpenSSL versions add tickets regardless, so all of it goes as one token.
        if self.is_tls13 and not self.is_http:
            self.send(b"\0")
            records = super().outgoing()
            self._last_token = framing.token(records) if self._client_frames else records


def _reason(error: SSL.Error) -> str:
    match error.args:
        case [[*_, (_, _, str(reason))]]:
            return reason
    return str(error)
