"""The verification of a site whose host certificate may come from a public CA.

Such a CA proves only the name of a host. It never gives a user's identity.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from cryptography import x509
from cryptography.x509.oid import ExtendedKeyUsageOID
from OpenSSL import crypto

from gsi.errors import GsiError, OutsideGridTrust
from gsi.hostname import host_names
from gsi.pem import extensions_of
from gsi.trust import NO_TRUSTED_ISSUER, Peer, TrustFolder, load_certificate
from gsi.trust_files import MALFORMED


class HostTrust(NamedTuple):
    """The grid's CAs, and after them the system's. The caller must check the host's name."""

    folder: TrustFolder

    def verify(self, presented: Sequence[crypto.X509]) -> Peer:
        try:
            return self.folder.verify(presented)
        except OutsideGridTrust as error:
            grid_error = error
        try:
            context = crypto.X509StoreContext(_system_store(), presented[0], presented[1:])
            return _server_in(tuple(map(load_certificate, context.get_verified_chain())))
        except crypto.X509StoreContextError as error:
            if error.errors[0] in NO_TRUSTED_ISSUER:
                raise grid_error from None
            raise GsiError(
                f"the host's certificate is not valid ({error}); tell its admin"
            ) from None
        except MALFORMED:
            raise GsiError("the host's certificate is malformed; tell its admin") from None


@cache
def _system_store() -> crypto.X509Store:
    """Return the system's CAs, or those that $SSL_CERT_FILE and $SSL_CERT_DIR name."""
    import ssl  # It is slow to import, and a site with a grid certificate does not need it.

    store, paths = crypto.X509Store(), ssl.get_default_verify_paths()
    try:
        if paths.cafile or paths.capath:
            store.load_locations(paths.cafile, paths.capath)
    except crypto.Error:
        raise GsiError(f"{paths.cafile} holds no CA; correct it, or unset SSL_CERT_FILE") from None
    return store


def _server_in(chain: tuple[x509.Certificate, ...]) -> Peer:
    """Refuse a certificate that is not for a server, since a public CA also certifies people."""
    values = [[extension.value for extension in extensions_of(link)] for link in chain]
    usages = (
        value for link in values for value in link if isinstance(value, x509.ExtendedKeyUsage)
    )
    names_host = any(
        isinstance(name, x509.DNSName | x509.IPAddress)
        for value in values[0]
        if isinstance(value, x509.SubjectAlternativeName)
        for name in value
    )
    if not names_host or any(ExtendedKeyUsageOID.SERVER_AUTH not in usage for usage in usages):
        raise GsiError("the host's certificate is not for a TLS server; tell its admin")
    # No identity of a user has this form, so the peer can never pass for one.
    return Peer(chain[:-1] or chain, chain[0], f"host {host_names(chain[0])[0]}", limited=False)
