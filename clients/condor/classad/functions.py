"""The functions that requirements commonly call."""

import math
import re
import time
from collections.abc import Callable
from functools import partial

from clients.condor.classad.values import (
    ERROR,
    UNDEFINED,
    Special,
    Value,
    binary,
    folded,
    strictly,
    wrapped,
)

MAX_TEXT_LENGTH = 1 << 20

_LEADING_NUMBER = re.compile(r"\s*[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?", re.ASCII)
_REGEXP_FLAGS = {"i": re.IGNORECASE, "m": re.MULTILINE, "s": re.DOTALL, "x": re.VERBOSE}


def called(name: str, values: list[Value]) -> Value:
    try:
        return FUNCTIONS[name](*values)
    except (TypeError, ValueError, OverflowError, re.error):  # the wrong number or kind of them
        return ERROR


def as_text(value: Value) -> str:
    match value:
        case bool():
            return str(value).lower()
        case float():
            return f"{value:.15E}" if value else f"{value:.1f}"
        case Special():
            return value.value
        case tuple():
            raise TypeError
    return str(value)


def _strict(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *values: strictly(*values) or function(*values)


def _if_defined(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *values: UNDEFINED if UNDEFINED in values else _strict(function)(*values)


def _of_texts(function: Callable[..., Value]) -> Callable[..., Value]:
    return _strict(lambda *values: function(*values) if {*map(type, values)} == {str} else ERROR)


def _real(value: Value) -> float:
    if isinstance(value, str) and (found := _LEADING_NUMBER.match(value)):
        return float(found[0])
    if not isinstance(value, int | float):
        raise TypeError
    return float(value)


def _whole(rounding: Callable[[float], int], value: Value) -> Value:
    return int(value) if isinstance(value, int) else wrapped(rounding(_real(value)))


def _rounded(rounding: Callable[[float], int]) -> Callable[[Value], Value]:
    return lambda value: _whole(rounding, value)


def _strcat(*values: Value) -> Value:
    if special := next((each for each in values if isinstance(each, Special)), None):
        return special
    text = "".join(map(as_text, values))
    return text if len(text) <= MAX_TEXT_LENGTH else ERROR


def _compared(key: Callable[[str], bytes], left: Value, right: Value) -> Value:
    first, second = key(as_text(left)), key(as_text(right))
    return (first > second) - (first < second)


def _substr(text: Value, offset: Value, length: Value | None = None) -> Value:
    if not (
        isinstance(text, str) and type(offset) is int and (length is None or type(length) is int)
    ):
        return ERROR
    return text[offset:][:length]


def _size(value: Value) -> Value:
    if isinstance(value, str):
        return len(folded(value))
    return len(value) if isinstance(value, tuple) else ERROR


def _member(item: Value, items: Value) -> Value:
    if items is UNDEFINED or item is UNDEFINED:
        return UNDEFINED
    if not isinstance(items, tuple) or isinstance(item, tuple) or item is ERROR:
        return ERROR
    return any(binary("==", item, each) is True for each in items)


def _listed(key: Callable[[str], object], item: Value, text: Value, marks: Value = " ,") -> Value:
    """HTCondor takes an undefined list for an empty one."""
    texts = ["" if each is UNDEFINED else each for each in (item, text)]
    if item is text is UNDEFINED:
        return UNDEFINED
    if not (isinstance(texts[0], str) and isinstance(texts[1], str) and isinstance(marks, str)):
        return ERROR
    parts = re.split(f"[{re.escape(marks)}]", texts[1]) if marks else [texts[1]]
    return key(texts[0]) in (key(each.strip()) for each in parts if each.strip())


def _regexp(pattern: str, text: str, options: str = "") -> Value:
    flags = sum({_REGEXP_FLAGS.get(each, 0) for each in options.lower()})
    return bool(re.search(pattern, text, flags))


def _extreme(sign: str, items: Value) -> Value:
    if not isinstance(items, tuple):
        return UNDEFINED if items is UNDEFINED else ERROR
    known = [each for each in items if each is not UNDEFINED]
    if len(numbers := [each for each in known if isinstance(each, int | float)]) < len(known):
        return ERROR
    if len(numbers) < 2:
        return numbers[0] if numbers else UNDEFINED
    best = (min if sign == "<" else max)(numbers)
    return float(best) if float in map(type, numbers) else int(best)


def _is(kind: type) -> Callable[[Value], Value]:
    return lambda value: type(value) is kind


def _cased(change: Callable[[bytes], bytes], value: Value) -> Value:
    return change(_encoded(as_text(value))).decode(errors="surrogateescape")


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


FUNCTIONS: dict[str, Callable[..., Value]] = {
    "isundefined": lambda value: value is UNDEFINED,
    "iserror": lambda value: value is ERROR,
    "isstring": _is(str),
    "isinteger": _is(int),
    "isreal": _is(float),
    "isboolean": _is(bool),
    "islist": _is(tuple),
    "int": _strict(_rounded(math.trunc)),
    "real": _strict(_real),
    "string": _strict(as_text),
    "floor": _rounded(math.floor),
    "ceiling": _rounded(math.ceil),
    "round": _rounded(round),
    "min": partial(_extreme, "<"),
    "max": partial(_extreme, ">"),
    "strcat": _strcat,
    "toupper": _strict(partial(_cased, bytes.upper)),
    "tolower": _strict(partial(_cased, bytes.lower)),
    "strcmp": _if_defined(partial(_compared, _encoded)),
    "stricmp": _if_defined(partial(_compared, folded)),
    "substr": _if_defined(_substr),
    "size": _strict(_size),
    "member": _member,
    "stringlistmember": partial(_listed, str),
    "stringlistimember": partial(_listed, folded),
    "regexp": _of_texts(_regexp),
    "time": lambda: int(time.time()),
}
