"""Which subjobs a message is for.

A message is a name and a line of text. The name is `FROM.TO.NUMBER`, where TO may be `all`, or
else `gone.RANK` or `ended.FIRST.STOP` for a range of ranks.
Delivering one twice does no harm, so nothing needs to be acknowledged.
Most programs never send one, so a subjob hears who has gone only once it has said `listening`.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

from gram.subjob import World

MAX_TEXT_BYTES = 4096
MAX_MESSAGES = 100_000  # from one subjob
MAX_AT_ONCE = 100

_MAX_LINE_BYTES = 8 * MAX_TEXT_BYTES

_SENT = r"([0-9]{1,7})\.([0-9]{1,7}|all)\.[0-9]{1,7}"
_GONE = r"gone\.([0-9]{1,7})"
NAME = rf"{_SENT}|{_GONE}|ended\.[0-9]{{1,7}}\.[0-9]{{1,7}}"
THE_END = "end"  # of all that a subjob sends
LISTENING = "listening"

Messages = dict[str, str]


class Router:
    """Its methods give messages by subjob. One speaks only for its own ranks, and only once."""

    def __init__(self, world: World) -> None:
        self._ranks = world.ranks
        self._seen: defaultdict[int, set[str]] = defaultdict(set)
        self._gone: Messages = {}
        self._listeners: set[int] = set()

    def route(self, sender: int, messages: Mapping[str, str]) -> dict[int, Messages]:
        routed: defaultdict[int, Messages] = defaultdict(dict)
        if LISTENING in messages and sender not in self._listeners:
            self._listeners.add(sender)
            routed |= {sender: dict(self._gone)} if self._gone else {}
        for found, text in self._news(sender, messages, _SENT):
            for index, ranks in self._ranks.items():
                if index != sender and (found[2] == "all" or int(found[2]) in ranks):
                    routed[index][found[0]] = text
        return routed

    def departures(self, sender: int, messages: Mapping[str, str]) -> dict[int, Messages]:
        """To be asked once what `route` gave has been delivered, which this must not overtake."""
        return self._tell(sender, [found[0] for found, _ in self._news(sender, messages, _GONE)])

    def farewell(self, sender: int) -> dict[int, Messages]:
        """For a subjob that has ended, so that nobody waits for it."""
        return self._tell(sender, [f"ended.{self._ranks[sender].start}.{self._ranks[sender].stop}"])

    def _tell(self, sender: int, names: list[str]) -> dict[int, Messages]:
        self._gone |= (news := dict.fromkeys(names, ""))
        return dict.fromkeys(self._listeners - {sender}, news) if news else {}

    def _news(
        self, sender: int, messages: Mapping[str, str], form: str
    ) -> Iterator[tuple[re.Match[str], str]]:
        seen = self._seen[sender]
        for name, text in messages.items():
            found = re.fullmatch(form, name)
            is_sound = "\n" not in text and "\0" not in text and len(text) <= MAX_TEXT_BYTES
            is_new = name not in seen and len(seen) < 2 * MAX_MESSAGES
            if found and int(found[1]) in self._ranks[sender] and is_sound and is_new:
                seen.add(name)
                yield found, text


class Reader:
    """Messages from a stream of JSON lines, each a name and a text."""

    def __init__(self) -> None:
        self._rest = b""

    def feed(self, data: bytes) -> Messages:
        """Raises `ValueError` on anything else."""
        *lines, self._rest = (self._rest + data).split(b"\n")
        try:
            pairs = [json.loads(line) for line in lines if line]
            if len(self._rest) <= _MAX_LINE_BYTES:
                return {str(name): str(text) for name, text in pairs}
        except (TypeError, RecursionError):
            pass
        raise ValueError("the messages are malformed")


def in_batches(messages: Messages) -> Iterator[Messages]:
    pairs = list(messages.items())
    return (dict(pairs[start : start + MAX_AT_ONCE]) for start in range(0, len(pairs), MAX_AT_ONCE))
