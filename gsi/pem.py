"""A tolerant PEM reader, for files that mail or editors changed and CAs with a serial of 0."""

import binascii
import re
import warnings
from functools import lru_cache

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from common.text import decode
from gsi.errors import BrokenConnection
from gsi.framing import take_der

ENCODING_HINT = "a PEM file must be ASCII or UTF-8 text, not UTF-16"

_COMMENT = re.compile(r"(?m)^[ \t]*#.*")
_BLOCK = re.compile(r"-----BEGIN ([A-Z0-9 ]+)-----([^-]*(?:-[^-]+)*)-----END \1-----")
_HEADER = re.compile(r"(?:Proc-Type|DEK-Info): \S+")

_LENGTH = rb"(?:[\x00-\x7f]|\x81.|\x82..)"
# The match ends with the first byte of a serial number that is zero or negative.
_BAD_SERIAL = re.compile(
    rb"(?s)\x30%s\x30%s(?:\xa0\x03\x02\x01.)?\x02(?:\x01\x00|.[\x80-\xff])" % (_LENGTH, _LENGTH)
)
_AUTHORITY_KEY_IDENTIFIER = re.compile(rb"(?s)\x06\x03\x55\x1d\x23\x04%s(?=\x30)" % _LENGTH)


def _blocks(data: bytes) -> list[tuple[str, str]]:
    """Return the label and the body of each block that has not been commented out."""
    # Binary data may surround the blocks, so a NUL is treated like any other invalid byte.
    text = decode(data.replace(b"\0", b"\xff"), "PEM", "replace")
    return _BLOCK.findall(_COMMENT.sub("", text))


def normalize(data: bytes) -> bytes:
    """Return a file's PEM blocks in their strict form, whatever their spacing."""
    lines = []
    for label, body in _blocks(data):
        headers, text = _HEADER.findall(body), "".join(_HEADER.sub("", body).split())
        lines += [f"-----BEGIN {label}-----", *([*headers, ""] if headers else [])]
        lines += [text[start : start + 64] for start in range(0, len(text), 64)]
        lines += [f"-----END {label}-----"]
    return "".join(f"{line}\n" for line in lines).encode()


def certificates_in(data: bytes) -> list[bytes]:
    """Return the DER of each certificate in a PEM file. Raise `ValueError` if there is none."""
    ders = [
        binascii.a2b_base64("".join(body.split()), strict_mode=True)
        for label, body in _blocks(data)
        if label in ("CERTIFICATE", "X509 CERTIFICATE")
    ]
    if not ders:
        raise ValueError(f"the file contains no certificate; {ENCODING_HINT}")
    return ders


def read_chain(data: bytes) -> tuple[x509.Certificate, ...]:
    """Return a PEM file's certificates. Raise `ValueError` if there is none or one is invalid."""
    return load_chain(certificates_in(data))


def load_chain(ders: list[bytes]) -> tuple[x509.Certificate, ...]:
    """Load a chain to send to a peer, without any root CA whose serial number is invalid."""
    exact = [der for der in ders if load(der).public_bytes(Encoding.DER) == der]
    return tuple(map(load, exact or ders))


@lru_cache(maxsize=256)
def load(der: bytes) -> x509.Certificate:
    """Load a certificate from DER. Raise `ValueError` if it is invalid.

    cryptography is ending its support for serial numbers that are not positive, but real roots
    have them. Such a root is read from a renumbered copy. That is safe, because nothing depends
    on a root's serial number or on its own signature.
    """
    try:
        if not (match := _BAD_SERIAL.match(der)):
            return x509.load_der_x509_certificate(der)
        copy = x509.load_der_x509_certificate(_with_one_at(der, match.end() - 1))
        with warnings.catch_warnings(action="ignore"):  # The user cannot fix the serial number.
            return copy if copy.subject == copy.issuer else x509.load_der_x509_certificate(der)
    except (x509.InvalidVersion, KeyError, TypeError) as error:  # Odd names raise the last two.
        raise ValueError(str(error)) from None


def extensions_of(certificate: x509.Certificate) -> x509.Extensions:
    """Return a certificate's extensions, even if one names its CA by a serial number of 0."""
    der = certificate.public_bytes(Encoding.DER)
    if match := _AUTHORITY_KEY_IDENTIFIER.search(der):
        try:
            value = take_der(bytearray(der[match.end() :])) or b""
        except BrokenConnection:
            raise ValueError("an extension is malformed") from None
        if value.endswith(b"\x82\x01\x00"):
            return load(_with_one_at(der, match.end() + len(value) - 1)).extensions
    return certificate.extensions


def _with_one_at(der: bytes, position: int) -> bytes:
    return der[:position] + b"\x01" + der[position + 1 :]
