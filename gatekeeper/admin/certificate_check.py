"""The checks that `gramway admin check` makes of the trust folder and the site's certificates."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path

from common.text import read_text
from gatekeeper.ca import users
from gatekeeper.ca.key_pairs import read_pair
from gatekeeper.config.settings import Settings
from gatekeeper.errors import SiteError
from gsi.credential import Credential, format_utc
from gsi.errors import GsiError, UntrustedCa
from gsi.hostname import is_for_host
from gsi.names import one_line
from gsi.public_trust import HostTrust
from gsi.signing_policy import SigningPolicy
from gsi.trust import TrustFolder
from gsi.trust_files import TrustedCa, to_openssl

_CERTIFICATE_WARNING_TIME, _CRL_WARNING_TIME = timedelta(days=30), timedelta(days=1)
_INSTALL_HINT = "install the file that the CA publishes"


class CertificateChecks:
    """Checks that each return a summary, or raise `SiteError` or `GsiError`."""

    def __init__(self, settings: Settings, warn: Callable[[str], object]) -> None:
        self._settings, self._warn = settings, warn
        self._trust = TrustFolder(settings.trust_folder, require_crls=settings.require_crls)

    def trust(self) -> str:
        """Check every CA with its signing policy and CRLs.

        A broken CA shuts out only its own users, but it is still reported as an error.
        """
        cas: dict[bytes, TrustedCa] = {}  # Bundles hold each CA under two hashes.
        for path in self.ca_files():
            with reading(path, _INSTALL_HINT):
                for ca in self._trust.cas_in(path):
                    if ca.der not in cas or ca.is_filed_by_hash:
                        cas[ca.der] = ca
        current = [ca for ca in cas.values() if self._is_current(ca)]
        if not cas:
            return "there is no CA, so only tokens are accepted"
        if not current:
            raise SiteError(f"every CA in {self._trust.path} has expired; install current ones")
        crls = set()
        for ca in current:
            policy = ca.path.with_suffix(".signing_policy")
            with reading(policy, _INSTALL_HINT):
                SigningPolicy.parse(read_text(policy, "surrogateescape"))
            if ca.is_filed_by_hash:
                crls |= self._checked_crls(ca)
            else:
                self._warn(f"{ca.path} is not used; rename its files to {ca.stem}.*")
        return f"{len(current)} CA(s) and {len(crls)} CRL(s)"

    def ca_files(self) -> list[Path]:
        """Return the CA files in the trust folder, which only a site with issuers may lack."""
        files = self._trust.ca_files()
        if not files and not self._settings.issuers:
            raise SiteError(f"{self._trust.path} holds no CA; add HASH.0 and HASH.signing_policy")
        return files

    def _is_current(self, ca: TrustedCa) -> bool:
        """True if a CA has not expired.

        An expired CA is only a warning, since published bundles hold some, and they do no harm.
        """
        subject = f'the CA "{one_line(ca.certificate.subject)}" in {ca.path}'
        try:
            expiry = ca.certificate.not_valid_after_utc
            self._check_date(subject, expiry, _CERTIFICATE_WARNING_TIME, "replace or remove it")
        except SiteError as error:
            self._warn(str(error))
            return False
        return True

    def _checked_crls(self, ca: TrustedCa) -> set[Path]:
        """Check that a CA's CRLs are current and, if required, present. Return their paths."""
        crls = self._trust.crls_of(ca.certificate, ca.stem)
        if self._settings.require_crls and not crls:
            is_own = users.is_own_ca(self._settings, ca.certificate)
            hint = "fetch it, as fetch-crl does, or remove the CA"
            raise SiteError(
                f'the CA "{one_line(ca.certificate.subject)}" in {ca.path} has no CRL, so '
                "require_crls refuses its users; "
                + (f"run gramway renew-user {self._settings.folder}" if is_own else hint)
            )
        for crl in crls:
            if crl.expires:
                hint = "fetch a new one, as fetch-crl does"
                self._check_date(f"the CRL {crl.path}", crl.expires, _CRL_WARNING_TIME, hint)
        return {crl.path for crl in crls}

    def host_certificate(self) -> str:
        """Check the host's certificate, and warn of users' certificates that expire soon."""
        host = read_pair(self._settings.host_certificate, self._settings.host_key)
        subject = f"the host certificate {self._settings.host_certificate}"
        self._check_date(subject, host.expires, _CERTIFICATE_WARNING_TIME, "renew it")
        self.check_name(host)
        try:
            HostTrust(TrustFolder(self._settings.trust_folder)).verify(
                list(map(to_openssl, host.chain))
            )
        # This is only a warning, since clients have their own trust folders.
        except UntrustedCa as error:
            hint = "for a public CA, the file needs the whole chain, as in fullchain.pem"
            self._warn(
                f'clients would refuse the certificate without the CA "{error.name}"; {hint}'
            )
        except GsiError as error:
            self._warn(f"clients with the site's own CAs would refuse the certificate: {error}")
        for warning in users.expiry_warnings(self._settings):
            self._warn(warning)
        return f"{one_line(host.certificate.subject)}, until {format_utc(host.expires)}"

    def check_name(self, host: Credential) -> None:
        settings = self._settings
        if not is_for_host(host.certificate, settings.host):
            hint = "replace it, or correct the setting host"
            raise SiteError(f"{settings.host_certificate} is not for {settings.host}; {hint}")

    def _check_date(
        self, subject: str, expiry: datetime, warning_time: timedelta, hint: str
    ) -> None:
        if expiry < datetime.now(UTC):
            raise SiteError(f"{subject} expired at {format_utc(expiry)}; {hint}")
        if expiry < datetime.now(UTC) + warning_time:
            self._warn(f"{subject} expires at {format_utc(expiry)}; {hint}")


@contextmanager
def reading(path: Path, hint: str) -> Iterator[None]:
    """Turn a failure to read or parse a file into a `SiteError`."""
    try:
        yield
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is malformed"
        raise SiteError(f"cannot use {path}: {cause}; {hint}") from None
