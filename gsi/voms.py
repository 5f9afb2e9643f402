"""VOMS attribute certificates, in which a virtual organization (VO) lists a proxy's groups."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from pathlib import Path

from asn1crypto import cms, parser
from asn1crypto import x509 as asn1_x509
from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa

from common.text import read_text
from gsi import pem
from gsi.credential import Chain, format_utc
from gsi.errors import GsiError
from gsi.names import fields, one_line, plain_fqan
from gsi.proxy import voms_extension
from gsi.trust import Peer, TrustFolder
from gsi.trust_files import MALFORMED

MAX_CERTIFICATES = 16  # in one proxy

_FQANS, _SIGNER_CHAIN = "1.3.6.1.4.1.8005.100.100.4", "1.3.6.1.4.1.8005.100.100.10"
_TARGETS = "2.5.29.55"
_HASHES = {digest.name: digest for digest in (hashes.SHA256(), hashes.SHA384(), hashes.SHA512())}
_CLOCK_SKEW = timedelta(minutes=5)
_AUTHORITY = r"(\w[\w.-]*)://(\w[\w.-]*)(?::\d+)?"  # the VO, and the host of its server


@dataclass(frozen=True)
class AttributeCertificate:
    """What an attribute certificate says. It counts only after `verify`."""

    vo: str
    server: str
    fqans: tuple[str, ...]  # the groups and roles, as in /cms/Role=pilot
    expires: datetime
    _whole: cms.AttributeCertificateV2
    _signer_chain: Chain

    def verify(self, holder: Peer, trust: TrustFolder, vomsdir: Path, host: str) -> None:
        """Raise `GsiError` unless the VO's listed server has signed this for the holder."""
        try:
            self._check_signer(trust, vomsdir)
            self._check_signature()
            self._check_holder(holder.end_entity)
            self._check_terms(host)
        except MALFORMED:
            raise GsiError("it is malformed; run voms-proxy-init again") from None

    def _check_signer(self, trust: TrustFolder, vomsdir: Path) -> None:
        if not self._signer_chain:
            raise GsiError("it lacks the certificate of its server; run voms-proxy-init again")
        signer = trust.verify(self._signer_chain)
        path = vomsdir / self.vo / f"{self.server}.lsc"
        try:
            listed = list(_chains_in(read_text(path)))
        except OSError as error:
            message = (
                f"the site cannot read {self.vo}/{path.name} in its vomsdir ({error.strerror})"
            )
            raise GsiError(f"{message}; ask its admin to add that file") from None
        # The file has the subject and the issuer of the server, and maybe of the CAs above it.
        names = [
            fields(one_line(name)) for link in signer.chain for name in (link.subject, link.issuer)
        ]
        is_listed = any(len(chain) > 1 and chain == names[: len(chain)] for chain in listed)
        if not is_listed or signer.end_entity != self._signer_chain[0]:
            raise GsiError(
                f'its signer "{one_line(self._signer_chain[0].subject)}" is not the server in '
                f"{self.vo}/{path.name}; ask the site's admin whether that file is current"
            )

    def _check_signature(self) -> None:
        key, signed = self._signer_chain[0].public_key(), self._whole["ac_info"].dump()
        signature = self._whole["signature"].native
        if not (digest := _HASHES.get(self._whole["signature_algorithm"].hash_algo)):
            raise GsiError("it is signed with a weak hash; tell the VO's admin")
        try:
            if isinstance(key, rsa.RSAPublicKey):
                key.verify(signature, signed, padding.PKCS1v15(), digest)
            elif isinstance(key, ec.EllipticCurvePublicKey):
                key.verify(signature, signed, ec.ECDSA(digest))
            else:
                raise InvalidSignature
        except InvalidSignature:
            raise GsiError("its signature is invalid; run voms-proxy-init again") from None

    def _check_holder(self, user: x509.Certificate) -> None:
        """VOMS names the holder by a serial number, and by either its subject or its issuer."""
        holder = self._whole["ac_info"]["holder"]["base_certificate_id"]
        names = (asn1_x509.Name.load(name.public_bytes()) for name in (user.subject, user.issuer))
        if holder["serial"].native != user.serial_number or holder["issuer"][0].chosen not in names:
            raise GsiError("it was issued for another certificate; run voms-proxy-init yourself")

    def _check_terms(self, host: str) -> None:
        info, now = self._whole["ac_info"], datetime.now(UTC)
        starts = info["att_cert_validity_period"]["not_before_time"].native
        if now >= self.expires:
            raise GsiError(f"it expired at {format_utc(self.expires)}; run voms-proxy-init again")
        if now < starts - _CLOCK_SKEW:
            raise GsiError(f"it is not valid until {format_utc(starts)}; check the clocks")
        if not all(f"{fqan}/".startswith(f"/{self.vo}/") for fqan in self.fqans):
            raise GsiError("it names a group of another VO; tell the VO's admin")
        for extension in info["extensions"]:
            if extension["extn_id"].dotted == _TARGETS:
                _check_targets(extension["extn_value"].contents, host)
            elif extension["critical"].native:
                raise GsiError("it has an unknown critical extension; tell the VO's admin")


def certificates_in(chain: Chain) -> tuple[AttributeCertificate, ...]:
    """Return the attribute certificates of the newest proxy that has any. Raises `GsiError`."""
    try:
        return _parse_all(der) if (der := voms_extension(chain)) else ()
    except (*MALFORMED, LookupError, RecursionError):
        raise GsiError("the VOMS attributes are malformed; run voms-proxy-init again") from None


@lru_cache(maxsize=256)
def _parse_all(der: bytes) -> tuple[AttributeCertificate, ...]:
    items = _inner_items(der)
    if len(items) > MAX_CERTIFICATES:
        raise ValueError("too many attribute certificates")
    return tuple(_parse(cms.AttributeCertificateV2.load(item)) for item in items)


def _parse(whole: cms.AttributeCertificateV2) -> AttributeCertificate:
    info = whole["ac_info"]
    (attribute,) = (item for item in info["attributes"] if item["type"].dotted == _FQANS)
    syntax = cms.IetfAttrSyntax.load(attribute["values"][0].dump())
    # asn1crypto would change the letter case of the VO, as if it were the scheme of a URL.
    authority = syntax["policy_authority"][0].chosen.contents.decode("ascii")
    if not (match := re.fullmatch(_AUTHORITY, authority)):
        raise ValueError("invalid VO or server")
    fqans = tuple(plain_fqan(value.chosen.contents.decode("ascii")) for value in syntax["values"])
    if not all(fqan.isprintable() for fqan in fqans):
        raise ValueError("invalid FQAN")
    values = {item["extn_id"].dotted: item["extn_value"].contents for item in info["extensions"]}
    signers = _inner_items(values[_SIGNER_CHAIN]) if _SIGNER_CHAIN in values else []
    expires = info["att_cert_validity_period"]["not_after_time"].native
    if not (isinstance(expires, datetime) and expires.tzinfo):
        raise ValueError("invalid time")
    return AttributeCertificate(match[1], match[2], fqans, expires, whole, pem.load_chain(signers))


def _inner_items(der: bytes) -> list[bytes]:
    """Return the DER of each item in a sequence of sequences, which is how VOMS stores a list."""
    return [item for inner in _items(der) for item in _items(inner)]


def _items(der: bytes) -> Iterator[bytes]:
    _, _, _, _, rest, _ = parser.parse(der)
    while rest:
        size = parser.peek(rest)
        yield rest[:size]
        rest = rest[size:]


def _check_targets(der: bytes, host: str) -> None:
    """An attribute certificate that names target hosts is valid only at those."""
    names = [_text_in(target).lower() for target in _inner_items(der)]
    if names and host.lower() not in names:
        raise GsiError("it is limited to other hosts; run voms-proxy-init without -target")


def _text_in(der: bytes) -> str:
    """Return the first text in a target. VOMS wraps it in one more sequence than RFC 5755 does."""
    while True:
        _, is_constructed, _, _, der, _ = parser.parse(der)
        if not is_constructed:
            return der.decode("ascii")


def _chains_in(text: str) -> Iterator[list[object]]:
    """Yield the names of each chain in an `.lsc` file. A line of hyphens starts another chain."""
    for part in re.split(r"(?m)^\s*-{5}.*", text):
        lines = (line.strip().strip('"') for line in part.splitlines())
        yield [fields(line) for line in lines if line.startswith("/")]
