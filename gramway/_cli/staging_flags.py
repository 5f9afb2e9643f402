"""`--in` and `--out`, as parts of a request. Each file or folder arrives under its last name."""

import os
from collections.abc import Iterator
from pathlib import Path

from clients.jobs.requests import our_file
from gram.errors import Code, GramError
from gram.locations import decode_path, is_pattern, is_url, names_folder
from rsl.errors import quoted
from rsl.tree import Value, sequence


def staged_in(names: list[str]) -> list[Value]:
    return [
        sequence(name if is_url(name) else our_file(name), arrival)
        for name, arrival in _arrivals([_with_slash(name, name) for name in names])
    ]


def staged_out(texts: list[str]) -> list[Value]:
    """Return a pair to stage for each `--out` that has a URL."""
    return [sequence(name, url) for name, url in map(_split, texts) if url]


def fetched(texts: list[str]) -> list[str]:
    """Return the names of the other `--out`s. Raises `GramError` if they could not arrive here."""
    names = [name for name, url in map(_split, texts) if not url]
    if names and not os.access(".", os.W_OK):
        message = f"the results cannot be written to {os.getcwd()}; run this in another folder"
        raise GramError(Code.STAGING_OUT, message)
    return [name for name, _ in _arrivals(names)]


def sent_program(path: str, inputs: list[str]) -> str | None:
    """Return a program's path at the site, if it is sent as part of one of the folders."""
    for name, arrival in _arrivals([_with_slash(each, each) for each in inputs]):
        folder, program = Path(os.path.abspath(name)), Path(os.path.abspath(path))
        if not is_url(name) and folder in program.parents and program.is_file():
            return os.path.join(".", os.path.normpath(arrival), program.relative_to(folder))
    return None


def _split(text: str) -> tuple[str, str]:
    name, _, url = text.partition("=")
    name, url = (name, url) if is_url(url) else (text, "")
    if "*" in os.path.dirname(name.rstrip("/")):
        message = f"only the last part of {quoted(name)} can be a pattern; name its folder"
        raise GramError(Code.BAD_FILE_STAGE_OUT, message)
    return name, url


def _with_slash(name: str, ours: str) -> str:
    return f"{name}/" if os.path.isdir(ours) and not names_folder(name) else name


def _arrivals(names: list[str]) -> Iterator[tuple[str, str]]:
    taken: dict[str, str] = {}
    for name in dict.fromkeys(names):
        last = _last_part(name)
        if last in ("", ".", "..") or (is_pattern(last) and not names_folder(name)):
            yield name, "./"
        elif (other := taken.setdefault(last, name)) == name:
            yield name, "./" * (last == "~" or ":" in last) + last + "/" * names_folder(name)
        else:
            message = f"{quoted(other)} and {quoted(name)} would arrive under one name; rename one"
            raise GramError(Code.BAD_FILE_STAGE_IN, message)


def _last_part(name: str) -> str:
    path = decode_path(name.partition("?")[0]) if is_url(name) else name
    return os.path.basename(path.rstrip("/"))
