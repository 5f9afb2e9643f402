"""The parts of a request that come from `--in` and `--out`.

Each file or folder arrives under the last part of its path.
"""

import os
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from clients.jobs.requests import local_url
from gram.arrays import has_placeholder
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
    return [name for name, _ in _with_destinations(names, is_result=True)]


def check_no_input_is_replaced(inputs: list[str], outputs: list[str]) -> None:
    """Refuse a result from a folder of the job that would arrive in the place of an input."""
    here = [name for name in inputs if os.path.dirname(os.path.abspath(name)) == os.getcwd()]
    results = (name for name, url in map(_split, outputs) if not (url or has_placeholder(name)))
    for result in (name for name in results if "/" in os.path.normpath(name)):
        for name in (name for name in here if not is_url(name)):
            ends = _last_part(name), _last_part(result)
            if fnmatchcase(*ends) or fnmatchcase(*reversed(ends)):
                folder = quoted(f"{os.path.dirname(os.path.normpath(result))}/")
                message = f"the result {quoted(result)} would replace your input {quoted(name)}"
                raise GramError(Code.BAD_FILE_STAGE_OUT, f"{message}; use --out {folder} instead")


def path_in_task(line: str) -> str:
    """Return the path at which a task finds the local file that a line of `--each` names."""
    if not os.path.isabs(line):
        return line
    if not Path(line).is_relative_to(Path.cwd()):
        problem = (
            f"the line {quoted(line)} names a file outside this folder, which --in cannot send"
        )
        raise GramError(Code.BAD_FILE_STAGE_IN, f"{problem}; write it as in --in '/data/{{}}'")
    return os.path.relpath(line)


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


def _with_destinations(
    names: Iterable[str], *, is_result: bool = False
) -> Iterator[tuple[str, str]]:
    """Yield each name with the path under which it arrives. Two names must not share a path."""
    taken: dict[str, str] = {}
    for name in dict.fromkeys(names):
        last = _last_part(name)
        if is_result and has_placeholder(name):  # It keeps its folders.
            yield name, name
        elif last in ("", ".", "..") or (is_pattern(last) and not names_folder(name)):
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
