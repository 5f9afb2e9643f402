"""`gsiftp`: FTP whose commands travel inside GSI (RFC 2228), and whose data does too."""

import base64
import binascii
import ftplib
import selectors
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from gass.access import EXPIRED, Protection, untrusted
from gass.ftp import Control, Ftp, as_sent
from gass.http import Plain, Wire
from gass.rules import not_the_owner_s
from gass.storage import TransferError
from gram.locations import Url
from gsi.channel import Channel
from gsi.credential import Credential
from gsi.delegation import DELEGATE, NO_DELEGATION, answer_request
from gsi.errors import BrokenConnection, GsiError
from gsi.framing import take_all, take_byte, take_der
from gsi.proxy import further_proxies
from gsi.tls import Session, context_for
from gsi.trust import Peer

T = TypeVar("T")

_MAX_FLIGHTS = 10
_MAX_LINE_BYTES = 1 << 20


class _GsiControl(Control):
    maxline = _MAX_LINE_BYTES

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session, self.is_sealed = session, False
        self._opened: deque[str] = deque()

    def exchange_until(self, take: Callable[[bytearray], T | None]) -> T:
        for _ in range(_MAX_FLIGHTS):
            if (unit := take(self.session.inbox)) is not None:
                return unit
            self.exchange()
        raise BrokenConnection("the server does not speak GSI")

    def exchange(self) -> None:
        reply = self.sendcmd(f"ADAT {base64.b64encode(self.session.outgoing()).decode()}")
        self.is_sealed = reply.startswith("235")
        self._take_in(reply.partition("ADAT=")[2])

    def putline(self, line: str) -> None:
        if self.is_sealed:
            self.session.send(f"{line}\r\n".encode("latin-1"))
            line = f"ENC {base64.b64encode(self.session.outgoing()).decode()}"
        super().putline(line)

    def next_line(self) -> str:
        while self.is_sealed and not self._opened:
            if not (line := super().next_line()).startswith(("631", "632", "633")):
                # Anyone could have sent it, so it may end the session but not steer it.
                raise ftplib.error_temp(line)
            self._take_in(line[4:])
            if self.session.inbox.rstrip(b"\0").endswith(b"\n") or line[3] == " ":
                text = (take_all(self.session.inbox) or b"").rstrip(b"\0").decode("latin-1")
                self._opened += text.replace("\r\n", "\n").removesuffix("\n").split("\n")
        return self._opened.popleft() if self._opened else super().next_line()

    def _take_in(self, text: str) -> None:
        try:
            if data := base64.b64decode(text):
                self.session.receive(data)
        except binascii.Error:
            raise BrokenConnection("the server does not speak GSI") from None


class GridFtp(Ftp):
    def __init__(self) -> None:
        super().__init__()
        self._proxy: Credential | None = None  # set if data connections are authenticated
        self._is_private = False

    def _log_in(self, url: Url) -> Control:
        if not (proxy := self._access.credential()):
            raise TransferError("gsiftp needs a proxy; run grid-proxy-init")
        if proxy.seconds_left <= 0:
            raise TransferError(EXPIRED)
        # The server needs a proxy of ours to prove itself on the data connections.
        protection = self._access.data_protection
        delegates = protection is not Protection.NONE and further_proxies(proxy.chain) != 0
        control = _GsiControl(Session(context_for(proxy), server_name=url.host))
        self._authenticate(control, url, proxy if delegates else None)
        control.login(as_sent(url.user) or ":globus-mapping:", "dummy")
        with suppress(ftplib.error_perm):
            if delegates:
                control.voidcmd("DCAU A")
                self._proxy = proxy
                control.voidcmd("PBSZ 1048576")
                control.voidcmd("PROT P")
                self._is_private = True
        if protection is Protection.REQUIRED and not self._is_private:
            raise TransferError("the server will not encrypt the data; do without -dcpriv")
        if not self._proxy:
            with suppress(ftplib.error_perm):
                control.voidcmd("DCAU N")
        return control

    def _authenticate(self, control: _GsiControl, url: Url, giver: Credential | None) -> None:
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
            if must_be_owner:  # even its greeting is not for the user to see
                raise not_the_owner_s(url) from None
            if isinstance(error, ftplib.Error):
                raise
            raise untrusted(error) from None
        if session.is_tls13:
            control.exchange_until(take_byte)
        session.send(DELEGATE if giver else NO_DELEGATION)
        if giver:
            session.send(answer_request(control.exchange_until(take_der), giver, limited=True))
        control.exchange_until(lambda _: control.is_sealed or None)

    def _data_host(self, announced: str, peer: str) -> str:
        """A storage system's data often comes from another host than its door."""
        return peer if announced == "0.0.0.0" else announced

    def _opened(self, control: Control, data: Plain, url: Url) -> Wire:
        if not self._proxy:
            return super()._opened(control, data, url)
        session = Session(context_for(self._proxy), server_name=url.host)
        data.send(session.outgoing())
        # It may refuse before it takes the connection, or say nothing until after the handshake.
        with selectors.PollSelector() as either:
            for each in (control.sock, data.socket):
                either.register(each or 0, selectors.EVENT_READ)
            if not (ready := either.select(data.socket.gettimeout())):
                raise TimeoutError
        if all(key.fileobj is control.sock for key, _ in ready):
            control.getresp()
        try:
            channel = Channel(data.socket, session, self._access.trust, self._check_data_peer)
        except GsiError as error:
            raise untrusted(error) from None
        if self._is_private:  # which is plain TLS
            return channel
        if session.is_tls13:
            channel.read(take_byte)
        channel.send(NO_DELEGATION)
        return data

    def _check_data_peer(self, peer: Peer) -> None:
        if peer.identity != self._access.identity:
            raise TransferError("someone else has answered on the data connection")
