"""`issued.json`: the record of what a site's CA has issued to users, and of what it has revoked.

A user's own folder cannot be the record, since on a shared site the user can change it.
"""

import fcntl
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes

from gatekeeper.config.settings import Settings
from gatekeeper.errors import SiteError
from gatekeeper.launcher.accounts import acting_as_owner_of
from gsi import pem
from gsi.ca import CertificateAuthority
from gsi.credential import MAX_FILE_BYTES, certificate_pem
from gsi.errors import GsiError
from gsi.files import write_durably
from gsi.trust import TrustFolder, is_issued_by
from gsi.trust_files import Crl, stem_of

FILE_NAME = "issued.json"
FORMAT = 1


@dataclass
class IssuedUser:
    """The certificates that the CA has issued for one user name."""

    site_holds_key: bool
    serials: list[str] = field(default_factory=list)  # in hexadecimal
    keys: list[str] = field(default_factory=list)  # as `fingerprint` gives them
    latest: str = ""  # the newest certificate, in PEM
    # True if the user is older than the record, and no certificate was found.
    has_unknown_serial: bool = False

    @property
    def certificate(self) -> x509.Certificate | None:
        return pem.read_chain(self.latest.encode())[0] if self.latest else None

    def add(self, certificate: x509.Certificate) -> None:
        self.serials.append(f"{certificate.serial_number:x}")
        self.keys = sorted({*self.keys, fingerprint(certificate.public_key())})
        self.latest = certificate_pem(certificate).decode()


@dataclass
class IssuedRecord:
    """The contents of `issued.json`."""

    users: dict[str, IssuedUser] = field(default_factory=dict)
    revoked: dict[str, str] = field(default_factory=dict)  # the time of revocation, by serial
    revoked_keys: list[str] = field(default_factory=list)

    def find_name(self, name: str) -> str | None:
        """Return the user's name as it was issued. Identities match in any letter case."""
        return next((issued for issued in self.users if issued.lower() == name.lower()), None)

    def check(self) -> None:
        """Raise `ValueError` or `TypeError` if a certificate, serial or time is malformed."""
        for user in self.users.values():
            _ = user.certificate, [int(serial, 16) for serial in user.serials]
        self.revocation_times()

    def revocation_times(self) -> dict[int, datetime]:
        return {int(key, 16): datetime.fromisoformat(time) for key, time in self.revoked.items()}

    def revoke(self, user: IssuedUser) -> None:
        now = datetime.now(UTC).isoformat(timespec="seconds")
        self.revoked = dict.fromkeys(user.serials, now) | self.revoked
        self.revoked_keys = sorted({*self.revoked_keys, *user.keys})

    def check_not_revoked(self, key: CertificatePublicKeyTypes) -> None:
        if fingerprint(key) in self.revoked_keys:
            raise SiteError(
                "the key belongs to a certificate that was revoked, and may have been stolen; "
                "have the user make a new one with gramway request-certificate --folder DIR"
            )


def fingerprint(key: CertificatePublicKeyTypes) -> str:
    return x509.SubjectKeyIdentifier.from_public_key(key).digest.hex()


def read(settings: Settings) -> IssuedRecord:
    """Return the record, which is empty if there is no file. Raises `SiteError`."""
    path = settings.folder / FILE_NAME
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] != FORMAT:
            raise SiteError(f"{path} has format {stored['format']}; upgrade gramway")
        users = {name: IssuedUser(**values) for name, values in stored["users"].items()}
        record = IssuedRecord(users, dict(stored["revoked"]), list(stored["revoked_keys"]))
        record.check()
        return record
    except FileNotFoundError:
        return IssuedRecord()
    except (ValueError, KeyError, TypeError, AttributeError):
        raise SiteError(f"{path} is damaged; restore it from a backup") from None


def save(settings: Settings, authority: CertificateAuthority, record: IssuedRecord) -> None:
    """Write the record, and then update the CA's CRL to match it."""
    text = json.dumps({"format": FORMAT, **asdict(record)}, indent=1)
    write_durably(settings.folder / FILE_NAME, f"{text}\n".encode())
    for folder in {settings.trust_folder, settings.folder / "certificates"}:
        if folder.is_dir():
            _publish_crl(folder, authority, record.revocation_times())


@contextmanager
def editing(settings: Settings, authority: CertificateAuthority) -> Iterator[IssuedRecord]:
    """Lock the record and yield it, after adding any user who has a folder but no entry."""
    with (settings.folder / "ca.pem").open("rb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        record = read(settings)
        for home in filter(Path.is_dir, sorted(settings.folder.glob("users/*"))):
            if home.name not in record.users:
                record.users[home.name] = _user_from_folder(home, authority)
        yield record


def _user_from_folder(home: Path, authority: CertificateAuthority) -> IssuedUser:
    """Return an entry for a user who is older than the record.

    Only certificates that this CA issued for that name count.
    """
    user, ca = IssuedUser(site_holds_key=True), authority.credential.certificate
    for path in (home / "proxy.pem", home / "usercert.pem"):
        with suppress(OSError, ValueError), acting_as_owner_of(home):
            if path.is_file() and path.stat().st_size < MAX_FILE_BYTES:
                for certificate in pem.read_chain(path.read_bytes()):
                    is_for_user = certificate.subject == authority.subject_for(home.name)
                    if is_for_user and is_issued_by(certificate, ca):
                        user.add(certificate)
    user.serials = sorted(set(user.serials))
    user.has_unknown_serial = not user.serials
    return user


def _publish_crl(
    folder: Path, authority: CertificateAuthority, revoked: dict[int, datetime]
) -> None:
    """Sign a new CRL, unless the existing one is up to date. Entries added by hand are kept."""
    ca = authority.credential.certificate
    existing: list[Crl] = []
    with suppress(GsiError):  # A damaged CRL is replaced.
        existing = TrustFolder(folder).crls_of(ca, stem_of(ca))
    long_lived = [crl for crl in existing if crl.expires == ca.not_valid_after_utc]
    if long_lived and all(crl in long_lived and revoked.keys() <= crl.serials for crl in existing):
        return
    listed = {
        entry.serial_number: entry.revocation_date_utc for crl in existing for entry in crl.contents
    }
    # The time is used as the CRL's number, which must grow even if the last CRL has been lost.
    data = authority.sign_crl(listed | revoked, int(datetime.now(UTC).timestamp() * 1000))
    for path in [crl.path for crl in existing] or [folder / f"{stem_of(ca)}.r0"]:
        write_durably(path, data)
