"""Where a command listens for the site's callbacks and transfers."""

import ipaddress
import os
import re
from collections.abc import Callable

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
    """`local_address` is that of our connection to the site: the likeliest to work in reverse."""
    try:
        endpoint = _endpoint(local_address, name, ports or _ports())
        return Listener(endpoint, user.proxy, user.trust, serve)
    except OSError as error:
        what = f"port {ports[0]} could not be opened" if ports else "no port could be opened"
        cure = "choose another" if ports else "widen GLOBUS_TCP_PORT_RANGE"
        raise GramError(Code.NO_CONTACT_PORT, f"{what} ({error.strerror}); {cure}") from None


def _endpoint(local_address: str, name: str, ports: range | None) -> Endpoint:
    if not (name := os.environ.get("GLOBUS_HOSTNAME", "").strip().strip("[]") or name):
        return Endpoint(local_address, local_address, ports)
    if not re.fullmatch(HOST, f"[{name}]" if ":" in name else name):
        message = f"GLOBUS_HOSTNAME is {quoted(name)}; set it to a host's name, with no port"
        raise GramError(Code.NO_CONTACT_PORT, message)
    return Endpoint(name, _address_behind(name, local_address), ports)


def _address_behind(name: str, local_address: str) -> str:
    """The site may reach a name by any interface, unless it is plainly this machine's own."""
    if name.lower() == "localhost":
        return "127.0.0.1"
    try:
        if ipaddress.ip_address(name).is_loopback:
            return name
    except ValueError:
        pass
    return "::" if ":" in name + local_address else "0.0.0.0"


def _ports() -> range | None:
    if not (text := os.environ.get("GLOBUS_TCP_PORT_RANGE", "").strip()):
        return None
    try:
        return port_range(text)
    except ValueError as error:
        message = f"GLOBUS_TCP_PORT_RANGE is {quoted(text)}; {error}"
        raise GramError(Code.NO_CONTACT_PORT, message) from None
