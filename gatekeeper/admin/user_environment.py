"""The variables that `gramway env` prints for a user of the site's CA, and the user's proxy."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from gatekeeper.ca import issued, users
from gatekeeper.ca.key_pairs import read_pair
from gatekeeper.config.settings import Settings
from gatekeeper.errors import SiteError
from gatekeeper.launcher.accounts import acting_as_owner_of
from gsi.credential import Credential, read_proxy
from gsi.errors import GsiError
from gsi.proxy import make_proxy
from rsl.errors import quoted

_RENEW_BELOW_SECONDS = 6 * 3600


def client_environment(
    settings: Settings, name: str = users.FIRST_USER, warn: Callable[[str], object] = lambda _: None
) -> dict[str, str]:
    """Return the variables that commands need to reach the site as one of its users.

    If the site holds the user's key, a proxy or certificate that expires soon is renewed first.
    """
    names, home = users.user_names(settings), users.home_of(settings, name)
    if not names and not (settings.folder / "ca.pem").exists():
        raise SiteError(
            "the site has no CA of its own, and so no users' files; run grid-proxy-init with "
            f"your own certificate, and export GRAMWAY_SITE={settings.contact}"
        )
    if name not in names:
        users.refuse_unknown_user(settings, name)
    if not os.access(home, os.R_OK):
        raise SiteError(f"{quoted(name)} is another account's user; name your own user with --user")
    variables = {
        "X509_CERT_DIR": str(settings.trust_folder),
        "X509_USER_PROXY": str(home / "proxy.pem"),
        "GRAMWAY_SITE": settings.contact,
    }
    user = issued.read(settings).users.get(name)
    if user and not user.site_holds_key:
        variables["X509_USER_CERT"] = str(home / "usercert.pem")
        if user.certificate and users.expires_soon(user.certificate):
            warn(users.expiry_warning(settings, name, user.certificate))
        if not _proxy_is_valid_for(home, 0):
            warn(f"{quoted(name)} has no current proxy; run grid-proxy-init with the user's key")
    elif not _proxy_is_valid_for(home, _RENEW_BELOW_SECONDS):
        _renew_proxy(settings, name, user, warn)
    if os.geteuid() == 0 and (owner := home.stat().st_uid) != 0:
        warn(
            f"the proxy of {quoted(name)} belongs to another account (uid {owner}), so root's "
            "commands will refuse it; use these settings in a shell of that account"
        )
    return variables


def _renew_proxy(
    settings: Settings, name: str, user: issued.IssuedUser | None, warn: Callable[[str], object]
) -> None:
    """Make a new proxy. First renew a certificate that expires soon, or else warn about it."""
    home = users.home_of(settings, name)

    def read_user_pair() -> Credential:
        with acting_as_owner_of(home):
            return read_pair(home / "usercert.pem", home / "userkey.pem")

    pair = read_user_pair()
    if users.expires_soon(pair.certificate):
        recorded = user.certificate if user else None
        is_recorded_key = recorded and recorded.public_key() == pair.certificate.public_key()
        if is_recorded_key and os.access(settings.folder / "ca.pem", os.R_OK):
            users.renew_user(settings, name)
            pair = read_user_pair()
        elif pair.seconds_left <= 0:
            raise SiteError(users.expiry_warning(settings, name, pair.certificate))
        else:
            warn(users.expiry_warning(settings, name, pair.certificate))
    with acting_as_owner_of(home):
        make_proxy(pair).save(home / "proxy.pem")


def _proxy_is_valid_for(home: Path, seconds: float) -> bool:
    with suppress(GsiError), acting_as_owner_of(home):
        return read_proxy(home / "proxy.pem").seconds_left > seconds
    return False
