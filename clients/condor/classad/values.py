"""Values, and the operators on them. None raises: what makes no sense is `ERROR`."""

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


def wrapped(number: int) -> int:
    return (number + (1 << _BITS - 1)) % (1 << _BITS) - (1 << _BITS - 1)


def truth(value: Value) -> bool | Special:
    if isinstance(value, int | float):
        return bool(value)
    return UNDEFINED if value is UNDEFINED else ERROR


def strictly(*values: Value) -> Special | None:
    """What a strict operation gives for these, if they decide it."""
    return next((each for each in (ERROR, UNDEFINED) if each in values), None)


def folded(text: str) -> bytes:
    """Only ASCII has letter case here."""
    return text.encode(errors="surrogateescape").lower()


def unary(sign: str, value: Value) -> Value:
    if isinstance(value, Special):
        return value
    if sign == "!":
        return ERROR if (known := truth(value)) is ERROR else not known
    if type(value) is int:
        return wrapped({"-": -value, "+": value, "~": ~value}[sign])
    if type(value) is float and sign != "~":
        return -value if sign == "-" else value
    return ERROR


def logical(sign: str, left: Value, right: Callable[[], Value]) -> Value:
    decisive = sign == "||"
    if (first := truth(left)) is decisive or first is ERROR:
        return first
    second = truth(right())
    return second if second is decisive or second is ERROR or first is not UNDEFINED else UNDEFINED


def binary(sign: str, left: Value, right: Value) -> Value:
    if sign in ("=?=", "is", "=!=", "isnt"):
        if isinstance(left, tuple) and isinstance(right, tuple):
            return ERROR
        return (type(left) is type(right) and left == right) == (sign in ("=?=", "is"))
    if decided := strictly(left, right):
        return decided
    if isinstance(left, str) and isinstance(right, str) and sign in _COMPARISONS:
        return _COMPARISONS[sign](folded(left), folded(right))
    if not (isinstance(left, int | float) and isinstance(right, int | float)):
        return ERROR
    if sign in _ON_BITS:
        return wrapped(_ON_BITS[sign](left, right)) if type(left) is type(right) is int else ERROR
    if isinstance(left, int) and isinstance(right, int):
        return _on_whole_numbers(sign, left, right)
    return _on_reals(sign, float(left), float(right))


def _on_whole_numbers(sign: str, left: int, right: int) -> Value:
    if sign in _COMPARISONS:
        return _COMPARISONS[sign](left, right)
    if sign in _ARITHMETIC:
        return wrapped(_ARITHMETIC[sign](left, right))
    if not right:
        return ERROR
    quotient = abs(left) // abs(right) * (-1 if (left < 0) != (right < 0) else 1)  # as in C
    return wrapped(quotient if sign == "/" else left - quotient * right)


def _on_reals(sign: str, left: float, right: float) -> Value:
    if sign in _COMPARISONS:
        return _COMPARISONS[sign](left, right)
    if sign == "%":
        return ERROR
    if sign == "/":
        result = left / right if right else left * math.copysign(math.inf, right)
    else:
        result = _ARITHMETIC[sign](left, right)
    return ERROR if result == math.inf else result  # HTCondor lets -inf and NaN pass
