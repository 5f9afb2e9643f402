"""`gramway init`, `serve`, `env`, and the commands that add, renew and remove users."""

import os
import shlex
import signal
from argparse import Namespace

from clients.terminal.command import complain
from gatekeeper.config import settings_file
from gatekeeper.config.settings import Settings
from gatekeeper.errors import SiteError
from gram.contacts import DEFAULT_PORT
from rsl.errors import printable

# `serve` becomes the launcher, which must hold no more than it needs. So each imports its own.


def init(given: Namespace) -> int:
    from gatekeeper.admin.site_folder import create

    if given.from_globus:
        return _migrate(given)
    port = DEFAULT_PORT if given.port is None else given.port
    site = create(given.folder, port, given.service, shared=given.shared)
    folder = shlex.quote(str(given.folder))
    print(f"Made a site for {site.contact} in {site.folder}. To use it:\n")
    if site.shared:
        print(f"  gramway add-user {folder} NAME --account ACCOUNT")
    print(f"  gramway serve {folder}")
    print('\nOnce that says "ready", in another terminal:\n')
    print(f'  eval "$(gramway env {folder}{" --user NAME" if site.shared else ""})"')
    print("  gramway run /bin/echo hello")
    return 0


def _migrate(given: Namespace) -> int:
    from gatekeeper.admin.globus_settings import Installation
    from gatekeeper.admin.migration import Migration
    from gatekeeper.admin.site_folder import free_port
    from gatekeeper.admin.users import usual_modes

    if given.service:
        raise SiteError("the services come from GRAM5; leave out --service")
    migration = Migration(Installation.at(given.from_globus), given.shared or os.geteuid() == 0)
    with usual_modes():
        site = migration.write(given.folder, free_port() if given.port == 0 else given.port)
    kind, folder = "shared" if site.shared else "personal", shlex.quote(str(given.folder))
    print(f"Made a {kind} site for {site.contact} in {site.folder}, for every address.")
    print(
        "Its services:",
        ", ".join(f"{name} ({each.adapter})" for name, each in site.services.items()),
    )
    print(
        "\nNot carried over:", *(f"  {printable(each)}" for each in migration.left_behind), sep="\n"
    )
    print(
        "\nStop GRAM5's gatekeeper, and then:\n",
        f"  gramway admin check {folder}",
        f"  gramway serve {folder}",
        sep="\n",
    )
    return 0


def add_user(given: Namespace) -> int:
    from gatekeeper.admin import users
    from gsi.gridmap import BanList, GridMap
    from gsi.request import requested_key

    loaded = settings_file.load(given.folder)
    account = users.account_for(loaded, given.name, given.account)
    key = requested_key(given.request) if given.request else None
    print(identity := users.add_user(loaded, given.name, account, key))
    if key:
        _tell_what_to_send(loaded, given.name)
    if identity in BanList(loaded.ban_list):
        _warn(f"that identity is in {loaded.ban_list}; choose another name, or lift the ban")
    if not loaded.shared:
        complain(
            "Warning: all users of a personal site run as your account. Their jobs can read your "
            "files, each other's proxies and the site's CA key."
        )
    elif GridMap(loaded.grid_mapfile).all_accounts()[account] > 1:
        complain(
            f"Warning: another identity is mapped to {account} too. They cannot control each "
            "other's jobs, but their jobs can read each other's proxies and files."
        )
    return 0


def renew_user(given: Namespace) -> int:
    from gatekeeper.admin import issued, users
    from gsi.credential import moment
    from gsi.request import requested_key

    loaded = settings_file.load(given.folder)
    if given.name is not None:
        key = requested_key(given.request) if given.request else None
        renewed = dict([users.renew_user(loaded, given.name, key)])
    elif given.request:
        raise SiteError("--request needs the user's name; give NAME")
    elif not (renewed := users.renew_due_users(loaded)):
        print("The site's CRL is current, and no certificate whose key it holds is near its end.")
    for name, end in renewed.items():
        print(f"The certificate of {name} is renewed until {moment(end)}.")
        if not issued.read(loaded).users[name].site_holds_key:
            _tell_what_to_send(loaded, name)
    for warning in users.expiry_warnings(loaded):
        _warn(warning)
    return 0


def remove_user(given: Namespace) -> int:
    from gatekeeper.admin import users

    loaded = settings_file.load(given.folder)
    identity, revoked, is_banned = users.remove_user(loaded, given.name)
    cancel = shlex.join(["gramway", "admin", "cancel", str(given.folder), "--identity", identity])
    print(f"{identity} is removed, and {revoked} certificate(s) are revoked.")
    print(f"Its jobs run on. To end them: {cancel}")
    if is_banned:
        _warn(
            "a certificate of that user was not found, and so cannot be revoked; the identity is "
            f"in {loaded.ban_list} instead, so give its name to nobody else"
        )
    return 0


def _tell_what_to_send(site: Settings, name: str) -> None:
    from gatekeeper.admin.users import home_of

    environment = shlex.join(["gramway", "env", str(site.folder), "--user", name])
    complain(
        f'On this machine, the user now runs eval "$({environment})" and grid-proxy-init.\n'
        f"For another machine, send the user {home_of(site, name) / 'usercert.pem'} "
        f"and the files in {site.trust_folder}."
    )


def _warn(text: str) -> None:
    complain(f"Warning: {text}")


def env(given: Namespace) -> int:
    from gatekeeper.admin.users import client_environment

    loaded = settings_file.load(given.folder)
    for name, value in client_environment(loaded, given.user, _warn).items():
        print(f"export {name}={shlex.quote(value)}")
    return 0


def serve(given: Namespace) -> int:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until the launcher is there to reload
    from gatekeeper.launcher import process

    return process.serve(given.folder)
