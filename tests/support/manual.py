"""The manual's examples, and a way to run a page of them as a reader would."""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

TOP = Path(__file__).parents[2]
PAGES = {path.name: path for path in [TOP / "README.md", *sorted(TOP.glob("docs/*.md"))]}

_BLOCK = re.compile(r"(?ms)^(?:<!-- (not run|file): ([^\n]*) -->\n)?```(\w*)\n(.*?)^```$")
# A reader leaves a server in one terminal, and continues in another.
_SERVER = re.compile(r"(?m)^(?=gramway serve |globus-gass-server )")
_TERMINALS = """
leave() { coproc "$@"; left=$COPROC_PID; read -r _ <&"${COPROC[0]}"; }
stop() { kill $left; wait $left || :; left=; }
trap 'kill $left $servers 2>/dev/null || :' EXIT
"""


class Block(NamedTuple):
    mark: str
    remark: str
    language: str
    text: str


def blocks(page):
    return [Block(*groups) for groups in _BLOCK.findall(PAGES[page].read_text())]


def examples(page, language):
    return [block.text for block in blocks(page) if block.language == language and not block.mark]


def run_page(page, env, before=(), swap=()):
    """Run the page's shell examples, and return what they print.

    `before` has pairs of a text and code to put before it. `swap` has pairs of a text and its
    replacement.
    """
    for block in (block for block in blocks(page) if block.mark == "file"):
        Path(block.remark).parent.mkdir(parents=True, exist_ok=True)
        Path(block.remark).write_text(block.text)
    script = _SERVER.sub("leave ", "".join(examples(page, "sh")))
    for old, new in [*((text, f"{code}\n{text}") for text, code in before), *swap]:
        assert old in script
        script = script.replace(old, str(new))
    assert "example.org" not in script
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        command = ["bash", "-ex", "-o", "pipefail", "-c", _TERMINALS + script]
        status = subprocess.call(command, env=env, stdin=subprocess.DEVNULL, stdout=out, stderr=err)
        out.seek(0), err.seek(0)
        printed, stderr = out.read(), err.read()
    assert (status, "Traceback" in stderr) == (0, False), printed + stderr
    return printed
