"""globus-gass-server: offer this machine's files to your own identity."""

import os
import re
import socket
import sys
import threading
from pathlib import Path

from clients.jobs.private_keys import holds_key
from clients.terminal.command import Flags, UsageError, whole_number
from clients.transport.endpoint import open_listener
from clients.transport.user import User
from gass.console import Console
from gass.http import Wire
from gass.server import FileServer, Refusal
from gram.locations import decode_path, served_path

_SHUTDOWN = Path("/dev/globus_gass_client_shutdown")
_USUAL = "ltuowre"
_FLAGS = {
    ("-r", "-read"): "let files be read",
    ("-w", "-write"): "let files be written",
    ("-o",): "write /dev/stdout to our stdout",
    ("-e",): "write /dev/stderr to our stderr",
    ("-t", "-tilde-expand"): "take /~/ for your home",
    ("-u", "-user-expand"): "take /~NAME/ for that account's",
    ("-c", "-client-shutdown"): "exit when globus-gass-server-shutdown asks",
    ("-l", "-linebuffer"): "no effect: output is not buffered",
    ("-s", "-silent"): "do not print the URL",
    ("-i", "-insecure"): "not offered: it would give your files to anyone",
}


def main(arguments: list[str]) -> int:
    flags = Flags(
        "Serve this machine's files to your own identity, and print the server's URL.\n"
        f"With none of -{' -'.join(_USUAL)} -c, all but the last are on.",
        "globus-gass-server -r -t -p 40000",
    )
    for names, purpose in _FLAGS.items():
        flags.add_argument(
            *names, action="append_const", const=names[0][1], dest="on", help=purpose
        )
    flags.option("-n", takes="LETTERS", does="turn those flags off")
    flags.option("-p", takes="PORT", does="by default a free one", parse=whole_number)
    given = flags.parse(arguments)
    on, off = set(given.on or ()), set(given.n or "")
    if "i" in on:
        raise UsageError("-i would let anyone read and write your files; use a proxy")
    if not off <= set(f"{_USUAL}sc") or (given.p or 0) > 65535:
        raise UsageError(f"-n takes letters of {_USUAL}sc, and -p a port up to 65535")
    letters = (on if on - {"s"} else on | set(_USUAL)) - off
    ended = threading.Event()
    server = _server(letters, asked := threading.local())

    def serve(channel: Wire) -> None:
        try:
            server.serve(channel)
        finally:
            if vars(asked):
                ended.set()

    ports = range(given.p, given.p + 1) if given.p else None
    with open_listener(User.from_environment(), "", serve, socket.gethostname(), ports) as listener:
        if "s" not in letters:
            print(listener.url)
        ended.wait()
    return 0


def _server(letters: set[str], asked: threading.local) -> FileServer:
    def locate(target: str) -> Path:
        if not (found := re.fullmatch(r"(?s)/+(~[^/]*)(.*)", decode_path(target))):
            path = served_path(target)
        elif (flag := "t" if found[1] == "~" else "u") in letters:
            path = Path("/", os.path.expanduser(found[1]) + found[2])
        else:
            raise Refusal(403, f"The server takes {found[1]} only with -{flag}")
        if path == _SHUTDOWN:
            vars(asked).update({"to_end": True} if "c" in letters else {})
            raise Refusal(400, "Bad Request", ("Connection", "close"))  # as stock's, either way
        return path

    def allows(letter: str, path: Path) -> bool:
        is_stream = path in (Path("/dev/stdout"), Path("/dev/stderr"))
        return letter in letters and not is_stream and not holds_key(path)

    streams = {"o": ("stdout", sys.stdout), "e": ("stderr", sys.stderr)}
    return FileServer(
        may_read=lambda path: allows("r", path),
        may_write=lambda path: allows("w", path),
        consoles={
            Path("/dev", name): Console(stream.fileno(), lambda _: None)
            for letter, (name, stream) in streams.items()
            if letter in letters
        },
        locate=locate,
        cure="it needs -r or -w, and serves no private key",
    )
