"""The target for GSI's framing, handshake and delegation."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from typing import TypeVar

from bench.fuzz import FOLDER
from gsi import delegation, framing
from gsi.ca import CertificateAuthority
from gsi.credential import Credential
from gsi.errors import BrokenConnection, GsiError
from gsi.proxy import make_proxy
from gsi.tls import GatekeeperSession, TlsSession, context_for
from gsi.trust import TrustFolder

T = TypeVar("T")


@cache
def _credentials() -> tuple[Credential, TrustFolder]:
    authority = CertificateAuthority.create("Fuzz", "Grid")
    folder = authority.install(FOLDER / "trusted").parent
    return make_proxy(authority.issue_user("User")), TrustFolder(folder)


def fuzz(data: bytes) -> None:
    proxy, trust = _credentials()
    step = data[-1] + 1 if data else 1
    for take in (framing.take_records, framing.take_token, framing.take_der):
        assert _units(take, data, step) == _units(take, data, len(data) or 1)
    with suppress(BrokenConnection):
        GatekeeperSession(context_for(proxy)).receive(data)
    with suppress(BrokenConnection):
        delegation.sign_der_request(data, proxy, limited=True)
    if data.startswith(b"\x30"):
        with suppress(GsiError):
            delegation.accept_proxy(data, proxy.key, trust.verify(proxy.chain), trust)


def _units(take: Callable[[bytearray], T | None], data: bytes, step: int) -> list[T | None]:
    buffer, units = bytearray(), list[T | None]()
    try:
        for start in range(0, len(data), step):
            buffer += data[start : start + step]
            while (unit := take(buffer)) is not None:
                units.append(unit)
    except BrokenConnection:
        units.append(None)
    return units


def seeds() -> Iterator[bytes]:
    proxy, _ = _credentials()
    hello = TlsSession(context_for(proxy), server_name="localhost").outgoing()
    request = delegation.make_request(proxy.key)
    reply = delegation.sign_der_request(request, proxy, limited=True)
    yield from (hello, framing.token(hello), request, reply, delegation.chain_der(proxy.chain))
