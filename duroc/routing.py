"""The routing of messages between subjobs.

A message has a name and one line of text. The name is `FROM.TO.NUMBER`, where TO may be `all`.
An exit notice is named `gone.RANK` for one rank, or `ended.FIRST.STOP` for a range of ranks.
A message may safely be delivered twice, so there are no acknowledgements.
Most programs send no messages, so a subjob gets exit notices only after it has sent `listening`.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress

from gram.subjob import World

MAX_TEXT_BYTES = 4096
MAX_MESSAGES = 100_000  # from one subjob
MAX_BATCH_SIZE = 100

_MAX_LINE_BYTES = 8 * MAX_TEXT_BYTES

_SENT = r"([0-9]{1,7})\.([0-9]{1,7}|all)\.[0-9]{1,7}"
_GONE = r"gone\.([0-9]{1,7})"
NAME = rf"{_SENT}|{_GONE}|ended\.[0-9]{{1,7}}\.[0-9]{{1,7}}"
END_OF_MESSAGES = "end"  # the last message that a subjob sends
LISTENING = "listening"

Messages = dict[str, str]


class RoutingTable:
    """A router whose methods return the messages to deliver, by the index of the receiving subjob.

    A subjob can send only for its own ranks, and a repeated message is dropped.
    """

    def __init__(self, world: World) -> None:
        self._ranks = world.ranks
        self._seen: defaultdict[int, set[str]] = defaultdict(set)
        self._exit_notices: Messages = {}
        self._listeners: set[int] = set()

    def route(self, sender: int, messages: Mapping[str, str]) -> dict[int, Messages]:
        routed: defaultdict[int, Messages] = defaultdict(dict)
        if LISTENING in messages and sender not in self._listeners:
            self._listeners.add(sender)
            routed |= {sender: dict(self._exit_notices)} if self._exit_notices else {}
        for match, text in self._new_messages(sender, messages, _SENT):
            for index, ranks in self._ranks.items():
                if index != sender and (match[2] == "all" or int(match[2]) in ranks):
                    routed[index][match[0]] = text
        return routed

    def rank_exit_notices(self, sender: int, messages: Mapping[str, str]) -> dict[int, Messages]:
        """Return notices of ranks that have exited. Deliver them after the result of `route`."""
        return self._notify(sender, [m[0] for m, _ in self._new_messages(sender, messages, _GONE)])

    def subjob_exit_notices(self, sender: int) -> dict[int, Messages]:
        """Return notices that a whole subjob has ended, so that no process waits for it."""
        ranks = self._ranks[sender]
        return self._notify(sender, [f"ended.{ranks.start}.{ranks.stop}"])

    def _notify(self, sender: int, names: list[str]) -> dict[int, Messages]:
        notices = dict.fromkeys(names, "")
        self._exit_notices |= notices
        return dict.fromkeys(self._listeners - {sender}, notices) if notices else {}

    def _new_messages(
        self, sender: int, messages: Mapping[str, str], pattern: str
    ) -> Iterator[tuple[re.Match[str], str]]:
        seen = self._seen[sender]
        for name, text in messages.items():
            match = re.fullmatch(pattern, name)
            is_valid = "\n" not in text and "\0" not in text and len(text) <= MAX_TEXT_BYTES
            is_new = name not in seen and len(seen) < 2 * MAX_MESSAGES
            if match and int(match[1]) in self._ranks[sender] and is_valid and is_new:
                seen.add(name)
                yield match, text


class MessageReader:
    """A parser for a stream of JSON lines, each with the name and the text of a message."""

    _rest = b""  # the start of a line that is not complete yet

    def feed(self, data: bytes) -> Messages:
        """Return the messages that `data` completes. Raise `ValueError` if one is malformed."""
        *lines, self._rest = (self._rest + data).split(b"\n")
        with suppress(TypeError, RecursionError):
            pairs = [json.loads(line) for line in lines if line]
            if len(self._rest) <= _MAX_LINE_BYTES:
                return {str(name): str(text) for name, text in pairs}
        raise ValueError("the messages are malformed")


def in_batches(messages: Messages) -> Iterator[Messages]:
    pairs = list(messages.items())
    for start in range(0, len(pairs), MAX_BATCH_SIZE):
        yield dict(pairs[start : start + MAX_BATCH_SIZE])
