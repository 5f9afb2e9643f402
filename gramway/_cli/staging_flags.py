"""The parts of a request that come from `--in` and `--out`.

Each file or folder arrives under the last part of its path.
"""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from clients.jobs.requests import local_url
from gram.errors import Code, GramError
from gram.locations import decode_path, is_pattern, is_url, names_folder
from rsl.errors import quoted
from rsl.tree import Value, sequence


def staged_in(names: list[str]) -> list[Value]:
    """Return a source and a destination for each `--in`."""
    return [
        sequence(name if is_url(name) else local_url(name), destination)
        for name, destination in _with_destinations(map(_with_slash, names))
    ]


def staged_out(texts: list[str]) -> list[Value]:
    """Return a source and a destination for each `--out` that has a URL."""
    return [sequence(name, url) for name, url in map(_split, texts) if url]


def result_names(texts: list[str]) -> list[str]:
    """Return the name of each `--out` with no URL. Raise `GramError` if it cannot be fetched."""
    names = [name for name, url in map(_split, texts) if not url]
    if names and not os.access(".", os.W_OK):
        message = f"the results cannot be written to {os.getcwd()}; run this in another folder"
        raise GramError(Code.STAGING_OUT, message)
    return [name for name, _ in _with_destinations(names)]


def sent_program(path: str, inputs: list[str]) -> str | None:
    """Return a program's path at the site, if it is inside a folder that `--in` sends."""
    for name, destination in _with_destinations(map(_with_slash, inputs)):
        folder, program = Path(os.path.abspath(name)), Path(os.path.abspath(path))
        if not is_url(name) and folder in program.parents and program.is_file():
            return os.path.join(".", os.path.normpath(destination), program.relative_to(folder))
    return None


def _split(text: str) -> tuple[str, str]:
    """Split the value of `--out` into the name and the URL, which may be empty."""
    name, _, url = text.partition("=")
    name, url = (name, url) if is_url(url) else (text, "")
    if "*" in os.path.dirname(name.rstrip("/")):
        message = f"only the last part of {quoted(name)} can be a pattern; name its folder"
        raise GramError(Code.BAD_FILE_STAGE_OUT, message)
    return name, url


def _with_slash(name: str) -> str:
    return f"{name}/" if os.path.isdir(name) and not names_folder(name) else name


def _with_destinations(names: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield each name with the path under which it arrives. Two names must not share a path."""
    taken: dict[str, str] = {}
    for name in dict.fromkeys(names):
        last = _last_part(name)
        if last in ("", ".", "..") or (is_pattern(last) and not names_folder(name)):
            yield name, "./"
        elif (other := taken.setdefault(last, name)) == name:
            path = f"./{last}" if last == "~" or ":" in last else last
            yield name, f"{path}/" if names_folder(name) else path
        else:
            message = f"{quoted(other)} and {quoted(name)} would arrive under one name; rename one"
            raise GramError(Code.BAD_FILE_STAGE_IN, message)


def _last_part(name: str) -> str:
    path = decode_path(name.partition("?")[0]) if is_url(name) else name
    return os.path.basename(path.rstrip("/"))
