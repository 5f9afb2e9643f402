"""A client verifies a server before it sends the user's certificate."""

import base64
import queue
import socket
import threading
from contextlib import contextmanager, suppress

import pytest
from OpenSSL import SSL

from clients.jobs.gram_job import GramJob
from clients.transport import gram_client
from gram.contacts import JobContact
from gram.errors import GramError
from gsi.ca import CertificateAuthority
from gsi.errors import BrokenConnection
from gsi.tls import TlsSession, new_context
from support.forgery import authority_of
from support.rsl import sh
from support.transfers import copier_for, transfer

VERSIONS = {"1.2": SSL.TLS1_2_VERSION, "1.3": SSL.TLS1_3_VERSION}


def speak_tls(connection, session):
    while not session.established and (data := connection.recv(1 << 16)):
        session.receive(data)
        connection.sendall(session.outgoing())


def speak_gridftp(connection, session):
    connection.sendall(b"220 ready\r\n334 go on\r\n")
    for line in connection.makefile("rb"):
        if line.startswith(b"ADAT"):
            session.receive(base64.b64decode(line[5:]))
            if session.established:
                return
            connection.sendall(b"335 ADAT=%s\r\n" % base64.b64encode(session.outgoing()))


@contextmanager
def recording_server(credential, version, speak=speak_tls):
    """Run a TLS server. Yield its port and a queue of the chains that its clients have sent."""
    context, chains = new_context(credential), queue.SimpleQueue()
    context.set_max_proto_version(VERSIONS[version])

    def serve():
        with suppress(OSError):
            while True:
                session = TlsSession(context, server_name=None)
                with listener.accept()[0] as connection, suppress(OSError):
                    speak(connection, session)
                chains.put(session.peer_chain())

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield listener.getsockname()[1], chains
        listener.shutdown(socket.SHUT_RDWR)


@pytest.fixture(scope="module")
def host_credentials(common_site):
    site_ca = CertificateAuthority(authority_of(common_site))
    return {
        "valid": site_ca.issue_host(["localhost"]),
        "is not trusted": CertificateAuthority.create("Other", "Grid").issue_host(["localhost"]),
        "is for elsewhere": site_ca.issue_host(["elsewhere"]),
    }


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("scheme", ["gram", "https", "gsiftp"])
@pytest.mark.parametrize("host_kind", ["valid", "is not trusted", "is for elsewhere"])
def test_a_client_sends_its_certificate_only_to_a_verified_host(
    site, host_credentials, version, scheme, host_kind
):
    speak = speak_gridftp if scheme == "gsiftp" else speak_tls

    def call(port):
        if scheme == "gram":
            gram_client.ping(site.user(), site.contact._replace(port=port))
        copier_for(site.user()).copy(transfer(f"{scheme}://localhost:{port}/x", "got"))

    with recording_server(host_credentials[host_kind], version, speak) as (port, chains):
        with pytest.raises((GramError, OSError), match=None if host_kind == "valid" else host_kind):
            call(port)
        assert bool(chains.get()) == (host_kind == "valid")


@pytest.mark.parametrize("version", VERSIONS)
def test_a_job_contact_or_callback_of_another_identity_gets_no_certificate(
    site, host_credentials, version
):
    with recording_server(host_credentials["valid"], version) as (port, chains):
        with pytest.raises(GramError, match="the job belongs to"):
            GramJob(site.user(), JobContact("localhost", port, 0, 1)).status()
        assert chains.get() == []
        site.submit(sh("true"), callback=f"https://localhost:{port}/")
        assert chains.get() == []


def test_a_client_sends_nothing_if_the_handshake_fails_before_the_server_is_verified(
    host_credentials,
):
    context = new_context(host_credentials["valid"])
    context.set_max_proto_version(SSL.TLS1_2_VERSION)
    client, server = (
        TlsSession(context, server_name="localhost"),
        TlsSession(context, server_name=None),
    )
    client.check_server_with(lambda _: None)
    server.receive(client.outgoing())
    with pytest.raises(BrokenConnection):
        client.receive(server.outgoing() + b"\x15\x03\x03\x00\x02\x02\x28")  # a fatal alert
    assert client.outgoing() == b""
