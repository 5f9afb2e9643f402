"""A small certificate authority, for personal sites and for tests."""

import ipaddress
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from gsi.credential import Credential, PublicKey, certificate_pem, new_key
from gsi.names import one_line
from gsi.proxy import CLOCK_SKEW, key_usage
from gsi.trust_files import stem_of

LIFETIME, USER_LIFETIME = timedelta(days=3650), timedelta(days=365)


@dataclass(frozen=True)
class CertificateAuthority:
    """A CA that certifies names which differ from its own name only in the last field."""

    credential: Credential

    @classmethod
    def create(cls, organization: str, unit: str) -> Self:
        key = new_key()
        name = x509.Name(
            [
                x509.NameAttribute(NameOID.ORGANIZATION_NAME, organization),
                x509.NameAttribute(NameOID.ORGANIZATIONAL_UNIT_NAME, unit),
                x509.NameAttribute(NameOID.COMMON_NAME, "Certificate Authority"),
            ]
        )
        certificate = _builder(name, name, key.public_key(), LIFETIME, is_ca=True).sign(
            key, hashes.SHA256()
        )
        return cls(Credential(key, (certificate,)))

    def issue_user(self, name: str) -> Credential:
        key = new_key()
        return Credential(key, (self.certify_user(name, key.public_key()),))

    def certify_user(self, name: str, key: PublicKey) -> x509.Certificate:
        return self._certify(name, key, USER_LIFETIME, [])

    def issue_host(self, names: list[str]) -> Credential:
        alternatives = x509.SubjectAlternativeName(map(_general_name, names))
        # Public CAs no longer grant clientAuth to hosts, and gramway never needs it.
        usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
        key = new_key()
        host = self._certify(f"host/{names[0]}", key.public_key(), LIFETIME, [alternatives, usage])
        return Credential(key, (host,))

    def subject_for(self, common_name: str) -> x509.Name:
        return x509.Name([*self._namespace, x509.NameAttribute(NameOID.COMMON_NAME, common_name)])

    def sign_crl(self, revoked: Mapping[int, datetime], number: int) -> bytes:
        """Return a CRL in PEM that lists these serial numbers, each with its time of revocation.

        The CRL lasts as long as the CA. An expired CRL locks out every user, and nothing could
        renew the copies that clients have, or the copy of a site that is down.
        """
        ca = self.credential.certificate
        entries = [x509.RevokedCertificateBuilder(*entry).build() for entry in revoked.items()]
        start = min(datetime.now(UTC), ca.not_valid_after_utc) - CLOCK_SKEW
        crl = (
            x509.CertificateRevocationListBuilder(
                ca.subject, start, ca.not_valid_after_utc, [], entries
            )
            .add_extension(self._key_identifier, critical=False)
            .add_extension(x509.CRLNumber(number), critical=False)
        )
        return crl.sign(self.credential.key, hashes.SHA256()).public_bytes(Encoding.PEM)

    def _certify(
        self,
        common_name: str,
        key: PublicKey,
        lifetime: timedelta,
        extensions: Iterable[x509.ExtensionType],
    ) -> x509.Certificate:
        issuer = self.credential.certificate.subject
        builder = _builder(issuer, self.subject_for(common_name), key, lifetime, is_ca=False)
        for extension in [self._key_identifier, *extensions]:
            builder = builder.add_extension(extension, critical=False)
        return builder.sign(self.credential.key, hashes.SHA256())

    @property
    def _key_identifier(self) -> x509.AuthorityKeyIdentifier:
        return x509.AuthorityKeyIdentifier.from_issuer_public_key(self.credential.key.public_key())

    @property
    def _namespace(self) -> x509.Name:
        return x509.Name(self.credential.certificate.subject.rdns[:-1])

    def install(self, trust_folder: Path) -> Path:
        """Write the certificate and signing policy, and return the certificate's path."""
        certificate = self.credential.certificate
        stem = stem_of(certificate)
        trust_folder.mkdir(parents=True, exist_ok=True)
        (trust_folder / f"{stem}.signing_policy").write_text(
            f"access_id_CA X509 '{one_line(certificate.subject)}'\n"
            "pos_rights globus CA:sign\n"
            f"cond_subjects globus '\"{one_line(self._namespace)}/*\"'\n"
        )
        path = trust_folder / f"{stem}.0"
        path.write_bytes(certificate_pem(certificate))
        return path


def _general_name(name: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(name))
    except ValueError:
        return x509.DNSName(name)


def _builder(
    issuer: x509.Name, subject: x509.Name, key: PublicKey, lifetime: timedelta, *, is_ca: bool
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    purposes = ["key_cert_sign", "crl_sign"] if is_ca else ["key_encipherment"]
    usage = key_usage(["digital_signature", *purposes])
    serial = x509.random_serial_number()
    return (
        x509.CertificateBuilder(issuer, subject, key, serial, now - CLOCK_SKEW, now + lifetime)
        .add_extension(x509.BasicConstraints(is_ca, None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
    )
