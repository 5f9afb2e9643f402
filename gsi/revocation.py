"""Certificate revocation lists, as files in a trust folder."""

from functools import cached_property
from pathlib import Path

from cryptography import x509

from gsi import pem


class Crl:
    """One CRL. Some are megabytes long, so each is indexed and verified only once."""

    def __init__(self, path: Path) -> None:
        """Read a file in PEM or DER. Raise `OSError` or `ValueError`."""
        self.path, data = path, path.read_bytes()
        try:
            is_der = data.startswith(b"\x30") and b"-----BEGIN" not in data
            self.contents = (
                x509.load_der_x509_crl(data) if is_der else x509.load_pem_x509_crl(pem.tidy(data))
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
