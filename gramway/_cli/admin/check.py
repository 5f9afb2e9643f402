"""The `gramway admin check` command."""

from argparse import Namespace

from gatekeeper.admin.site_check import SiteChecks
from gramway._cli.checklist import Checklist
from gramway._cli.flags import flag, site_command


@site_command(
    "",
    flag(
        "--account ACCOUNT",
        "the account that queries schedulers (default: the first mapped account)",
    ),
)
def check(args: Namespace) -> int:
    checklist = Checklist()
    return checklist.run(SiteChecks(args.folder, args.account, checklist.warn).steps())
