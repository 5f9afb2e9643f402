"""The VOMS attributes of a proxy that count at this site."""

from gatekeeper.config.mapping import Caller
from gatekeeper.config.settings import Settings
from gsi import voms
from gsi.errors import GsiError
from gsi.trust import Peer, TrustFolder


def caller_with_proxy(peer: Peer, settings: Settings, trust: TrustFolder) -> Caller:
    """Return a proxy's owner, with the VOMS attributes that are verified, if the site uses any."""
    if not any(entry.fqan for entry in settings.map):
        return Caller(peer.identity)
    try:
        certificates = voms.certificates_in(peer.chain)
    except GsiError as error:
        return Caller(peer.identity, voms_error=str(error))
    fqans, problem = list[str](), ""
    for certificate in certificates:
        try:
            certificate.verify(peer, trust, settings.vomsdir, settings.host)
            fqans += certificate.fqans
        except GsiError as error:
            problem = f"the VOMS attribute certificate of {certificate.vo} does not count: {error}"
    return Caller(peer.identity, fqans=tuple(fqans), voms_error=problem)
