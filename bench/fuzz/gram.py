"""The target for GRAM's messages and contacts."""

from collections.abc import Iterator
from contextlib import suppress

from gram import envelope, messages
from gram.contacts import CallbackContact, JobContact, ServiceContact
from gram.errors import FailedTransfer, GramError
from gram.states import Hold, State


def fuzz(data: bytes) -> None:
    # Wrapping the input in a valid HTTP head as well lets mutations reach the body's parser.
    wrapped = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % len(data) + data
    for message in (data, wrapped):
        with suppress(GramError):
            envelope.take_request(bytearray(message))
        with suppress(GramError):
            if reply := envelope.take_reply(bytearray(message)):
                _read_fields(reply.fields)


def _read_fields(fields: envelope.Fields) -> None:
    round_trip = envelope.take_reply(bytearray(envelope.GramReply(fields).encode()))
    assert round_trip == envelope.GramReply(fields)
    readers = (
        messages.JobRequest.from_fields,
        messages.Acceptance.from_fields,
        messages.OutputRequest.from_fields,
        messages.Status.from_reply,
        messages.Status.from_update,
    )
    for read in readers:
        with suppress(GramError):
            read(fields)
    for parse in (ServiceContact.parse, JobContact.parse, CallbackContact.parse):
        with suppress(GramError):
            parse(str(fields.get("job-manager-url", "")))


def seeds() -> Iterator[bytes]:
    contact, detail = JobContact("h", 1, 2, 3), FailedTransfer("stdin", "a", "b")
    status = messages.Status(State.FAILED, 8, "why", 3, ((State.DONE, 1),), Hold.START, detail)
    for fields in (
        messages.JobRequest('&(a="b")', "https://h:1/", 8, "id").to_fields(),
        messages.Acceptance(contact, True).to_fields(),
        messages.OutputRequest("stdout").to_fields(),
        status.to_reply(),
        status.to_update(str(contact)),
    ):
        message = envelope.GramRequest("/jobmanager", fields).encode("h")
        yield from (message, message.partition(b"\r\n\r\n")[2])
