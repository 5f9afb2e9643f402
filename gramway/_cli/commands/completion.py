"""The `gramway completion` command, which prints a completion script for a shell."""

from argparse import Namespace

import shtab

from gramway._cli.flags import command, flag
from gramway._cli.main import build_parser


@command(
    "bash >> ~/.bash_completion",
    flag("bash|zsh|tcsh", "the shell that you use", dest="shell", choices=["bash", "zsh", "tcsh"]),
)
def completion(args: Namespace) -> None:
    script = shtab.complete(build_parser(), args.shell)
    # With `-o default`, bash completes file names where nothing else fits.
    print(script.replace("complete -o ", "complete -o default -o "))
