"""The names of a batch script's output files. They are Slurm's patterns, as in `run-%j.out`.

`%j` is the job's id at its scheduler, `%x` its name, `%u` its account and `%N` its first host.
"""

import glob
import os
import re
from collections.abc import Mapping
from pathlib import Path
from shlex import quote

_FIELD = re.compile(r"%(\d*)(.)")


def as_file_pattern(pattern: str, known: Mapping[str, str] = {}) -> str:
    """Return a path in which each field has its `known` value, or else is a wildcard."""

    def value(field: re.Match[str]) -> str:
        width, letter = field.groups()
        if letter == "%":
            return "%"
        text = known.get("j" if letter == "A" else letter, "")
        return (text.zfill(min(int(width or 0), 10)) if text.isdigit() else text) or "*"

    exact = _FIELD.sub(value, pattern)
    if "*" not in os.path.basename(exact):
        return exact
    folder, name = os.path.split(pattern)
    return os.path.join(_FIELD.sub(value, folder), _FIELD.sub(value, glob.escape(name)))


def result_name(pattern: str) -> str:
    """Return the name under which `results` lists the file. It is also its path when fetched.

    Only a plain folder inside the job's directory is part of that name.
    """
    folder, name = os.path.split(os.path.normpath(pattern))
    is_plain = not (folder.startswith(("/", "~", "..")) or re.search("[%*?[]", folder))
    return os.path.join(folder if is_plain else "", as_file_pattern(name))


def folder_of(pattern: str) -> str | None:
    """Return the folder inside the job's directory that must exist for the file, if any."""
    return os.path.dirname(result_name(pattern)) or None


def as_shell_word(directory: Path, pattern: str, words: Mapping[str, str]) -> str:
    """Return the file's path as one word of the shell. `words` has the code for each field."""
    start = "" if os.path.isabs(pattern) else quote(f"{directory}/")
    if pattern.startswith("~/"):
        start, pattern = '"$HOME"', pattern[1:]
    text, *rest = _FIELD.split(pattern)
    fields = zip(rest[1::3], rest[2::3], strict=True)
    parts = (words.get(letter, quote(letter)) + quote(after) for letter, after in fields)
    return start + quote(text) + "".join(parts)
