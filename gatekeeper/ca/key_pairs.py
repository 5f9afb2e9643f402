"""Files that hold a certificate and its private key, in PEM."""

from collections.abc import Mapping
from pathlib import Path

from gatekeeper.errors import SiteError
from gsi import pem
from gsi.credential import Credential, certificate_pem, key_pem
from gsi.errors import GsiError
from gsi.files import write_private


def pair_from_pem(files: Mapping[Path, bytes]) -> Credential:
    """Return the certificate and key in the contents of some files. Raises `SiteError`."""
    try:
        return Credential.from_pem(b"".join(map(pem.normalize, files.values())))
    except (ValueError, GsiError):
        raise SiteError(
            f"there is no PEM certificate with its unencrypted key in "
            f"{' and '.join(map(str, files))}; install a matching pair"
        ) from None


def read_pair(*paths: Path) -> Credential:
    try:
        return pair_from_pem({path: path.read_bytes() for path in paths})
    except OSError as error:
        raise SiteError(f"cannot read {error.filename}: {error.strerror}; restore it") from None


def save_pair(credential: Credential, certificate: Path, key: Path) -> None:
    write_private(key, key_pem(credential.key))
    certificate.write_bytes(certificate_pem(credential.certificate))
    # Stock Globus tools refuse a certificate that others can write.
    certificate.chmod(0o644)
