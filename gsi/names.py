"""The names of identities: `/O=Lab/CN=Ada Lovelace`, or for a token `ISSUER,SUBJECT`."""

import re
from functools import lru_cache
from urllib.parse import unquote_to_bytes

from cryptography import x509
from cryptography.x509.oid import NameOID

_LABELS = {
    NameOID.BUSINESS_CATEGORY: "businessCategory",
    NameOID.COMMON_NAME: "CN",
    NameOID.COUNTRY_NAME: "C",
    NameOID.DN_QUALIFIER: "dnQualifier",
    NameOID.DOMAIN_COMPONENT: "DC",
    NameOID.EMAIL_ADDRESS: "emailAddress",
    NameOID.GIVEN_NAME: "GN",
    NameOID.INITIALS: "initials",
    NameOID.LOCALITY_NAME: "L",
    NameOID.ORGANIZATION_IDENTIFIER: "organizationIdentifier",
    NameOID.ORGANIZATION_NAME: "O",
    NameOID.ORGANIZATIONAL_UNIT_NAME: "OU",
    NameOID.POSTAL_CODE: "postalCode",
    NameOID.PSEUDONYM: "pseudonym",
    NameOID.SERIAL_NUMBER: "serialNumber",
    NameOID.STATE_OR_PROVINCE_NAME: "ST",
    NameOID.STREET_ADDRESS: "street",
    NameOID.SURNAME: "SN",
    NameOID.TITLE: "title",
    NameOID.UNSTRUCTURED_NAME: "unstructuredName",
    NameOID.USER_ID: "UID",
    x509.ObjectIdentifier("2.5.4.13"): "description",
    x509.ObjectIdentifier("2.5.4.41"): "name",
}
# These are matched by label too, but written by number, since stored jobs and files use that form.
_RARE_LABELS = {
    NameOID.GENERATION_QUALIFIER: "generationQualifier",
    NameOID.JURISDICTION_COUNTRY_NAME: "jurisdictionC",
    NameOID.JURISDICTION_LOCALITY_NAME: "jurisdictionL",
    NameOID.JURISDICTION_STATE_OR_PROVINCE_NAME: "jurisdictionST",
    NameOID.POSTAL_ADDRESS: "postalAddress",
    x509.ObjectIdentifier("2.5.4.18"): "postOfficeBox",
    x509.ObjectIdentifier("2.5.4.19"): "physicalDeliveryOfficeName",
    x509.ObjectIdentifier("2.5.4.20"): "telephoneNumber",
    x509.ObjectIdentifier("2.5.4.51"): "houseIdentifier",
    x509.ObjectIdentifier("2.5.4.54"): "dmdName",
    x509.ObjectIdentifier("2.5.4.72"): "role",
    x509.ObjectIdentifier("0.9.2342.19200300.100.1.3"): "mail",
    x509.ObjectIdentifier("1.2.840.113549.1.9.8"): "unstructuredAddress",
}
_ALIASES = {b"e": b"emailaddress", b"email": b"emailaddress", b"userid": b"uid"} | {
    oid.dotted_string.encode(): label.lower().encode()
    for oid, label in (_LABELS | _RARE_LABELS).items()
}

# Unlike OpenSSL, escape a backslash too, so that two names never have the same spelling.
_NEEDS_ESCAPE = re.compile(rb"[/+\\]|[^ -~]")
_ESCAPE = re.compile(rb"\\{1,2}(?:x([0-9A-Fa-f]{2})|([/+\"]))")
_FIELD_START = re.compile(rb"(?<!\\)[/+]([A-Za-z0-9.]+)=")

ISSUER_URL = r"https://[\w.:\[\]-]+(?:/[\w.~%/:@+-]*)?"
TOKEN_IDENTITY = rf"{ISSUER_URL},[^\s\"#\\]+"  # as `gsi.tokens.identity_of` writes it

Fields = tuple[tuple[bytes, bytes], ...]


def one_line(name: x509.Name) -> str:
    return "".join("/" + "+".join(_field(attribute) for attribute in rdn) for rdn in name.rdns)


def _field(attribute: x509.NameAttribute[str | bytes]) -> str:
    value = attribute.value
    escaped = _NEEDS_ESCAPE.sub(_escaped, value.encode() if isinstance(value, str) else value)
    return f"{_LABELS.get(attribute.oid, attribute.oid.dotted_string)}={escaped.decode()}"


def _escaped(match: re.Match[bytes]) -> bytes:
    return b"\\" + match[0] if match[0] in b"/+" else b"\\x%02X" % match[0][0]


@lru_cache(maxsize=1024)
def fields(name: str) -> Fields:
    """Return the fields of a written name, normalized so that all its spellings compare equal.

    A bare slash is part of a value unless a `label=` follows it. So `CN=host/a` needs no
    escape, but a certificate with `/CN=` inside a value still cannot imitate another name.
    In the identity of a token letter case counts, and the subject may have a URL's % escapes.
    """
    if name.lstrip().startswith("https://"):
        issuer, _, subject = name.encode(errors="surrogateescape").partition(b",")
        return ((b"", b"%s,%s" % (issuer.strip(), unquote_to_bytes(subject.strip()))),)
    lead, *rest = _FIELD_START.split(name.strip().encode(errors="surrogateescape"))
    pairs = [(b"", lead)] if lead else []
    pairs += zip(rest[::2], rest[1::2], strict=True)
    return tuple(
        (
            _ALIASES.get(label.lower(), label.lower()),
            _as_utf8(_ESCAPE.sub(_unescaped, value)).lower(),
        )
        for label, value in pairs
    )


def plain_fqan(fqan: str) -> str:
    """Return a VOMS attribute without the role and capability NULL, which stand for none."""
    return fqan.removesuffix("/Capability=NULL").removesuffix("/Role=NULL")


def _as_utf8(value: bytes) -> bytes:
    """Convert a BMPString or UniversalString to UTF-8.

    OpenSSL prints those types byte by byte, so their NUL bytes identify them.
    """
    if b"\0" not in value:
        return value
    # A signing policy's pattern may end in a wildcard of single bytes.
    wildcard = (
        b"/*" if value.endswith(b"/*") else b"*" if value[-1:] == b"*" and len(value) % 2 else b""
    )
    text = value.removesuffix(wildcard)
    try:
        return (
            text.decode("utf-32-be" if text.startswith(b"\0\0") else "utf-16-be").encode()
            + wildcard
        )
    except UnicodeDecodeError:
        return value


def _unescaped(match: re.Match[bytes]) -> bytes:
    return bytes([int(match[1], 16)]) if match[1] else match[2]
