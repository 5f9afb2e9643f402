"""The framing of requests on the HTTPS face."""

import json

import pytest

from gatekeeper.auth.audit import AuditEntry, AuditLog
from gatekeeper.faces.rest.requests import END, MAX_HEAD_BYTES, RequestParser
from gram.errors import GramError


def test_a_request_may_arrive_byte_by_byte_but_its_head_has_a_size_limit():
    requests, events = RequestParser(), []
    for byte in b"PUT /a?b HTTP/1.1\r\nName: one \r\nname: two\r\nContent-Length: 2\r\n\r\nxy":
        buffer = bytearray([byte])
        events += iter(lambda buffer=buffer: requests.take(buffer), None)
    head, *body = events
    assert (head.target, head.headers[b"name"], body) == ("/a?b", b"one", [b"x", b"y", END])
    assert requests.take(bytearray(b"GET /")) is None
    for _ in range(MAX_HEAD_BYTES - len("GET /") - 1):
        assert requests.take(bytearray(b"a")) is None
    with pytest.raises(GramError, match="longer than"):
        requests.take(bytearray(b"a"))


def test_the_audit_log_continues_after_a_failed_rotation(tmp_path):
    audit = AuditLog(path := tmp_path / "audit.log")
    path.unlink()
    path.mkdir()
    audit.record(AuditEntry("lost"))
    path.rmdir()
    audit.record(AuditEntry("kept"))
    assert json.loads(path.read_text())["address"] == "kept"
