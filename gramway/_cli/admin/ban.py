"""The `gramway admin ban` and `unban` commands."""

from argparse import Namespace

from clients.terminal.command import print_error
from gass.files import atomic_write
from gatekeeper.admin.socket_client import settings_in_force
from gatekeeper.admin.state_access import audit_action
from gatekeeper.errors import SiteError
from gramway._cli.flags import flag, site_command
from gsi import gridmap
from rsl.errors import is_plain_text, quoted

_identity_command = site_command(
    "'/O=Example/CN=Full Name'",
    flag("IDENTITY", "the identity, as it is written in the grid-mapfile"),
)


@_identity_command
def ban(args: Namespace) -> None:
    settings, identity = settings_in_force(args.folder), checked_identity(args)
    if identity not in gridmap.BanList(settings.ban_list):
        settings.ban_list.touch(0o644)
        gridmap.append(settings.ban_list, identity, "")
    audit_action(settings, f"ban {identity}")
    if not gridmap.GridMap(settings.grid_mapfile).accounts(identity):
        print_error("Warning: that identity is not in the grid-mapfile; check its spelling.")
    print(
        f"{identity} is banned. Its jobs keep running; "
        "`gramway admin cancel --identity` cancels them."
    )


@_identity_command
def unban(args: Namespace) -> None:
    settings, identity = settings_in_force(args.folder), checked_identity(args)
    bans = gridmap.BanList(settings.ban_list)
    if identity not in bans:
        raise SiteError(f"{quoted(identity)} is not in {settings.ban_list}; check its spelling")
    text = bans.without(identity)
    with atomic_write(settings.ban_list, "admin") as file:
        file.write(text.encode())
    if identity in gridmap.BanList(settings.ban_list):
        raise SiteError(
            f"a line of {settings.ban_list} may mean this identity or a longer name, "
            "and so bans both; put that line's name in quotes, and try again"
        )
    audit_action(settings, f"unban {identity}")
    print(f"{identity} is no longer banned.")


def checked_identity(args: Namespace) -> str:
    """Return the identity that the arguments name, if it can be written in a grid-mapfile."""
    identity = str(args.identity).strip()
    if not (is_plain_text(identity) and gridmap.is_writable(identity)):
        hint = 'write it as "/O=Example/CN=Full Name"'
        raise SiteError(f"{quoted(identity)} is not a valid identity; {hint}")
    return identity
