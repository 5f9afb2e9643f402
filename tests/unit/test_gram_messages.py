"""The encoding of GRAM's messages and contacts."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gram import messages
from gram.contacts import JobContact, ServiceContact
from gram.envelope import COMMAND, GramReply, GramRequest, take_reply, take_request
from gram.errors import Code, FailedTransfer, GramError
from gram.messages import JobRequest, Status
from gram.states import Hold, State


def test_a_job_request_is_byte_for_byte_that_of_stock():
    request = JobRequest('&("executable" = "/bin/true" )', "https://localhost:39335/")
    body = (
        b"protocol-version: 2\r\njob-state-mask: 1048575\r\n"
        b"callback-url: https://localhost:39335/\r\n"
        b'rsl: "&(\\"executable\\" = \\"/bin/true\\" )"\r\n\0'
    )
    assert GramRequest("/jobmanager", request.to_fields()).encode("localhost") == (
        b"POST /jobmanager HTTP/1.1\r\nHost: localhost\r\n"
        b"Content-Type: application/x-globus-gram\r\nContent-Length: %d\r\n\r\n" % len(body) + body
    )


@pytest.mark.parametrize("ending", [b"", b"\0", b"\r\n"])
def test_a_body_may_end_with_nothing_a_nul_or_a_line_end(ending):
    body = b'protocol-version: 2\r\n"register 8 https://h:9/"\r\n' + ending
    data = b"POST https://h:1/2/3/ HTTP/1.1\r\ncontent-length: %d\r\n\r\n" % len(body) + body
    assert take_request(bytearray(data)).fields[COMMAND] == "register 8 https://h:9/"


def test_a_reply_without_a_length_is_complete():
    assert (
        take_reply(bytearray(b"HTTP/1.1 403 Forbidden\r\nConnection: close\r\n\r\n\0")).status
        == 403
    )


@pytest.mark.parametrize(
    ("data", "code"),
    [
        (b"GET / HTTP/1.1\r\n\r\n", Code.BAD_HTTP),
        (b"POST / HTTP/1.1\r\n" + b"x" * 9000, Code.BAD_HTTP),
        (b"POST / HTTP/1.1\r\nContent-Length: 9999999999\r\n\r\n", Code.TOO_LONG),
        (b"POST / HTTP/1.1\r\nContent-Length: 4\r\n\r\na: \\", Code.BAD_MESSAGE),
    ],
)
def test_invalid_http_framing_gets_the_right_error_code(data, code):
    with pytest.raises(GramError) as raised:
        take_request(bytearray(data))
    assert raised.value.code == code


texts = st.text('\r\n"\\: a\u00e9\0') | st.just("caf\udce9")


@given(st.dictionaries(st.sampled_from([COMMAND, "rsl", "exit-code"]), texts), st.integers(1, 40))
def test_any_text_is_read_unchanged_in_pieces_of_any_size(fields, step):
    data, buffer, taken = GramReply(fields).encode(), bytearray(), []
    for start in range(0, len(data), step):
        buffer += data[start : start + step]
        taken += filter(None, [take_reply(buffer)])
    assert taken == [GramReply(fields)]


@given(
    st.lists(st.sampled_from([b"status: ", b"8", b'"', b"\\", b"\r\n", b"\xff", b"failure-code: "]))
)
def test_any_body_is_read_or_refused(pieces):
    body = b"".join(pieces)
    data = bytearray(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % len(body) + body)
    try:
        outcome = Status.from_update(take_reply(data).fields).state
    except GramError as error:
        outcome = error.code
    assert outcome in (State.DONE, Code.BAD_MESSAGE)


def test_the_largest_status_fits_one_tls_record():
    wide = "\U0001f642" * 9000
    history = ((State.SUSPENDED, 2e9),) * 1000
    assert (
        len(
            GramReply(
                Status(
                    State.FAILED,
                    9,
                    wide,
                    1,
                    history,
                    Hold.CLEAN_UP,
                    FailedTransfer(*[wide] * 3),
                    (1 << 60,) * 2,
                ).to_reply()
            ).encode()
        )
        < 16384
    )


def test_control_characters_are_removed_from_a_site_s_explanation():
    assert str(messages.refusal(1, {messages.EXPLANATION: "a\x1b[2J\nb"})) == "a [2J b"


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("gk", ("gk", 2119, "jobmanager", None)),
        (" gk:99 \r", ("gk", 99, "jobmanager", None)),
        ("gk:/jobmanager-pbs", ("gk", 2119, "jobmanager-pbs", None)),
        ("gk::/O=Lab/CN=host/gk", ("gk", 2119, "jobmanager", "/O=Lab/CN=host/gk")),
        ("gk:99:host@gk2", ("gk", 99, "jobmanager", "host@gk2")),
        ("gk/fork@ada:/O=A B", ("gk", 2119, "fork@ada", "/O=A B")),
        ("https://[::1]:99/", ("::1", 99, "jobmanager", None)),
    ],
)
def test_each_form_of_a_service_contact_is_parsed(text, parts):
    assert ServiceContact.parse(text) == ServiceContact(*parts)


@pytest.mark.parametrize("text", ["", "gk:70000", "gk:0", "a b", "gk/a\r\nb", "a..b"])
def test_an_invalid_service_contact_is_refused(text):
    with pytest.raises(GramError, match="is not a contact"):
        ServiceContact.parse(text)


def test_only_a_gramway_job_contact_gives_the_gatekeeper_s_port():
    ours = "https://gk:40001/2119/7/:/O=Lab/CN=host/gk"
    assert (str(JobContact.parse(ours)), JobContact.parse(ours).gatekeeper_port) == (ours, 2119)
    assert JobContact.parse("https://gk:1/17442804199243104356/398/").gatekeeper_port is None


def test_a_backslash_can_stand_between_the_bytes_of_a_character():
    reply = b'HTTP/1.1 200 OK\r\nContent-Length: 8\r\n\r\na: "\xc3\\\xa9"'
    assert take_reply(bytearray(reply)).fields == {"a": "é"}
