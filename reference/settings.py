"""The settings, from etc/gramway.toml. A test holds that file against the code."""

import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from gatekeeper.config.settings_file import BOUNDS
from reference.markdown import table

SAMPLE = Path(__file__).parent.parent / "etc/gramway.toml"

_HEADING = re.compile(r"## (.*)(?:\n#(\[.*\]))?")
_SETTING = re.compile(r'((?:# .*\n)+)#(\w+|"[^"]*") = (.*?)(?:  # default: (.*))?')


class Setting(NamedTuple):
    title: str
    section: str
    name: str
    value: str
    default: str | None  # None if that is the value
    meaning: str


def in_sample() -> Iterator[Setting]:
    title = section = ""
    for block in SAMPLE.read_text().strip().split("\n\n")[1:]:
        if heading := _HEADING.fullmatch(block):
            title, section = heading[1], heading[2] or ""
        elif found := _SETTING.fullmatch(block):
            meaning = " ".join(line[2:] for line in found[1].splitlines())
            yield Setting(title, section, found[2], found[3], found[4], meaning)
        else:
            raise ValueError(f"neither a heading nor a setting: {block}")


def reference() -> str:
    return "\n".join(
        f"## {title}\n\n"
        + f"Under `{section}`.\n\n" * bool(section)
        + table(["Setting", "Default", "Meaning"], map(_row, settings))
        for (title, section), settings in groupby(in_sample(), lambda each: each[:2])
    )


def _row(setting: Setting) -> list[str]:
    words = [re.sub(r": docs/(\S+)$", r" ([more](\1)).", setting.meaning)]
    if setting.default:
        words.append(f"Example: `{setting.value}`")
    if not setting.section and setting.name in BOUNDS:
        words.append("From {:,} to {:,}.".format(*BOUNDS[setting.name]))
    return [f"`{setting.name}`", setting.default or f"`{setting.value}`", " ".join(words)]
