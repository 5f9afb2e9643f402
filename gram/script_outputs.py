"""The names of a batch script's output files. They are Slurm's patterns, as in `run-%j.out`.

`%j` is the job's id at its scheduler, `%x` its name, `%u` its account and `%N` its first host.
In an array, `%a` is the task's index and `%A` the id of the scheduler's array.
"""

import glob
import os
import re
from collections.abc import Mapping
from shlex import quote

_FIELD = re.compile(r"%(\d*)(.)")
_MAX_PADDING = 10


def as_file_pattern(pattern: str, known: Mapping[str, str] = {}) -> str:
    """Return a path in which each field has its `known` value, or else is a wildcard."""

    def value(field: re.Match[str]) -> str:
        width, letter = field.groups()
        if letter == "%":
            return "%"
        text = known.get(letter, "")
        return (text.zfill(_padding(width)) if text.isdigit() else text) or "*"

    exact = _FIELD.sub(value, pattern)
    if "*" not in os.path.basename(exact):
        return exact
    folder, name = os.path.split(pattern)
    return os.path.join(_FIELD.sub(value, folder), _FIELD.sub(value, glob.escape(name)))


def _padding(width: str) -> int:
    """Return the digits to which a field is padded. Unlike `int`, `float` takes any length."""
    return int(min(float(width or 0), _MAX_PADDING))


def with_field(pattern: str, letter: str, text: str) -> str:
    return _FIELD.sub(lambda field: text if field[2] == letter else field[0], pattern)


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


def as_shell_word(directory: str, pattern: str, words: Mapping[str, str]) -> str:
    """Return the file's path as one word of the shell.

    `directory` is the code for the start of a relative path, and `words` has that for each field.
    """
    start = "" if os.path.isabs(pattern) else directory
    if pattern.startswith("~/"):
        start, pattern = '"$HOME"', pattern[1:]
    text, *rest = _FIELD.split(pattern)
    parts = [start, quote(text)]
    for width, letter, after in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        word = words.get(letter, quote(letter))
        is_padded = width and letter in "aAj" and letter in words
        parts += [
            f'"$(printf %0{_padding(width)}d {word})"' if is_padded else word,
            quote(after),
        ]
    return "".join(parts)
