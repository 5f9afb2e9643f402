"""Markdown tables, and the generated blocks of a page."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence

_BLOCK = re.compile(r"(?s)(<!-- make docs: (\w+) -->\n).*?(<!-- end -->)")


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(cells: Sequence[object]) -> str:
        return "| " + " | ".join(str(cell).replace("|", "\\|") for cell in cells) + " |\n"

    return line(headings) + "|---" * len(headings) + "|\n" + "".join(map(line, rows))


def fill_blocks(page: str, parts: Mapping[str, Callable[[], str]]) -> str:
    """Return the page with each `make docs` block replaced by the part of that name."""
    return _BLOCK.sub(lambda block: f"{block[1]}\n{parts[block[2]]()}\n{block[3]}", page)
