"""The `gramway` commands for a site's users: `add-user`, `renew-user`, `remove-user` and `env`."""

import shlex
from argparse import Namespace
from pathlib import Path

from clients.terminal.command import print_error
from gatekeeper.admin import user_environment
from gatekeeper.ca import issued, users
from gatekeeper.config import settings_file
from gatekeeper.config.settings import Settings
from gatekeeper.errors import SiteError
from gramway._cli.flags import flag, site_command
from gsi.credential import format_utc
from gsi.gridmap import BanList, GridMap
from gsi.request import requested_key


@site_command(
    "ada",
    flag("NAME", "the user's name, in letters and digits"),
    flag(
        "--account ACCOUNT",
        "on a shared site, the account that runs the user's jobs (default: NAME)",
    ),
    flag(
        "--request FILE",
        "certify the key in this certificate request, instead of making a key at the site",
        type=Path,
    ),
)
def add_user(args: Namespace) -> None:
    settings = settings_file.load(args.folder)
    account = users.account_for(settings, args.name, args.account)
    key = requested_key(args.request) if args.request else None
    identity = users.add_user(settings, args.name, account, key)
    print(identity)
    if key:
        _print_next_steps(settings, args.name)
    if identity in BanList(settings.ban_list):
        _print_warning(
            f"that identity is in {settings.ban_list}; choose another name, or lift the ban"
        )
    if not settings.shared:
        print_error(
            "Warning: all users of a personal site run as your account. Their jobs can read your "
            "files, each other's proxies and the site's CA key."
        )
    elif GridMap(settings.grid_mapfile).all_accounts()[account] > 1:
        print_error(
            f"Warning: another identity is mapped to {account} too. They cannot control each "
            "other's jobs, but their jobs can read each other's proxies and files."
        )


@site_command(
    "ada",
    flag(
        "[NAME]", "the user (default: all whose key the site holds and who have under 30 days left)"
    ),
    flag(
        "--request FILE",
        "certify the key in this certificate request, instead of the user's present key",
        type=Path,
    ),
)
def renew_user(args: Namespace) -> None:
    settings = settings_file.load(args.folder)
    if args.name is not None:
        key = requested_key(args.request) if args.request else None
        renewed = dict([users.renew_user(settings, args.name, key)])
    elif args.request:
        raise SiteError("--request needs the user's name; give NAME")
    elif not (renewed := users.renew_due_users(settings)):
        print("The site's CRL is current, and no certificate whose key it holds expires soon.")
    for name, end in renewed.items():
        print(f"The certificate of {name} is renewed until {format_utc(end)}.")
        if not issued.read(settings).users[name].site_holds_key:
            _print_next_steps(settings, name)
    for warning in users.expiry_warnings(settings):
        _print_warning(warning)


@site_command("ada", flag("NAME", "the user's name, as passed to add-user"))
def remove_user(args: Namespace) -> None:
    settings = settings_file.load(args.folder)
    identity, revoked, is_banned = users.remove_user(settings, args.name)
    cancel = shlex.join(["gramway", "admin", "cancel", str(args.folder), "--identity", identity])
    print(f"{identity} is removed, and {revoked} certificate(s) are revoked.")
    print(f"Its jobs keep running. To cancel them: {cancel}")
    if is_banned:
        _print_warning(
            "a certificate of that user was not found, and so cannot be revoked; the identity is "
            f"in {settings.ban_list} instead, so give its name to nobody else"
        )


@site_command(
    "> site.env", flag("--user NAME", "a name from add-user (default: user)", default="user")
)
def env(args: Namespace) -> None:
    settings = settings_file.load(args.folder)
    for name, value in user_environment.client_environment(
        settings, args.user, _print_warning
    ).items():
        print(f"export {name}={shlex.quote(value)}")


def _print_next_steps(settings: Settings, name: str) -> None:
    environment = shlex.join(["gramway", "env", str(settings.folder), "--user", name])
    print_error(
        f'On this machine, the user now runs eval "$({environment})" and grid-proxy-init.\n'
        f"For another machine, send the user {users.home_of(settings, name) / 'usercert.pem'} "
        f"and the files in {settings.trust_folder}."
    )


def _print_warning(text: str) -> None:
    print_error(f"Warning: {text}")
