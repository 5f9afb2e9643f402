"""The `gramway serve` command, which runs a site in the foreground.

This process becomes the launcher, so this module must import no more than the launcher needs.
"""

import signal
from argparse import Namespace

from gramway._cli.flags import site_command


@site_command("")
def serve(args: Namespace) -> int:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # The launcher will handle it, and reload.
    from gatekeeper.launcher import process

    return process.serve(args.folder)
