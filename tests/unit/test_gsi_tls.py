"""TLS handshakes, and the framing of tokens."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from OpenSSL import SSL

from gsi import framing
from gsi.ca import CertificateAuthority
from gsi.errors import BrokenConnection
from gsi.tls import GatekeeperSession, TlsSession, new_context


@pytest.fixture(scope="module")
def credential():
    return CertificateAuthority.create("Lab", "Grid").issue_host(["localhost"])


def handshake(client, server, wrap, step=1 << 20):
    """Run a handshake in memory, and return the server's reply to the client's last flight."""
    while True:
        sent = wrap(client.outgoing())
        for start in range(0, len(sent), step):
            server.receive(sent[start : start + step])
        if server.established:
            return server.outgoing()
        client.receive(server.outgoing())


@pytest.mark.parametrize("version", [SSL.TLS1_2_VERSION, SSL.TLS1_3_VERSION])
@pytest.mark.parametrize("framed", [False, True])
@pytest.mark.parametrize("step", [1, 1 << 20])
def test_a_handshake_works_with_and_without_token_framing(credential, version, framed, step):
    context = new_context(credential)
    context.set_max_proto_version(version)
    client = TlsSession(context, server_name="localhost")
    server = GatekeeperSession(new_context(credential))
    last = bytearray(handshake(client, server, framing.token if framed else bytes, step))
    assert framing.is_framed(last) == (framed and version == SSL.TLS1_3_VERSION)
    while records := framing.take_records(last):
        client.receive(records)
    assert client.inbox == (b"\0" if version == SSL.TLS1_3_VERSION else b"")
    client.send(b"bare")
    server.receive(client.outgoing())
    assert server.inbox == b"bare"
    assert [cert.to_cryptography() for cert in server.peer_chain()] == list(credential.chain)


def test_tickets_share_the_one_token_that_a_c_client_expects(credential):
    with_tickets = SSL.Context(SSL.TLS_METHOD)
    with_tickets.use_certificate(credential.certificate)
    with_tickets.use_privatekey(credential.key)
    client = TlsSession(new_context(credential), server_name="localhost")
    last = bytearray(handshake(client, GatekeeperSession(with_tickets), framing.token))
    assert len(framing.take_token(last)) > 100
    assert not last


def test_plain_http_is_refused_at_once(credential):
    with pytest.raises(BrokenConnection):
        GatekeeperSession(new_context(credential)).receive(b"GET / HTTP/1.1\r\n")


def der(body):
    return (
        b"\x30"
        + (bytes([len(body)]) if len(body) < 128 else b"\x82" + len(body).to_bytes(2))
        + body
    )


@given(st.lists(st.binary(max_size=300), max_size=4), st.integers(1, 50))
def test_tokens_and_der_values_are_read_whole_from_pieces_of_any_size(bodies, step):
    for take, wrap, expected in [
        (framing.take_token, framing.token, bodies),
        (framing.take_der, der, list(map(der, bodies))),
    ]:
        stream, buffer, taken = b"".join(map(wrap, bodies)), bytearray(), []
        for start in range(0, len(stream), step):
            buffer += stream[start : start + step]
            while (unit := take(buffer)) is not None:
                taken.append(unit)
        assert taken == expected
        assert not buffer


@pytest.mark.parametrize("head", [b"\x7f\xff\xff\xff", b"\x30\x84\x7f\xff\xff\xff"])
def test_a_huge_length_is_refused_before_it_arrives(head):
    take = framing.take_der if head[0] == 0x30 else framing.take_records
    with pytest.raises(BrokenConnection):
        take(bytearray(head))
