"""Coverage-guided fuzzing of the parsers that users and unauthenticated callers can reach.

    python -m bench.fuzz rsl|gram|gsi [libFuzzer's flags, or a saved input to replay]

Each target may refuse its input in the one way that its callers expect. Any other exception,
and any result that does not survive a round trip, is a finding.
"""

import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

import atheris

with atheris.instrument_imports(include=["rsl", "gram", "gsi", "ply"]):
    from gram import envelope, messages
    from gram.attributes import ATTRIBUTES, Attributes
    from gram.contacts import CallbackContact, JobContact, ServiceContact
    from gram.description import describe
    from gram.errors import FailedTransfer, GramError
    from gram.request_text import parse_request
    from gram.states import Hold, State
    from gram.substitutions import placeholder_variables, substitute
    from gsi import delegation, framing
    from gsi.ca import CertificateAuthority
    from gsi.credential import Credential
    from gsi.errors import BrokenConnection, GsiError
    from gsi.proxy import make_proxy
    from gsi.tls import GatekeeperSession, TlsSession, context_for
    from gsi.trust import TrustFolder
    from rsl.printer import pretty, unparse

T = TypeVar("T")

_SYMBOLS = placeholder_variables()
_FOLDER = tempfile.TemporaryDirectory(prefix="fuzz-")


def fuzz_rsl(data: bytes) -> None:
    try:
        request = parse_request(data.decode(errors="surrogateescape"))
    except GramError:
        return
    assert parse_request(unparse(request)) == parse_request(pretty(request)) == request
    with suppress(GramError):
        describe(Attributes(substitute(request, _SYMBOLS, 1)), Path("/"), 1)


def rsl_seeds() -> Iterator[bytes]:
    cases = Path(__file__).parent.parent / "tests/cases/rsl.jsonl"
    yield from (json.loads(line)["rsl"].encode() for line in cases.read_bytes().splitlines())
    for name in ATTRIBUTES:
        for value in ("1", "yes", "(https://h:1/a b)", "file:/a", "x-gass-cache://a t"):
            yield f"&(executable=a)({name}={value})".encode()


def fuzz_gram(data: bytes) -> None:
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


def gram_seeds() -> Iterator[bytes]:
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


@cache
def _credentials() -> tuple[Credential, TrustFolder]:
    authority = CertificateAuthority.create("Fuzz", "Grid")
    folder = authority.install(Path(_FOLDER.name, "trusted")).parent
    return make_proxy(authority.issue_user("User")), TrustFolder(folder)


def fuzz_gsi(data: bytes) -> None:
    proxy, trust = _credentials()
    step = data[-1] + 1 if data else 1
    for take in (framing.take_records, framing.take_token, framing.take_der):
        assert _units(take, data, step) == _units(take, data, len(data) or 1)
    with suppress(BrokenConnection):
        GatekeeperSession(context_for(proxy)).receive(data)
    with suppress(BrokenConnection):
        delegation.sign_der_request(data, proxy, limited=True)
    if data.startswith(b"\x30"):
        with suppress(GsiError):
            delegation.accept_proxy(data, proxy.key, trust.verify(proxy.chain), trust)


def _units(take: Callable[[bytearray], T | None], data: bytes, step: int) -> list[T | None]:
    buffer, units = bytearray(), list[T | None]()
    try:
        for start in range(0, len(data), step):
            buffer += data[start : start + step]
            while (unit := take(buffer)) is not None:
                units.append(unit)
    except BrokenConnection:
        units.append(None)
    return units


def gsi_seeds() -> Iterator[bytes]:
    proxy, _ = _credentials()
    hello = TlsSession(context_for(proxy), server_name="localhost").outgoing()
    request = delegation.make_request(proxy.key)
    reply = delegation.sign_der_request(request, proxy, limited=True)
    yield from (hello, framing.token(hello), request, reply, delegation.chain_der(proxy.chain))


_TARGETS = {
    "rsl": (fuzz_rsl, rsl_seeds),
    "gram": (fuzz_gram, gram_seeds),
    "gsi": (fuzz_gsi, gsi_seeds),
}


def main(name: str, *flags: str) -> None:
    target, seeds = _TARGETS[name]
    corpus = Path(_FOLDER.name, "corpus")
    corpus.mkdir()
    for number, seed in enumerate(seeds()):
        (corpus / str(number)).write_bytes(seed)
    is_replay = any(not flag.startswith("-") for flag in flags)
    inputs = [] if is_replay else [str(corpus)]
    atheris.Setup([name, "-max_len=4096", "-timeout=10", *flags, *inputs], target)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
