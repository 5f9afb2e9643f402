"""The HTTP client: validators, Retry-After, redirects and proxies."""

import base64
import socket
import threading
from email.utils import formatdate
from pathlib import Path

import pytest

from gass.schemes import web_proxy
from support.harness import Harness
from support.rsl import sh
from support.servers import web
from support.transfers import copier_for, serving, transfer

OLD, NEW = b"a" * 1000, b"b" * 1000
LONG_AGO = "Mon, 01 Jan 2001 00:00:00 GMT"


@pytest.fixture
def user(site):
    return site.user()


@pytest.mark.parametrize(
    ("first", "later", "is_resumed"),
    [
        ({"ETag": 'W/"1"'}, {"ETag": 'W/"1"'}, False),
        ({"ETag": 'W/"1"'}, {"ETag": '"1"'}, False),  # as Apache does after a file's first second
        ({"ETag": '"1"'}, {"ETag": 'W/"1"'}, False),
        ({"Last_Modified": LONG_AGO, "Date": LONG_AGO}, {"Last_Modified": LONG_AGO}, False),
        ({"Last_Modified": LONG_AGO}, {"Last_Modified": LONG_AGO}, True),
        ({"ETag": '"1"'}, {"ETag": '"1"'}, True),
    ],
)
def test_a_download_is_resumed_only_on_a_strong_validator(user, first, later, is_resumed):
    def respond(handler):
        is_first = server.count("GET") == 1
        headers = first if is_first else later
        handler.date_time_string = lambda: headers.get("Date", formatdate(usegmt=True))
        if is_first:
            handler.reply(200, OLD[:400], Content_Length=1000, **headers)
        elif handler.headers["Range"]:
            handler.reply(206, NEW[400:], Content_Range="bytes 400-999/1000", **headers)
        else:
            handler.reply(200, NEW, **headers)

    with web(respond) as server:
        copier_for(user, seconds=5).copy(transfer(f"{server.url}/f", "f"))
    assert Path("f").read_bytes() == (OLD[:400] + NEW[400:] if is_resumed else NEW)


def test_a_read_starts_at_its_offset(user):
    with web(lambda handler: handler.reply(200, OLD + NEW)) as server:
        url = transfer(f"{server.url}/f", "f").source
        data = copier_for(user).call(url, lambda storage: b"".join(storage.read(url, 990)))
    assert data == OLD[990:] + NEW


@pytest.mark.parametrize("retry_after", ["40", "Mon, 01 Jan 2001 00:00:40 GMT"])
def test_retry_after_is_obeyed(user, retry_after):
    def respond(handler):
        handler.date_time_string = lambda: LONG_AGO
        if len(server.requests) % 2:
            handler.reply(429, Retry_After=retry_after)
        else:
            handler.reply(200, NEW)

    with web(respond) as server:
        copier, pauses = copier_for(user, seconds=120), []
        copier.retry_policy.unreached_seconds, copier.retry_policy.stop.wait = 10, pauses.append
        copier.copy(transfer(f"{server.url}/f", "f"))
        with pytest.raises(OSError, match=r"429.*asks for a wait of 40 s$"):
            copier_for(user, seconds=30).copy(transfer(f"{server.url}/f", "f"))
    assert (pauses, len(server.requests)) == ([40], 3)


def test_a_redirect_from_https_to_http_is_refused(user):
    def redirect(channel):
        channel.read(lambda data: b"\r\n\r\n" in data or None)
        channel.send(f"HTTP/1.1 302 Found\r\nLocation: {plain.url}/f\r\n".encode())
        channel.send(b"Content-Length: 0\r\n\r\n")

    refused = pytest.raises(OSError, match="from https to http")
    with web(print) as plain, serving(user, redirect) as url, refused:
        copier_for(user).copy(transfer(f"{url}/f", "f"))
    assert not plain.requests


def act_as_proxy(handler):
    """Handle a request as a web proxy that resolves every host name to this host."""
    if handler.command != "CONNECT":
        handler.reply(200, NEW)
        return
    with socket.create_connection(("127.0.0.1", int(handler.path.rpartition(":")[2]))) as target:
        handler.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")

        def pump(source, sink):
            while data := source.recv(1 << 16):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

        threading.Thread(target=pump, args=[handler.connection, target], daemon=True).start()
        pump(target, handler.connection)
        handler.close_connection = True


def test_a_site_stages_through_its_web_proxies(sites_folder):
    site = Harness(sites_folder, sections="[staging]\nretry_seconds = 0")
    with web(act_as_proxy) as proxy, serving(site.user()) as own_url:
        with_login = proxy.url.replace("//", "//site:pass%20word@")
        site.extra_environment = {"HTTPS_PROXY": with_login, "http_proxy": with_login}
        remote_url = own_url.replace("localhost", "store.invalid")
        pairs = f"(http://web.invalid/a a)({remote_url}/etc/shells b)({own_url}/etc/shells c)"
        with site:
            assert site.finish(sh("env >env", f"(file_stage_in={pairs})")).exit_code == 0
    assert (Path("a").read_bytes(), Path("b").read_text()) == (NEW, Path("c").read_text())
    assert {(method, path) for method, path, _ in proxy.requests} == {
        ("GET", "http://web.invalid:80/a"),
        ("CONNECT", remote_url.removeprefix("https://")),
    }
    login = "Basic " + base64.b64encode(b"site:pass word").decode()
    assert {headers["Proxy-Authorization"] for *_, headers in proxy.requests} == {login}
    assert "pass%20word" not in Path("env").read_text()


def test_a_web_proxy_is_bypassed_where_needed_and_its_errors_are_explained(user, monkeypatch):
    def copy(url):
        copier_for(user).copy(transfer(url, "f"))

    monkeypatch.setattr(web_proxy, "is_own", lambda _: False)
    with web(lambda handler: handler.reply(403)) as proxy, serving(user) as own_url:
        monkeypatch.setenv("https_proxy", proxy.url.removeprefix("http://"))
        with pytest.raises(OSError, match=r"replied 403 Forbidden.*no_proxy"):
            copy("https://localhost/f")
        copy(f"{own_url}/etc/shells")  # This goes directly, since the proxy forbids that port.
        monkeypatch.setenv("no_proxy", "example.org, localhost")
        copy(f"{own_url}/etc/shells")
        assert len(proxy.requests) == 2
        monkeypatch.delenv("no_proxy")
        monkeypatch.setenv("https_proxy", "socks5://ada:secret@localhost")
        with pytest.raises(OSError, match=r"^https_proxy is invalid; set it to a URL such as http"):
            copy(f"{own_url}/etc/shells")
