"""The person at the keyboard: their proxy, the CAs that they trust, and their connections."""

import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

from gram.contacts import host_and_port
from gram.errors import Code, GramError
from gsi.channel import CONNECT_SECONDS, TlsChannel
from gsi.credential import Credential, current_proxy
from gsi.errors import BrokenConnection, GsiError, TlsAlert
from gsi.names import one_line
from gsi.proxy import identity_of
from gsi.trust import Peer, TrustFolder

REPLY_SECONDS = 120.0


@dataclass(frozen=True)
class User:
    proxy: Credential
    trust: TrustFolder

    @classmethod
    def from_environment(cls) -> Self:
        """Raises `GsiError`."""
        return cls(current_proxy(), TrustFolder.default())

    @property
    def identity(self) -> str:
        return one_line(identity_of(self.proxy.chain))

    @contextmanager
    def calling(
        self, host: str, port: int, unreachable: Code, check_peer: Callable[[Peer], object]
    ) -> Iterator[TlsChannel]:
        """A connection on which every fault is a `GramError`."""
        with (
            self.faults_of(host, port),
            self.connect(host, port, unreachable, check_peer) as channel,
        ):
            yield channel

    @contextmanager
    def faults_of(self, host: str, port: int) -> Iterator[None]:
        where = host_and_port(host, port)
        try:
            yield
        except GsiError as error:
            raise GramError(Code.NOT_AUTHORIZED, str(error)) from None
        except TimeoutError:
            message = f"{where} stopped answering; try again, or tell its admin"
            raise GramError(Code.CONNECTION_BROKE, message) from None
        except ConnectionError as error:
            _check_for_alert(where, error)
            message = f"the connection to {where} broke ({error.strerror or error}); try again"
            raise GramError(Code.CONNECTION_BROKE, message) from None

    def connect(
        self,
        host: str,
        port: int,
        unreachable: Code,
        check_peer: Callable[[Peer], object],
        *,
        request_http: bool = False,
        seconds: float = CONNECT_SECONDS,
    ) -> TlsChannel:
        where = host_and_port(host, port)
        try:
            channel = TlsChannel.connect(
                host,
                port,
                self.proxy,
                self.trust,
                check_peer,
                request_http=request_http,
                seconds=seconds,
            )
            channel.socket.settimeout(REPLY_SECONDS)
            return channel
        except socket.gaierror:
            message = f"there is no host called {host}; check the contact"
        except ConnectionRefusedError:
            message = f"nothing listens at {where}; check the port, and that the site is running"
        except BrokenConnection as error:
            _check_for_alert(where, error)
            message = f"{where} does not answer as a grid site does ({error}); check the port"
        except OSError as error:
            cause = error.strerror or error
            message = f"{where} cannot be reached ({cause}); check the contact and any firewall"
        raise GramError(unreachable, message)


def _check_for_alert(where: str, error: OSError) -> None:
    """A stock site refuses a certificate with a TLS alert, and says no more than that."""
    if isinstance(error, TlsAlert):
        message = f"{where} refused your proxy ({error}); ask its admin whether it trusts your CA"
        raise GramError(Code.NOT_AUTHORIZED, message) from None
