"""globus-gass-server: offer this machine's files to your own identity."""

import os
import re
import socket
import sys
import threading
from pathlib import Path

from clients.jobs.private_keys import holds_key
from clients.terminal.command import GlobusFlagParser, UsageError, whole_number
from clients.transport.endpoint import open_listener
from clients.transport.user import User
from gass.console import Console
from gass.http import ByteStream
from gass.server import FileRequestRefused, FileServer
from gram.locations import decode_path, served_path

_SHUTDOWN = Path("/dev/globus_gass_client_shutdown")
_DEFAULT_LETTERS = "ltuowre"
_FLAGS = {
    ("-r", "-read"): "allow clients to read files",
    ("-w", "-write"): "allow clients to write files",
    ("-o",): "send uploads to /dev/stdout to the server's stdout",
    ("-e",): "send uploads to /dev/stderr to the server's stderr",
    ("-t", "-tilde-expand"): "expand /~/ to your home folder",
    ("-u", "-user-expand"): "expand /~NAME/ to the home folder of the account NAME",
    ("-c", "-client-shutdown"): "exit when globus-gass-server-shutdown requests it",
    ("-l", "-linebuffer"): "ignored, because output is never buffered",
    ("-s", "-silent"): "do not print the server's URL",
    ("-i", "-insecure"): "refused, because anyone could then read and write your files",
}


def main(arguments: list[str]) -> int:
    flags = GlobusFlagParser(
        "Serve this machine's files to your own identity, and print the server's URL.\n"
        f"The default is -{' -'.join(_DEFAULT_LETTERS)}, unless you give one of these or -c.",
        "globus-gass-server -r -t -p 40000",
    )
    for names, help_text in _FLAGS.items():
        flags.add_argument(
            *names, action="append_const", const=names[0][1], dest="on", help=help_text
        )
    flags.option("-n", metavar="LETTERS", help_text="turn off the flags with these letters")
    flags.option(
        "-p", metavar="PORT", help_text="the port (default: any free port)", parse=whole_number
    )
    args = flags.parse(arguments)
    on, off = set(args.on or ()), set(args.n or "")
    if "i" in on:
        raise UsageError("-i would let anyone read and write your files; use a proxy")
    if not off <= set(f"{_DEFAULT_LETTERS}sc") or (args.p or 0) > 65535:
        raise UsageError(f"-n takes letters of {_DEFAULT_LETTERS}sc, and -p a port up to 65535")
    letters = (on if on - {"s"} else on | set(_DEFAULT_LETTERS)) - off
    ended = threading.Event()
    shutdown = threading.local()  # gets an attribute in the thread that is told to shut down
    server = _server(letters, shutdown)

    def serve(channel: ByteStream) -> None:
        try:
            server.serve(channel)
        finally:
            if vars(shutdown):
                ended.set()

    ports = range(args.p, args.p + 1) if args.p else None
    with open_listener(User.from_environment(), "", serve, socket.gethostname(), ports) as listener:
        if "s" not in letters:
            print(listener.url)
        ended.wait()
    return 0


def _server(letters: set[str], shutdown: threading.local) -> FileServer:
    """Return a server that allows what the flags with these letters allow."""

    def locate(target: str) -> Path:
        if not (match := re.fullmatch(r"(?s)/+(~[^/]*)(.*)", decode_path(target))):
            path = served_path(target)
        elif (flag := "t" if match[1] == "~" else "u") in letters:
            path = Path("/", os.path.expanduser(match[1]) + match[2])
        else:
            raise FileRequestRefused(403, f"The server expands {match[1]} only with -{flag}")
        if path == _SHUTDOWN:
            vars(shutdown).update({"is_requested": True} if "c" in letters else {})
            # The stock server sends this response whether or not it shuts down.
            raise FileRequestRefused(400, "Bad Request", ("Connection", "close"))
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
        hint="the server needs -r or -w, and never serves a private key",
    )
