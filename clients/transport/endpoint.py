"""The port on which a command listens for the site's callbacks and transfers."""

import ipaddress
import os
import re
from collections.abc import Callable
from contextlib import suppress

from clients.transport.user import User
from gram.contacts import HOST
from gram.errors import Code, GramError
from gsi.channel import TlsChannel
from gsi.listener import Endpoint, Listener, port_range
from rsl.errors import quoted


def open_listener(
    user: User,
    local_address: str,
    serve: Callable[[TlsChannel], None],
    name: str = "",
    ports: range | None = None,
) -> Listener:
    """Listen for connections from a site. Raises `GramError`.

    `local_address` is this machine's address on its connection to the site. The site is most likely
    to reach that one.
    """
    try:
        endpoint = _endpoint(local_address, name, ports or _configured_ports())
        return Listener(endpoint, user.proxy, user.trust, serve)
    except OSError as error:
        problem = f"port {ports[0]} could not be opened" if ports else "no port could be opened"
        hint = "choose another" if ports else "widen GLOBUS_TCP_PORT_RANGE"
        raise GramError(Code.NO_CONTACT_PORT, f"{problem} ({error.strerror}); {hint}") from None


def _endpoint(local_address: str, name: str, ports: range | None) -> Endpoint:
    name = os.environ.get("GLOBUS_HOSTNAME", "").strip().strip("[]") or name
    if not name:
        return Endpoint(local_address, local_address, ports)
    if not re.fullmatch(HOST, f"[{name}]" if ":" in name else name):
        message = f"GLOBUS_HOSTNAME is {quoted(name)}; set it to a host name, with no port"
        raise GramError(Code.NO_CONTACT_PORT, message)
    return Endpoint(name, _bind_address(name, local_address), ports)


def _bind_address(name: str, local_address: str) -> str:
    """Return the address to listen on: every interface, unless `name` is a loopback name."""
    if name.lower() == "localhost":
        return "127.0.0.1"
    with suppress(ValueError):
        if ipaddress.ip_address(name).is_loopback:
            return name
    return "::" if ":" in name + local_address else "0.0.0.0"


def _configured_ports() -> range | None:
    if not (text := os.environ.get("GLOBUS_TCP_PORT_RANGE", "").strip()):
        return None
    try:
        return port_range(text)
    except ValueError as error:
        message = f"GLOBUS_TCP_PORT_RANGE is {quoted(text)}; {error}"
        raise GramError(Code.NO_CONTACT_PORT, message) from None
