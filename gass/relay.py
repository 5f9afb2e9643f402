"""URLs of a client that is reached through its site. `gatekeeper.faces.rest.relays` tells how."""

import json
import re
import socket
from typing import Self

from gram.locations import Url, decode_path
from gsi.framing import token
from rsl.errors import printable

JOINED = b"+"
SNAPSHOT_PREFIX = "/.snapshot-"  # with a key, before the path of a file in `gass.snapshots`

_DOMAIN = ".relay.invalid"  # no resolver may know it, so no name can be mistaken for a host's
_READ_BYTES = 1 << 18


def relay_url(name: str) -> str:
    return f"https://{name}{_DOMAIN}:443"


def is_relayed(url: Url) -> bool:
    return url.scheme == "https" and url.host.lower().endswith(_DOMAIN)


def shown(text: str) -> str:
    """With each relay's URL in it as its owner would put it. The URL may be masked."""
    url = (
        rf"https://[\w*]+{re.escape(_DOMAIN)}(?::443)?(?:{re.escape(SNAPSHOT_PREFIX)}[\w*-]+)?(\S*)"
    )
    return re.sub(url, lambda found: f"your {printable(decode_path(found[1]))}", text)


class Relayed:
    """As a `Channel`, to the gatekeeper's local socket. The gatekeeper has proved the far end."""

    def __init__(self, address: str, identity: str, url: Url) -> None:
        self.socket = socket.socket(socket.AF_UNIX)
        name = url.host.lower().removesuffix(_DOMAIN)
        try:
            self.socket.connect(address)
            self.send(token(json.dumps([identity, name]).encode()))
            if self.socket.recv(1) != JOINED:
                raise ConnectionError
        except OSError:
            self.socket.close()
            raise ConnectionError("the command that was to serve it is not connected") from None

    def send(self, data: bytes) -> None:
        self.socket.sendall(data)

    def receive(self) -> bytes:
        return self.socket.recv(_READ_BYTES)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.socket.close()
