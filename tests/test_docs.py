"""The docs list things that the code defines. These keep the two in step."""

import re
from dataclasses import fields
from pathlib import Path

from gatekeeper.settings import Settings
from gram.attributes import ATTRIBUTES

TESTS = Path(__file__).parent


def page(name):
    return (TESTS.parent / "docs" / name).read_text()


def test_each_promise_names_a_real_test():
    named = re.findall(r"\| `(test_\w+\.py)` \| `(\w+)` \|", page("promises.md"))
    assert len(named) > 20
    assert [name for file, name in named if f"def {name}(" not in (TESTS / file).read_text()] == []


def test_each_attribute_is_described():
    assert [name for name in ATTRIBUTES if not re.search(f"[`(]{name}[` ]", page("rsl.md"))] == []


def test_each_setting_is_described_with_its_default():
    rows = (page("site.md") + page("limits.md")).splitlines()
    for setting in fields(Settings):
        if setting.name not in ("folder", "environment", "services"):
            row = next(row for row in rows if re.match(rf"\|[^|]*`{setting.name}`", row))
            if type(setting.default) is int:
                assert f"| {setting.default} |" in row
