"""The CAs and CRLs of a trust folder, which are in its files `HASH.0` and `HASH.r0`."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import TypeVar

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from OpenSSL import crypto

from gsi import pem
from gsi.errors import GsiError
from gsi.files import FileCache
from gsi.names import one_line

T = TypeVar("T")

MALFORMED = (
    ValueError,
    KeyError,  # cryptography raises these two for odd strings in a name
    TypeError,
    crypto.Error,
    UnsupportedAlgorithm,
    x509.DuplicateExtension,
    x509.InvalidVersion,
    x509.UnsupportedGeneralNameType,
)


@dataclass(frozen=True)
class TrustedCa:
    """A CA's certificate in a file of the trust folder."""

    path: Path
    der: bytes
    certificate: x509.Certificate

    @cached_property
    def for_openssl(self) -> crypto.X509:
        try:
            return crypto.load_certificate(crypto.FILETYPE_ASN1, self.der)
        except crypto.Error:
            raise ValueError("OpenSSL cannot read the certificate") from None

    @cached_property
    def stem(self) -> str:
        """The hash of the CA's name, with which the names of its files start."""
        return stem_of(self.for_openssl)

    @property
    def is_filed_by_hash(self) -> bool:
        return self.path.stem == self.stem


class Crl:
    """A certificate revocation list. Some are large, so each is indexed and verified only once."""

    def __init__(self, path: Path) -> None:
        """Read a file in PEM or DER. Raise `OSError` or `ValueError`."""
        self.path, data = path, path.read_bytes()
        try:
            is_der = data.startswith(b"\x30") and b"-----BEGIN" not in data
            self.contents = (
                x509.load_der_x509_crl(data)
                if is_der
                else x509.load_pem_x509_crl(pem.normalize(data))
            )
        except (ValueError, x509.InvalidVersion):
            raise ValueError(f"the file is not a CRL; {pem.ENCODING_HINT}") from None
        self.expires = self.contents.next_update_utc
        self._signers: dict[x509.Certificate, bool] = {}

    @cached_property
    def serials(self) -> set[int]:
        return {entry.serial_number for entry in self.contents}

    def is_signed_by(self, ca: x509.Certificate) -> bool:
        if ca not in self._signers:
            self._signers[ca] = self.contents.is_signature_valid(ca.public_key())  # type: ignore[arg-type]
        return self._signers[ca]


class TrustFiles:
    """The files of a trust folder. A file is read again only when it has changed."""

    def __init__(self, path: Path, *, require_crls: bool) -> None:
        self.path, self._require_crls = path, require_crls
        self._crls, self._cas = FileCache(Crl), FileCache(_read_cas)

    def has_ca(self, ca: x509.Certificate, stem: str) -> bool:
        with suppress(OSError, *MALFORMED):
            return ca in self._cas_at(stem)
        return False

    def _cas_at(self, stem: str) -> Iterator[x509.Certificate]:
        for cas in self._numbered(f"{stem}.", self._cas.get):
            yield from (ca.certificate for ca in cas)

    def _numbered(self, prefix: str, read: Callable[[Path], T]) -> Iterator[T]:
        """Read PREFIX0, PREFIX1 and so on. PREFIX0 may have been removed with a CA's old key."""
        for number in count():
            try:
                yield read(self.path / f"{prefix}{number}")
            except FileNotFoundError:
                if number:
                    return

    def ca_files(self) -> list[Path]:
        paths = self.path.glob("*.*[0-9]")
        return sorted(path for path in paths if re.fullmatch(r"[0-9a-f]{8}\.\d+", path.name))

    def cas_in(self, path: Path) -> list[TrustedCa]:
        """Return the CAs in one file. Raise `OSError` or `ValueError`."""
        return self._cas.get(path)

    def _readable_cas(self) -> Iterator[TrustedCa]:
        for path in self.ca_files():
            with suppress(OSError, *MALFORMED):
                yield from self.cas_in(path)

    def crls_of(self, ca: x509.Certificate, stem: str) -> list[Crl]:
        """Return the CRLs that a CA has signed, even expired ones. A bad file raises `GsiError`."""

        def read(path: Path) -> Crl:
            try:
                return self._crls.get(path)
            except FileNotFoundError:
                raise
            except (OSError, ValueError) as error:
                raise GsiError(unusable_crl_message(path, ca, error)) from None

        named = [
            crl for crl in self._numbered(f"{stem}.r", read) if crl.contents.issuer == ca.subject
        ]
        own = [crl for crl in named if crl.is_signed_by(ca)]
        # During a key rollover two CAs have one name, and each has a CRL of its own.
        for crl in [] if own else named:
            with suppress(OSError, *MALFORMED):
                if any(map(crl.is_signed_by, self._cas_at(stem))):
                    continue
            raise GsiError(unusable_crl_message(crl.path, ca, "the CA did not sign it"))
        return own

    def soonest_crl_expiry(self) -> float:
        """Return when the first CRL of a current CA expires, or 0 if a CA has no usable CRL."""
        return min(self._crl_expiries(), default=math.inf)

    def has_usable_ca(self) -> bool:
        return any(expiry > datetime.now(UTC).timestamp() for expiry in self._crl_expiries())

    def _crl_expiries(self) -> Iterator[float]:
        """Yield, for each current CA, the time from which its CRLs will lock out its users."""
        for ca in self._readable_cas():
            try:
                if ca.is_filed_by_hash and ca.certificate.not_valid_after_utc > datetime.now(UTC):
                    crls = self.crls_of(ca.certificate, ca.stem)
                    times = (crl.expires.timestamp() for crl in crls if crl.expires)
                    yield 0 if self._require_crls and not crls else min(times, default=math.inf)
            except (GsiError, *MALFORMED):
                yield 0

    def _is_enabled(self, ca: TrustedCa) -> bool:
        """False for a CA that an admin has disabled by renaming its file, such as to HASH.99."""
        return ca.is_filed_by_hash and self.has_ca(ca.certificate, ca.stem)


def stem_of(ca: x509.Certificate | crypto.X509) -> str:
    """Return the hash of a CA's name, with which the names of its files start."""
    return f"{to_openssl(ca).subject_name_hash():08x}"


def to_openssl(certificate: x509.Certificate | crypto.X509) -> crypto.X509:
    if isinstance(certificate, crypto.X509):
        return certificate
    return crypto.X509.from_cryptography(certificate)


def unusable_crl_message(crl: Path, ca: x509.Certificate, cause: object) -> str:
    name = one_line(ca.subject)
    return f'the revocation list {crl.name} of "{name}" is unusable ({cause}); fetch a new one'


def _read_cas(path: Path) -> list[TrustedCa]:
    return [TrustedCa(path, der, pem.load(der)) for der in pem.certificates_in(path.read_bytes())]
