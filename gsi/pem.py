"""Reading PEM as mail programs and editors leave it, and certificates of CAs with a serial of 0."""

import binascii
import re
import warnings
from functools import lru_cache

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from gsi.errors import BrokenConnection
from gsi.framing import take_der

_COMMENT = re.compile(r"(?m)^[ \t]*#.*")
_BLOCK = re.compile(r"-----BEGIN ([A-Z0-9 ]+)-----([^-]*(?:-[^-]+)*)-----END \1-----")
_HEADER = re.compile(r"(?:Proc-Type|DEK-Info): \S+")

_LENGTH = rb"(?:[\x00-\x7f]|\x81.|\x82..)"
# It ends with the first byte of a serial number that is zero or negative.
_BAD_SERIAL = re.compile(
    rb"(?s)\x30%s\x30%s(?:\xa0\x03\x02\x01.)?\x02(?:\x01\x00|.[\x80-\xff])" % (_LENGTH, _LENGTH)
)
_AUTHORITY_KEY_IDENTIFIER = re.compile(rb"(?s)\x06\x03\x55\x1d\x23\x04%s(?=\x30)" % _LENGTH)


def _blocks(data: bytes) -> list[tuple[str, str]]:
    """Return the label and the body of each block that has not been commented out."""
    return _BLOCK.findall(_COMMENT.sub("", data.decode("utf-8-sig", "replace")))


def tidy(data: bytes) -> bytes:
    """Return a file's PEM blocks in their strict form, whatever their spacing."""
    lines = []
    for label, body in _blocks(data):
        headers, text = _HEADER.findall(body), "".join(_HEADER.sub("", body).split())
        lines += [f"-----BEGIN {label}-----", *([*headers, ""] if headers else [])]
        lines += [text[start : start + 64] for start in range(0, len(text), 64)]
        lines += [f"-----END {label}-----"]
    return "".join(f"{line}\n" for line in lines).encode()


def certificates_in(data: bytes) -> list[bytes]:
    """Return the DER of each certificate in a PEM file. Raises `ValueError` if there is none."""
    found = [
        binascii.a2b_base64("".join(body.split()), strict_mode=True)
        for label, body in _blocks(data)
        if label in ("CERTIFICATE", "X509 CERTIFICATE")
    ]
    if not found:
        raise ValueError("it holds no certificate")
    return found


def read_chain(data: bytes) -> tuple[x509.Certificate, ...]:
    """Return a PEM file's certificates. Raises `ValueError`."""
    return load_chain(certificates_in(data))


def load_chain(ders: list[bytes]) -> tuple[x509.Certificate, ...]:
    """Load a chain that may be passed on. It leaves out a root that `load` has had to renumber."""
    loaded = [(load(der), der) for der in ders]
    exact = tuple(each for each, der in loaded if each.public_bytes(Encoding.DER) == der)
    return exact or tuple(each for each, _ in loaded)


@lru_cache(maxsize=256)
def load(der: bytes) -> x509.Certificate:
    """Load a certificate. Raises `ValueError`.

    cryptography is giving up serial numbers that are not positive, which real roots have. Such a
    root is read from a renumbered copy, since nothing depends on its serial or its own signature.
    """
    try:
        if found := _BAD_SERIAL.match(der):
            copy = x509.load_der_x509_certificate(_with_one_at(der, found.end() - 1))
            if copy.subject == copy.issuer:
                return copy
            with warnings.catch_warnings(action="ignore"):  # its holder can do nothing about it
                return x509.load_der_x509_certificate(der)
        return x509.load_der_x509_certificate(der)
    except (x509.InvalidVersion, KeyError, TypeError) as error:  # the last two for odd names
        raise ValueError(str(error)) from None


def extensions_of(certificate: x509.Certificate) -> x509.Extensions:
    """Return a certificate's extensions, also if one names its CA by a serial number of 0."""
    der = certificate.public_bytes(Encoding.DER)
    if found := _AUTHORITY_KEY_IDENTIFIER.search(der):
        try:
            value = take_der(bytearray(der[found.end() :])) or b""
        except BrokenConnection:
            raise ValueError("an extension is malformed") from None
        if value.endswith(b"\x82\x01\x00"):
            return load(_with_one_at(der, found.end() + len(value) - 1)).extensions
    return certificate.extensions


def _with_one_at(der: bytes, position: int) -> bytes:
    return der[:position] + b"\x01" + der[position + 1 :]
