"""ClassAd values and their operators. An invalid operation gives `ERROR`, and never raises."""

import enum
import math
import operator
from collections.abc import Callable
from typing import Any


class Special(enum.Enum):
    UNDEFINED = "undefined"
    ERROR = "error"


UNDEFINED, ERROR = Special.UNDEFINED, Special.ERROR

Value = bool | int | float | str | Special | tuple["Value", ...]

_BITS = 64
_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
}
_ON_BITS: dict[str, Callable[[int, int], int]] = {
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "<<": lambda left, right: left << right % _BITS,
    ">>": lambda left, right: left >> right % _BITS,
    ">>>": lambda left, right: left % (1 << _BITS) >> right % _BITS,
}


def to_int64(number: int) -> int:
    """Return a number wrapped around to a signed 64-bit integer."""
    return (number + (1 << _BITS - 1)) % (1 << _BITS) - (1 << _BITS - 1)


def truth(value: Value) -> bool | Special:
    if isinstance(value, int | float):
        return bool(value)
    return UNDEFINED if value is UNDEFINED else ERROR


def folded(text: str) -> bytes:
    """Return text in lower case for comparing. In ClassAds, only ASCII letters have case."""
    return text.encode(errors="surrogateescape").lower()


def unary(symbol: str, value: Value) -> Value:
    if isinstance(value, Special):
        return value
    if symbol == "!":
        return ERROR if truth(value) is ERROR else not value
    if type(value) is int:
        return to_int64({"-": -value, "+": value, "~": ~value}[symbol])
    if type(value) is float and symbol != "~":
        return -value if symbol == "-" else value
    return ERROR


def binary(symbol: str, left: Value, right: Value) -> Value:
    if symbol in ("=?=", "is", "=!=", "isnt"):
        if isinstance(left, tuple) and isinstance(right, tuple):
            return ERROR
        return (type(left) is type(right) and left == right) == (symbol in ("=?=", "is"))
    if isinstance(left, Special) or isinstance(right, Special):
        return ERROR if ERROR in (left, right) else UNDEFINED
    if isinstance(left, str) and isinstance(right, str) and symbol in _COMPARISONS:
        return _COMPARISONS[symbol](folded(left), folded(right))
    if not (isinstance(left, int | float) and isinstance(right, int | float)):
        return ERROR
    if symbol in _ON_BITS:
        return (
            to_int64(_ON_BITS[symbol](left, right)) if type(left) is type(right) is int else ERROR
        )
    if isinstance(left, int) and isinstance(right, int):
        return _on_integers(symbol, left, right)
    return _on_reals(symbol, float(left), float(right))


def _on_integers(symbol: str, left: int, right: int) -> Value:
    if symbol in _COMPARISONS:
        return _COMPARISONS[symbol](left, right)
    if symbol in _ARITHMETIC:
        return to_int64(_ARITHMETIC[symbol](left, right))
    if not right:
        return ERROR
    quotient = abs(left) // abs(right) * (-1 if (left < 0) != (right < 0) else 1)  # C rounds to 0.
    return to_int64(quotient if symbol == "/" else left - quotient * right)


def _on_reals(symbol: str, left: float, right: float) -> Value:
    if symbol in _COMPARISONS:
        return _COMPARISONS[symbol](left, right)
    if symbol == "%":
        return ERROR
    if symbol == "/":
        result = left / right if right else left * math.copysign(math.inf, right)
    else:
        result = _ARITHMETIC[symbol](left, right)
    return ERROR if result == math.inf else result  # HTCondor allows -inf and NaN.
