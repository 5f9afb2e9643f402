"""The replacement of `$(Node)` in a parallel job. A shell gives each process its own values."""

from collections.abc import Mapping, Sequence
from shlex import quote

from clients.condor.macros import NODE

MAX_FILES = 10_000  # that `$(Node)` may give in one list


def for_each_node(texts: Sequence[str], count: int) -> list[str]:
    """Return the texts, with one for each node in place of a text that has `$(Node)`.

    Raises `ValueError`, whose message is meant to follow the name of the command with the texts.
    """
    if count * sum(NODE in text for text in texts) > MAX_FILES:
        hint = "lower machine_count, or name a folder"
        raise ValueError(f"gives more than {MAX_FILES:,} files with $(Node); {hint}")
    each = (
        text.replace(NODE, str(node))
        for text in texts
        for node in range(count if NODE in text else 1)
    )
    return list(dict.fromkeys(each))


def shell_code(
    command: list[str], variables: Mapping[str, str], redirections: Mapping[str, str]
) -> str:
    """Return code that runs the command. `redirections` has a path for `<`, `>` or `2>`."""
    exports = [f"export {_word(f'{name}={value}')}" for name, value in variables.items()]
    is_joined = ">" in redirections and redirections[">"] == redirections.get("2>")
    files = (
        "2>&1" if is_joined and operator == "2>" else operator + _word(path)
        for operator, path in redirections.items()
    )
    return "; ".join([*exports, " ".join(["exec", *map(_word, command), *files])])


def _word(text: str) -> str:
    return '"$GRAMWAY_RANK"'.join(map(quote, text.split(NODE)))
