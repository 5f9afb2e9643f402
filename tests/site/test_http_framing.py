"""The framing of requests on the HTTPS face."""

import json
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import pytest

from gatekeeper.faces.rest.requests import MAX_HEAD_BYTES


def send_raw(site, data):
    """Send `data`, and return all that the site replies until it closes the connection."""
    context = ssl.create_default_context(capath=site.settings.trust_folder)
    context.load_cert_chain(site.environment()["X509_USER_PROXY"])
    context.set_alpn_protocols(["http/1.1"])
    plain = socket.create_connection(("localhost", site.contact.port))
    with context.wrap_socket(plain, server_hostname="localhost") as connection:
        connection.sendall(data)
        return b"".join(iter(connection.recv, b""))


LAST = b"GET /v1/nothing HTTP/1.1\r\nConnection: close\r\n\r\n"
POST = b"POST /v1/delegations HTTP/1.1\r\n"
UPGRADE = b"Connection: Upgrade\r\nUpgrade: h2c\r\n"


@pytest.mark.parametrize(
    ("data", "statuses"),
    [
        (b"GET /v1 HTTP/1.1\r\n\r\n" * 3, [200, 200, 200, 404]),
        (b"GET /v1 HTTP/1.0\r\n\r\n", [200]),
        (b"HEAD /v1 HTTP/1.1\r\n\r\n", [405, 404]),
        (b"GET /v1 HTTP/1.1\r\n" + UPGRADE + b"\r\n", [200, 404]),
        (POST + UPGRADE + b"Content-Length: %d\r\n\r\n" % len(LAST), [400]),
        (POST + b"Transfer-Encoding: chunked\r\n\r\n2\r\n{}\r\n0\r\nOrigin: x\r\n\r\n", [201, 404]),
        (POST + b"Expect: 100-continue\r\nContent-Length: 2\r\n\r\n{}", [100, 201, 404]),
        (POST + b"Content-Length: " + b"0" * 5000 + b"2\r\n\r\n{}", [201, 404]),
        (POST + b"Content-Length: 2\r\nTransfer-Encoding: chunked\r\n\r\n", [400]),
        (POST + b"Transfer-Encoding: gzip, chunked\r\n\r\n", [400]),
        (b"POST /v1/nothing HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % len(LAST), [404]),
        (b"GET /v1 HTTP/1.1\r\nA: " + b"a" * MAX_HEAD_BYTES + b"\r\n\r\n", [400]),
        (b"GET /v1 HTTP/1.1\r\n\r\nnonsense\r\n\r\n", [200, 400]),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else "-".join(map(str, value)),
)
def test_each_request_gets_one_response_and_no_body_is_parsed_as_a_request(site, data, statuses):
    responses = send_raw(site, data + LAST).split(b"HTTP/1.1 ")[1:]
    assert [int(response[:3]) for response in responses if response[:3].isdigit()] == statuses
    assert (
        statuses[-1] < 400 or json.loads(responses[-1].partition(b"\r\n\r\n")[2])["error"]["code"]
    )


def test_a_client_that_pipelines_many_requests_does_not_block_other_clients(new_site):
    site = new_site()
    with site.connect() as other, ThreadPoolExecutor() as threads:
        flood = threads.submit(send_raw, site, b"GET /v1 HTTP/1.1\r\n\r\n" * 5000 + LAST)
        while not flood.done():
            list(other.jobs())
    assert flood.result().count(b" 200 OK") == 5000
    actions = (
        json.loads(line)["action"] for line in site.settings.audit_log.read_text().splitlines()
    )
    assert max(len(list(run)) for action, run in groupby(actions) if action == "site") < 1500
