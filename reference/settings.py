"""The settings reference, from etc/gramway.toml. A test compares that file with the code."""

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


class SampleSetting(NamedTuple):
    """A setting as the sample file describes it."""

    title: str
    section: str
    name: str
    value: str
    default: str | None  # None if `value` is the default
    meaning: str


def in_sample() -> Iterator[SampleSetting]:
    """Yield the settings of the sample file, in order."""
    title = section = ""
    for block in SAMPLE.read_text().strip().split("\n\n")[1:]:
        if heading := _HEADING.fullmatch(block):
            title, section = heading[1], heading[2] or ""
        elif match := _SETTING.fullmatch(block):
            meaning = " ".join(line[2:] for line in match[1].splitlines())
            yield SampleSetting(title, section, match[2], match[3], match[4], meaning)
        else:
            raise ValueError(f"neither a heading nor a setting: {block}")


def reference() -> str:
    return "\n".join(
        f"## {title}\n\n"
        + (f"Under `{section}`.\n\n" if section else "")
        + table(["Setting", "Default", "Meaning"], map(_row, settings))
        for (title, section), settings in groupby(in_sample(), lambda setting: setting[:2])
    )


def _row(setting: SampleSetting) -> list[str]:
    sentences = [re.sub(r": docs/(\S+)$", r" ([more](\1)).", setting.meaning)]
    if setting.default:
        sentences.append(f"Example: `{setting.value}`")
    if not setting.section and setting.name in BOUNDS:
        sentences.append("From {:,} to {:,}.".format(*BOUNDS[setting.name]))
    return [f"`{setting.name}`", setting.default or f"`{setting.value}`", " ".join(sentences)]
