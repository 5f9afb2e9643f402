"""Certificates that our own code would refuse to make."""

from datetime import UTC, datetime, timedelta
from functools import cache
from pathlib import Path

from cryptography import x509
from cryptography.hazmat import asn1
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.x509.oid import NameOID

from gatekeeper.ca import key_pairs
from gsi import proxy
from gsi.ca import CertificateAuthority
from gsi.credential import Credential, new_key

any_key = cache(new_key)


def name(*fields):
    return x509.Name([x509.NameAttribute(getattr(NameOID, oid), value) for oid, value in fields])


def certify(issuer, subject, *extensions, hours=(-1, 1), key=None):
    key, now = key or any_key(), datetime.now(UTC)
    start, end = (now + timedelta(hours=offset) for offset in hours)
    builder = x509.CertificateBuilder(
        issuer.certificate.subject,
        subject,
        key.public_key(),
        x509.random_serial_number(),
        start,
        end,
    )
    for extension in extensions:
        builder = builder.add_extension(extension, critical=True)
    is_root = issuer.certificate.subject == issuer.certificate.issuer
    above = () if is_root else issuer.chain
    return Credential(key, (builder.sign(issuer.key, hashes.SHA256()), *above))


def subject_below(issuer, common_name):
    """Return the issuer's subject with one more common name."""
    last = x509.NameAttribute(NameOID.COMMON_NAME, common_name)
    return x509.Name([*issuer.certificate.subject, last])


def forged_proxy(issuer, terms=None, oid=proxy.PROXY_CERT_INFO, subject=None, **options):
    extension = x509.UnrecognizedExtension(oid, asn1.encode_der(terms or proxy.cert_info()))
    return certify(issuer, subject or subject_below(issuer, "1"), extension, **options)


def crl(issuer, *revoked, hours=1, signer=None, encoding=serialization.Encoding.PEM):
    now = datetime.now(UTC)
    builder = x509.CertificateRevocationListBuilder(
        issuer.certificate.subject, now - timedelta(days=1), now + timedelta(hours=hours)
    )
    for credential in revoked:
        entry = x509.RevokedCertificateBuilder(credential.certificate.serial_number, now)
        builder = builder.add_revoked_certificate(entry.build())
    return builder.sign(signer or issuer.key, hashes.SHA256()).public_bytes(encoding)


def authority_of(site):
    return Credential.from_pem((site.folder / "ca.pem").read_bytes())


def replace_host(site, hours):
    host = certify(authority_of(site), subject_below(authority_of(site), "localhost"), hours=hours)
    key_pairs.save_pair(host, site.settings.host_certificate, site.settings.host_key)


FOLDER = Path("certificates")


def root_like(ca, key, hours):
    """Return a CA with the same name as `ca`, which expires in `hours`."""
    subject, now = ca.credential.certificate.subject, datetime.now(UTC)
    end = now + timedelta(hours=hours)
    builder = x509.CertificateBuilder(
        subject, subject, key.public_key(), 1, now - timedelta(9), end
    )
    builder = builder.add_extension(x509.BasicConstraints(True, None), critical=True)
    return CertificateAuthority(Credential(key, (builder.sign(key, hashes.SHA256()),)))
