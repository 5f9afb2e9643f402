"""The web proxies that `https_proxy` and `http_proxy` name."""

import base64
import os
import socket
from contextlib import suppress
from urllib.parse import urlsplit

import h11

from gass.access import StorageAccess, addresses_of
from gass.errors import TransferError
from gass.http import HttpChannel, PlainStream
from gass.rules import is_own
from gram.contacts import host_and_port
from gram.locations import DEFAULT_PORTS, Url, decode_path
from rsl.errors import printable


def proxy_for(access: StorageAccess, url: Url) -> Url | None:
    """Return the proxy for a URL, or None if it needs none. The site's rules are applied first."""
    variable = f"{url.scheme}_proxy"
    if not access.web_proxies.get(variable):
        return None
    from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

    exceptions = {"no": access.web_proxies.get("no_proxy", "")}
    if proxy_bypass_environment(host_and_port(url.host, url.port), exceptions):
        return None
    addresses = [""]
    with suppress(OSError):  # Behind a proxy, DNS often does not know other hosts.
        addresses = addresses_of(url.host)
    if any(map(is_own, addresses)):
        return None
    for address in addresses:  # The proxy may choose any of them.
        access.rules.check(url, address)
    return _parse_proxy(variable, access.web_proxies[variable])


def _parse_proxy(variable: str, text: str) -> Url:
    with suppress(ValueError):
        parts = urlsplit(text if "://" in text else f"http://{text}")
        if parts.scheme == "http" and parts.hostname:
            login = map(decode_path, [parts.username or "", parts.password or ""])
            return Url(parts.hostname, parts.port or DEFAULT_PORTS["http"], "/", "http", *login)
    raise TransferError(f"{variable} is invalid; set it to a URL such as http://host:3128")


def basic_login(url: Url) -> str:
    return f"Basic {base64.b64encode(os.fsencode(f'{url.user}:{url.password}')).decode()}"


def headers_for(proxy: Url) -> dict[str, str]:
    return {"Proxy-Authorization": basic_login(proxy)} if proxy.user else {}


def open_tunnel(access: StorageAccess, proxy: Url, url: Url) -> socket.socket | None:
    """Connect through the proxy. Return None if it forbids an unusual port, as most do."""
    connection, target = access.connect(proxy, is_checked=True), host_and_port(url.host, url.port)
    try:
        http = HttpChannel(PlainStream(connection), h11.CLIENT)
        headers = [("Host", target), *headers_for(proxy).items()]
        http.send(h11.Request(method="CONNECT", target=target, headers=headers), h11.EndOfMessage())
        if not isinstance(response := http.next_event(), h11.Response):
            raise ConnectionError(f"the web proxy {proxy.host} closed the connection with no reply")
    except BaseException:
        connection.close()
        raise
    if (status := response.status_code) < 300:
        return connection
    connection.close()
    if status == 403 and url.port != DEFAULT_PORTS["https"]:
        return None
    reason = printable(response.reason.decode("latin-1")[:200])
    message = f"the web proxy {proxy.host} replied {status} {reason}"
    if status >= 500:
        raise ConnectionError(message)
    raise TransferError(f"{message}; correct https_proxy, or add {url.host} to no_proxy")
