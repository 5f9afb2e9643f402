"""The `gsiftp` scheme: FTP whose commands and data are protected by GSI (RFC 2228)."""

import base64
import binascii
import ftplib
import selectors
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from gass.access import PROXY_EXPIRED, Protection, trust_error
from gass.errors import TransferError
from gass.http import ByteStream, PlainStream
from gass.rules import own_host_error
from gass.schemes.ftp import FtpControl, FtpStorage, as_latin1
from gram.locations import Url
from gsi.channel import TlsChannel
from gsi.credential import Credential
from gsi.delegation import DELEGATE, NO_DELEGATION, sign_der_request
from gsi.errors import BrokenConnection, GsiError
from gsi.framing import take_all, take_byte, take_der
from gsi.proxy import remaining_path_length
from gsi.tls import TlsSession, context_for
from gsi.trust import Peer

T = TypeVar("T")

_MAX_ROUND_TRIPS = 10
_MAX_LINE_BYTES = 1 << 20


class _GsiControl(FtpControl):
    """A control connection that is encrypted once the GSI handshake has finished."""

    maxline = _MAX_LINE_BYTES

    def __init__(self, session: TlsSession) -> None:
        super().__init__()
        self.session, self.is_encrypted = session, False
        self._decrypted: deque[str] = deque()

    def exchange_until(self, take: Callable[[bytearray], T | None]) -> T:
        for _ in range(_MAX_ROUND_TRIPS):
            if (unit := take(self.session.inbox)) is not None:
                return unit
            self.exchange()
        raise BrokenConnection("the server does not support GSI")

    def exchange(self) -> None:
        reply = self.sendcmd(f"ADAT {base64.b64encode(self.session.outgoing()).decode()}")
        self.is_encrypted = reply.startswith("235")
        self._receive(reply.partition("ADAT=")[2])

    def putline(self, line: str) -> None:
        if self.is_encrypted:
            self.session.send(f"{line}\r\n".encode("latin-1"))
            line = f"ENC {base64.b64encode(self.session.outgoing()).decode()}"
        super().putline(line)

    def next_line(self) -> str:
        while self.is_encrypted and not self._decrypted:
            line = super().next_line()
            if not line.startswith(("631", "632", "633")):
                # Anyone could have sent an unprotected line, so it may only end the session.
                raise ftplib.error_temp(line)
            self._receive(line[4:])
            if self.session.inbox.rstrip(b"\0").endswith(b"\n") or line[3] == " ":
                text = (take_all(self.session.inbox) or b"").rstrip(b"\0").decode("latin-1")
                self._decrypted += text.replace("\r\n", "\n").removesuffix("\n").split("\n")
        return self._decrypted.popleft() if self._decrypted else super().next_line()

    def _receive(self, text: str) -> None:
        try:
            if data := base64.b64decode(text):
                self.session.receive(data)
        except binascii.Error:
            raise BrokenConnection("the server does not support GSI") from None


class GridFtpStorage(FtpStorage):
    """A connection to a GridFTP server."""

    _proxy: Credential | None = None  # set if data connections are authenticated
    _encrypts_data = False

    def _log_in(self, url: Url) -> FtpControl:
        if not (proxy := self._access.credential()):
            raise TransferError("gsiftp needs a proxy; run grid-proxy-init")
        if proxy.seconds_left <= 0:
            raise TransferError(PROXY_EXPIRED)
        # The server needs a delegated proxy to authenticate itself on the data connections.
        protection = self._access.data_protection
        delegates = protection is not Protection.NONE and remaining_path_length(proxy.chain) != 0
        control = _GsiControl(TlsSession(context_for(proxy), server_name=url.host))
        self._authenticate(control, url, proxy if delegates else None)
        control.login(as_latin1(url.user) or ":globus-mapping:", "dummy")
        with suppress(ftplib.error_perm):
            if delegates:
                control.voidcmd("DCAU A")
                self._proxy = proxy
                control.voidcmd("PBSZ 1048576")
                control.voidcmd("PROT P")
                self._encrypts_data = True
        if protection is Protection.REQUIRED and not self._encrypts_data:
            raise TransferError("the server will not encrypt the data; leave out -dcpriv")
        if not self._proxy:
            with suppress(ftplib.error_perm):
                control.voidcmd("DCAU N")
        return control

    def _authenticate(self, control: _GsiControl, url: Url, issuer: Credential | None) -> None:
        """Do the GSI handshake. If `issuer` is given, delegate a limited proxy from it."""
        session, access = control.session, self._access
        control.sock = access.connect(url, will_verify=True)
        must_be_owner = access.must_be_owner(url, control.sock)
        session.check_server_with(
            lambda chain: access.check_server(
                access.trust.verify(chain), url, must_be_owner=must_be_owner
            )
        )
        try:
            self._await_greeting(control)
            control.sendcmd("AUTH GSSAPI")
            control.exchange_until(lambda _: session.established or None)
        except (GsiError, ftplib.Error) as error:
            if must_be_owner:  # The user must not see even the server's greeting.
                raise own_host_error(url) from None
            if isinstance(error, ftplib.Error):
                raise
            raise trust_error(error) from None
        if session.is_tls13:
            control.exchange_until(take_byte)
        session.send(DELEGATE if issuer else NO_DELEGATION)
        if issuer:
            session.send(sign_der_request(control.exchange_until(take_der), issuer, limited=True))
        control.exchange_until(lambda _: control.is_encrypted or None)

    def _data_host(self, announced: str, peer: str) -> str:
        """Return the announced host, since a storage system often has separate data servers."""
        return peer if announced == "0.0.0.0" else announced

    def _start_data(self, control: FtpControl, data: PlainStream, url: Url) -> ByteStream:
        if not self._proxy:
            return super()._start_data(control, data, url)
        session = TlsSession(context_for(self._proxy), server_name=url.host)
        data.send(session.outgoing())
        # The server may refuse before it accepts the connection, or reply only after the handshake.
        with selectors.PollSelector() as selector:
            for connection in (control.sock, data.socket):
                selector.register(connection or 0, selectors.EVENT_READ)
            if not (ready := selector.select(data.socket.gettimeout())):
                raise TimeoutError
        if all(key.fileobj is control.sock for key, _ in ready):
            control.getresp()
        try:
            channel = TlsChannel(data.socket, session, self._access.trust, self._check_data_peer)
        except GsiError as error:
            raise trust_error(error) from None
        if self._encrypts_data:  # An encrypted data connection is ordinary TLS.
            return channel
        if session.is_tls13:
            channel.read(take_byte)
        channel.send(NO_DELEGATION)
        return data

    def _check_data_peer(self, peer: Peer) -> None:
        if peer.identity != self._access.identity:
            raise TransferError("the peer on the data connection does not have your identity")
