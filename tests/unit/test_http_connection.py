"""The client's HTTP connection to a site, with replies that arrive in any pieces."""

from types import SimpleNamespace

import pytest

from clients.transport.http_connection import HttpConnection
from gram.errors import GramError
from gsi.errors import TruncatedMessage

OK = b"HTTP/1.1 200 OK\r\n"


def connection(*pieces):
    replies, sent = iter(pieces), bytearray()
    channel = SimpleNamespace(
        send=sent.extend,
        sent=sent,
        receive=lambda: next(replies, b""),
        session=SimpleNamespace(inbox=bytearray()),
    )
    return HttpConnection(channel)


@pytest.mark.parametrize(
    ("reply", "is_reusable"),
    [
        (OK + b"Content-Length: 4\r\n\r\nbody", True),
        (OK + b"Transfer-Encoding: chunked\r\n\r\n1\r\nb\r\n3\r\nody\r\n0\r\n\r\n", True),
        (OK + b"Connection: close\r\nContent-Length: 4\r\n\r\nbody", False),
        (OK + b"\r\nbody", False),
    ],
)
@pytest.mark.parametrize("size", [1, 1000])
def test_a_body_is_read_whole(reply, is_reusable, size):
    http = connection(*(reply[start : start + size] for start in range(0, len(reply), size)))
    assert (http.request("GET", "/", {}).status, http.is_reusable) == (200, False)
    assert (b"".join(http.body()), http.is_reusable) == (b"body", is_reusable)


@pytest.mark.parametrize(
    "pieces",
    [
        [],
        [OK + b"Content-Length: 5\r\n\r\nbody"],
        [OK + b"Transfer-Encoding: chunked\r\n\r\n4\r\nbody\r\n"],
        [b"SSH-2.0-OpenSSH\r\n"],
        [OK + b"Name: ", *[b"x" * 1000] * 70, b"\r\nContent-Length: 0\r\n\r\n"],
    ],
)
def test_a_broken_reply_is_an_error_of_the_connection(pieces):
    def read():
        http.request("GET", "/", {})
        list(http.body())

    http = connection(*pieces)
    with pytest.raises(TruncatedMessage):
        read()
    assert not http.is_reusable


def test_the_bytes_after_a_change_of_protocol_are_left_for_the_next_reader():
    http = connection(b"HTTP/1.1 101 OK\r\nUpgrade: gass\r\nConnection: Upgrade\r\n\r\nPUT /")
    assert (http.request("POST", "/", {}).status, http.channel.session.inbox) == (101, b"PUT /")


def test_an_upload_is_sent_only_if_the_site_wants_it():
    http = connection(b"HTTP/1.1 100 Continue\r\n\r\n", b"HTTP/1.1 204 Done\r\n\r\n")
    assert http.upload("PUT", "/", {}, [b"a" * 16, b"", b"b"]).status == 204
    assert http.channel.sent.endswith(b"\r\n\r\n10\r\n%s\r\n1\r\nb\r\n0\r\n\r\n" % (b"a" * 16))
    assert (list(http.body()), http.is_reusable) == ([], True)
    http = connection(b"HTTP/1.1 409 No\r\nContent-Length: 0\r\n\r\n")
    assert http.upload("PUT", "/", {}, [b"secret"]).status == 409
    assert (list(http.body()), http.is_reusable) == ([], False)
    assert b"secret" not in http.channel.sent


@pytest.mark.parametrize(("target", "value"), [("/a b", ""), ("/\n", ""), ("/", "a\r\nB: c")])
def test_no_text_can_add_a_line_to_a_request(target, value):
    http = connection()
    with pytest.raises(GramError):
        http.request("GET", target, {"A": value})
    assert not http.channel.sent
