"""`--in` and `--out`, as pairs to stage. Each file or folder arrives under its last name."""

import os
from collections.abc import Iterator

from clients.requests import our_file
from gram.errors import Code, GramError
from gram.locations import decode_path, is_pattern, is_url, names_folder
from rsl.errors import quoted
from rsl.tree import Value, sequence


def staged_in(names: list[str]) -> list[Value]:
    return [
        sequence(name if is_url(name) else our_file(name), arrival)
        for name, arrival in _arrivals([_with_slash(name, name) for name in names])
    ]


def staged_out(texts: list[str], *, stays: bool = True) -> list[Value]:
    """Unless the command `stays`, each needs a URL."""
    sent: list[Value] = []
    fetched = []
    for text in texts:
        name, _, url = text.partition("=")
        if "*" in os.path.dirname(name.rstrip("/")):
            message = f"only the last part of {quoted(name)} can be a pattern; name its folder"
            raise GramError(Code.BAD_FILE_STAGE_OUT, message)
        if is_url(url):
            sent.append(sequence(name, url))
        elif stays:
            fetched.append(_with_slash(text, _last_part(text)))
        else:
            cure = "write FILE=URL, or name a --dir from which `gramway get` can fetch it"
            message = f"nobody will be here to take {quoted(text)}; {cure}"
            raise GramError(Code.BAD_FILE_STAGE_OUT, message)
    return sent + [sequence(name, our_file(arrival)) for name, arrival in _arrivals(fetched)]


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
