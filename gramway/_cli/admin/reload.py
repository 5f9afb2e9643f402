"""The `gramway admin reload` command."""

from argparse import Namespace

from gatekeeper.admin.reload import reload as reload_settings
from gramway._cli.flags import site_command


@site_command("")
def reload(args: Namespace) -> None:
    print(f"{reload_settings(args.folder).contact} has its new settings.")
