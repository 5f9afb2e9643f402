"""Mutations of whole words and lines, since changed bytes seldom get past a regular expression."""

import random
import re

import atheris

_WORD = re.compile(rb"[A-Za-z_]+|[0-9]+|.", re.DOTALL)
_ODD_WORDS = [
    *(b"", b"0", b"-1", b"1e999", b"99999999999", b"NaN", b"null", b"true", b"[]", b"{}", b'""'),
    *(b"\\ud800", b"\\u0000", b"\xff", b"\x1b"),
    *(character.encode() for character in "\xa0\xb2\u0130\u017f\u0663\u2028"),
]


class TextMutator:
    """A mutator that takes its words and lines from the seeds."""

    def __init__(self, seeds: list[bytes]) -> None:
        self._words = sorted({word for seed in seeds for word in _WORD.findall(seed)})
        self._lines = sorted({line + b"\n" for seed in seeds for line in seed.splitlines()})

    def mutate(self, data: bytes, max_size: int, seed: int) -> bytes:
        dice = random.Random(seed)
        kind = dice.random()
        if kind < 0.3 or not data:
            return bytes(atheris.Mutate(data, max_size))
        parts = data.splitlines(keepends=True) if kind < 0.5 else _WORD.findall(data)
        start = dice.randrange(len(parts))
        if kind < 0.5:
            parts[start : start + dice.randrange(2)] = [dice.choice(self._lines)]
        elif kind < 0.95:
            words = dice.choice([self._words, _ODD_WORDS])
            parts[start : start + dice.randrange(2)] = [dice.choice(words)]
        else:  # Repetition finds deep recursion, huge numbers and slow patterns.
            piece = b"".join(parts[start : start + dice.randint(1, 3)])
            room = (max_size - len(data)) // len(piece)
            parts.insert(start, piece * min(room, dice.choice([33, 400, 5000])))
        return b"".join(parts)[:max_size]
