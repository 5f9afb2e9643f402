"""The `gramway admin page` command."""

from argparse import Namespace

from gatekeeper.admin.socket_client import settings_in_force
from gatekeeper.admin.state_access import as_gatekeeper
from gatekeeper.config.settings import FILE_NAME
from gatekeeper.errors import SiteError
from gatekeeper.faces.monitor.token import current_token, new_token
from gramway._cli.flags import site_command, switch
from rsl.errors import printable


@site_command("", switch("--new", "replace the token first, so that the old address stops working"))
def page(args: Namespace) -> None:
    settings = settings_in_force(args.folder)
    if not settings.monitor_port:
        raise SiteError(
            f"the page is off; set monitor_port in {settings.folder / FILE_NAME}, and reload"
        )
    with as_gatekeeper(settings):
        folder = settings.state_folder
        token = (not args.new and current_token(folder)) or new_token(folder)
    print(printable(f"http://127.0.0.1:{settings.monitor_port}/{token}/"))
