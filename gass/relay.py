"""The URLs of a client that is reached through a relay. See `gatekeeper.faces.rest.relays`."""

import json
import re
import socket
from contextlib import suppress

from gram.locations import Url, decode_path
from gsi.framing import token
from rsl.errors import printable

JOINED = b"+"
SNAPSHOT_PREFIX = "/.snapshot-"  # followed by a key and a path; see `gass.snapshots`

_DOMAIN = ".relay.invalid"  # a reserved domain, so no real host has such a name


def relay_url(name: str) -> str:
    return f"https://{name}{_DOMAIN}:443"


def is_relayed(url: Url) -> bool:
    return url.scheme == "https" and url.host.lower().endswith(_DOMAIN)


def format_urls(text: str) -> str:
    """Return the text with each relay URL, masked or not, replaced by "your PATH"."""
    url = (
        rf"https://[\w*]+{re.escape(_DOMAIN)}(?::443)?(?:{re.escape(SNAPSHOT_PREFIX)}[\w*-]+)?(\S*)"
    )
    return re.sub(url, lambda match: f"your {printable(decode_path(match[1]))}", text)


def connect_relay(address: str, identity: str, url: Url) -> socket.socket:
    """Connect to a client through the gatekeeper, which has authenticated that client."""
    connection, name = socket.socket(socket.AF_UNIX), url.host.lower().removesuffix(_DOMAIN)
    with suppress(OSError):
        connection.connect(address)
        connection.sendall(token(json.dumps([identity, name]).encode()))
        if connection.recv(1) == JOINED:
            return connection
    connection.close()
    raise ConnectionError("the command that serves the file is not connected")
