"""The `gramway request-certificate` command, which makes a key and a certificate request."""

import getpass
import os
import shlex
import sys
from argparse import Namespace
from pathlib import Path

from gramway._cli.flags import command, flag, one_of, switch
from gsi.errors import GsiError
from gsi.request import new_key_and_request

_SHORTEST_PASS_PHRASE, _LONGEST_PASS_PHRASE = 4, 1023  # as in OpenSSL, which stock commands use


@command(
    "--folder ~/lab-key",
    flag("--folder DIR", "the folder for both files (default: ~/.globus)", type=Path),
    one_of(
        switch("--pass-phrase-stdin", "read the pass phrase from standard input"),
        switch("--no-pass-phrase", "leave the key unencrypted"),
    ),
)
def request_certificate(args: Namespace) -> None:
    folder = (args.folder or Path.home() / ".globus").absolute()
    key, request = folder / "userkey.pem", folder / "usercert_request.pem"
    for path in filter(os.path.lexists, (key, request)):
        raise GsiError(
            f"{path} already exists, and is never overwritten; name another place with --folder. "
            "A renewal needs no new request, but a key that was stolen or revoked does"
        )
    pass_phrase = None if args.no_pass_phrase else _new_pass_phrase(args.pass_phrase_stdin)
    key_pem, request_pem = new_key_and_request(pass_phrase)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    for path, data, mode in [(key, key_pem, 0o600), (request, request_pem, 0o644)]:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(data)
    certificate = folder / "usercert.pem"
    flags = shlex.join(["-cert", str(certificate), "-key", str(key)]) if args.folder else ""
    print(
        f"Your key is in {key}. Give it to nobody. Next:\n",
        f"1. Send {request} to the site's admin, who runs:",
        "     gramway add-user DIR NAME --request usercert_request.pem",
        f"2. Save the certificate that you get back as {certificate},",
        "   and the site's CA files in ~/.globus/certificates.",
        "3. Make a proxy, on each day that you work:",
        f"     grid-proxy-init {flags}".rstrip(),
        sep="\n",
    )


def _new_pass_phrase(from_stdin: bool) -> bytes:
    if from_stdin:
        phrase = sys.stdin.buffer.readline(4096).rstrip(b"\r\n")
    else:
        try:
            os.close(os.open("/dev/tty", os.O_RDONLY))
            phrase = os.fsencode(getpass.getpass("Choose a pass phrase for the new key:"))
            if phrase != os.fsencode(getpass.getpass("Type it again:")):
                raise GsiError("the two pass phrases differ; try again")
        except (OSError, EOFError):
            raise GsiError(
                "the key needs a pass phrase; type it at a terminal, pipe it in with "
                "--pass-phrase-stdin, or give --no-pass-phrase"
            ) from None
    if not _SHORTEST_PASS_PHRASE <= len(phrase) <= _LONGEST_PASS_PHRASE:
        raise GsiError(
            f"a pass phrase needs from {_SHORTEST_PASS_PHRASE} to {_LONGEST_PASS_PHRASE} "
            "characters; choose another, or give --no-pass-phrase"
        )
    return phrase
