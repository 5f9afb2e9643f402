"""Tables, and the blocks of a page that hold them."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence

_BLOCK = re.compile(r"(?s)(<!-- make docs: (\w+) -->\n).*?(<!-- end -->)")


def table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(cells: Sequence[object]) -> str:
        return "| " + " | ".join(str(each).replace("|", "\\|") for each in cells) + " |\n"

    return line(heads) + "|---" * len(heads) + "|\n" + "".join(map(line, rows))


def filled(page: str, parts: Mapping[str, Callable[[], str]]) -> str:
    return _BLOCK.sub(lambda block: f"{block[1]}\n{parts[block[2]]()}\n{block[3]}", page)
