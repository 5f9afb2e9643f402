"""A small certificate authority, for personal sites and for tests."""

import ipaddress
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID
from OpenSSL import crypto

from gsi.credential import Credential, PrivateKey, certificate_pem, new_key
from gsi.names import one_line
from gsi.proxy import CLOCK_SKEW

LIFETIME = timedelta(days=3650)


@dataclass(frozen=True)
class Authority:
    """It certifies names that share all but the last field of its own."""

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
        certificate = _draft(name, name, key, is_ca=True).sign(key, hashes.SHA256())
        return cls(Credential(key, (certificate,)))

    def issue_user(self, name: str) -> Credential:
        return self._issue(name, [])

    def issue_host(self, names: list[str]) -> Credential:
        alternatives = x509.SubjectAlternativeName(map(_general_name, names))
        # Public CAs no longer grant clientAuth to hosts, and we never need it.
        usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
        return self._issue(f"host/{names[0]}", [alternatives, usage])

    def _issue(self, common_name: str, extensions: Iterable[x509.ExtensionType]) -> Credential:
        key = new_key()
        last = x509.NameAttribute(NameOID.COMMON_NAME, common_name)
        subject = x509.Name([*self._namespace, last])
        builder = _draft(self.credential.certificate.subject, subject, key, is_ca=False)
        signer = x509.AuthorityKeyIdentifier.from_issuer_public_key(
            self.credential.key.public_key()
        )
        for extension in [signer, *extensions]:
            builder = builder.add_extension(extension, critical=False)
        return Credential(key, (builder.sign(self.credential.key, hashes.SHA256()),))

    @property
    def _namespace(self) -> x509.Name:
        return x509.Name(self.credential.certificate.subject.rdns[:-1])

    def install(self, trust_folder: Path) -> Path:
        """Write the certificate and signing policy, and return the certificate's path."""
        certificate = self.credential.certificate
        stem = f"{crypto.X509.from_cryptography(certificate).subject_name_hash():08x}"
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


def _draft(
    issuer: x509.Name, subject: x509.Name, key: PrivateKey, *, is_ca: bool
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    usage = x509.KeyUsage(
        digital_signature=True,
        key_encipherment=not is_ca,
        key_cert_sign=is_ca,
        crl_sign=is_ca,
        content_commitment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    serial = x509.random_serial_number()
    return (
        x509.CertificateBuilder(
            issuer, subject, key.public_key(), serial, now - CLOCK_SKEW, now + LIFETIME
        )
        .add_extension(x509.BasicConstraints(is_ca, None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )
