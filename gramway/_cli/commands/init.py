"""The `gramway init` command, which creates a new site or migrates one from GRAM5."""

import os
import shlex
from argparse import ArgumentTypeError, Namespace
from pathlib import Path

from clients.terminal.command import whole_number
from gatekeeper.admin.globus_settings import Installation
from gatekeeper.admin.migration import Migration
from gatekeeper.admin.site_folder import create, free_port
from gatekeeper.ca.users import standard_umask
from gatekeeper.errors import SiteError
from gram.contacts import DEFAULT_PORT
from gramway._cli.flags import flag, repeatable, site_command, switch
from rsl.errors import printable


def _port(text: str) -> int:
    if whole_number(text) > 65535:
        raise ArgumentTypeError("give a number up to 65535")
    return int(text)


@site_command(
    "--port 0",
    flag("--port N", "the port to listen on; 0 picks a free one (default: 2119)", type=_port),
    repeatable(
        "--service NAME[=ADAPTER]",
        "add the service jobmanager-NAME; may be repeated, and the first scheduler is the default",
    ),
    switch("--shared", "create a site for many accounts, which root runs"),
    flag(
        "--from-globus [PLACE]",
        "copy the settings of GRAM5, whose settings or root folder is PLACE (default: /)",
        const=Path("/"),
        type=Path,
    ),
)
def init(args: Namespace) -> None:
    _migrate(args) if args.from_globus else _create(args)


def _create(args: Namespace) -> None:
    port = DEFAULT_PORT if args.port is None else args.port
    settings = create(args.folder, port, args.service, shared=args.shared)
    folder = shlex.quote(str(args.folder))
    print(f"Made a site for {settings.contact} in {settings.folder}. To use it:\n")
    if settings.shared:
        print(f"  gramway add-user {folder} NAME --account ACCOUNT")
    print(f"  gramway serve {folder}")
    print('\nOnce that says "ready", in another terminal:\n')
    print(f'  eval "$(gramway env {folder}{" --user NAME" if settings.shared else ""})"')
    print("  gramway run /bin/echo hello")


def _migrate(args: Namespace) -> None:
    """Create a site from the settings of a GRAM5 installation."""
    if args.service:
        raise SiteError("the services come from GRAM5; leave out --service")
    migration = Migration(Installation.at(args.from_globus), args.shared or os.geteuid() == 0)
    with standard_umask():
        settings = migration.write(args.folder, free_port() if args.port == 0 else args.port)
    kind, folder = "shared" if settings.shared else "personal", shlex.quote(str(args.folder))
    print(f"Made a {kind} site for {settings.contact} in {settings.folder}, for every address.")
    services = (f"{name} ({service.adapter})" for name, service in settings.services.items())
    print("Its services:", ", ".join(services))
    print("\nNot carried over:", *map(printable, migration.not_migrated), sep="\n  ")
    print("\nStop GRAM5's gatekeeper, and then:\n")
    print(f"  gramway admin check {folder}\n  gramway serve {folder}")
