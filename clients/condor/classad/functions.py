"""The ClassAd functions that requirements commonly call."""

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
    special_among,
    to_int64,
)

MAX_TEXT_LENGTH = 1 << 20

_LEADING_NUMBER = re.compile(r"\s*[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?", re.ASCII)
_REGEXP_FLAGS = {"i": re.IGNORECASE, "m": re.MULTILINE, "s": re.DOTALL, "x": re.VERBOSE}


def call_function(name: str, values: list[Value]) -> Value:
    try:
        return FUNCTIONS[name](*values)
    except (TypeError, ValueError, OverflowError, re.error):  # The arguments are invalid.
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
    """Wrap a function so that an ERROR or UNDEFINED argument becomes its result."""
    return lambda *values: special_among(*values) or function(*values)


def _if_defined(function: Callable[..., Value]) -> Callable[..., Value]:
    """Wrap a function like `_strict`, but let UNDEFINED take precedence over ERROR."""
    return lambda *values: UNDEFINED if UNDEFINED in values else _strict(function)(*values)


def _strings_only(function: Callable[..., Value]) -> Callable[..., Value]:
    return _strict(lambda *values: function(*values) if {*map(type, values)} == {str} else ERROR)


def _real(value: Value) -> float:
    if isinstance(value, str) and (match := _LEADING_NUMBER.match(value)):
        return float(match[0])
    if not isinstance(value, int | float):
        raise TypeError
    return float(value)


def _rounded(rounding: Callable[[float], int]) -> Callable[[Value], Value]:
    return lambda value: int(value) if isinstance(value, int) else to_int64(rounding(_real(value)))


def _strcat(*values: Value) -> Value:
    if special := next((value for value in values if isinstance(value, Special)), None):
        return special
    text = "".join(map(as_text, values))
    return text if len(text) <= MAX_TEXT_LENGTH else ERROR


def _compare(key: Callable[[str], bytes], left: Value, right: Value) -> Value:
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
    return any(binary("==", item, member) is True for member in items)


def _string_list_member(
    key: Callable[[str], object], item: Value, text: Value, delimiters: Value = " ,"
) -> Value:
    """Implement stringListMember. As in HTCondor, an undefined list counts as an empty one."""
    texts = ["" if value is UNDEFINED else value for value in (item, text)]
    if item is text is UNDEFINED:
        return UNDEFINED
    if not (
        isinstance(texts[0], str) and isinstance(texts[1], str) and isinstance(delimiters, str)
    ):
        return ERROR
    parts = re.split(f"[{re.escape(delimiters)}]", texts[1]) if delimiters else [texts[1]]
    return key(texts[0]) in (key(part.strip()) for part in parts if part.strip())


def _regexp(pattern: str, text: str, options: str = "") -> Value:
    flags = sum({_REGEXP_FLAGS.get(letter, 0) for letter in options.lower()})
    return bool(re.search(pattern, text, flags))


def _min_or_max(symbol: str, items: Value) -> Value:
    if not isinstance(items, tuple):
        return UNDEFINED if items is UNDEFINED else ERROR
    defined = [item for item in items if item is not UNDEFINED]
    numbers = [item for item in defined if isinstance(item, int | float)]
    if len(numbers) < len(defined):
        return ERROR
    if len(numbers) < 2:
        return numbers[0] if numbers else UNDEFINED
    best = (min if symbol == "<" else max)(numbers)
    return float(best) if float in map(type, numbers) else int(best)


def _type_test(kind: type) -> Callable[[Value], Value]:
    return lambda value: type(value) is kind


def _change_case(change: Callable[[bytes], bytes], value: Value) -> Value:
    return change(_encoded(as_text(value))).decode(errors="surrogateescape")


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


FUNCTIONS: dict[str, Callable[..., Value]] = {
    "isundefined": lambda value: value is UNDEFINED,
    "iserror": lambda value: value is ERROR,
    "isstring": _type_test(str),
    "isinteger": _type_test(int),
    "isreal": _type_test(float),
    "isboolean": _type_test(bool),
    "islist": _type_test(tuple),
    "int": _strict(_rounded(math.trunc)),
    "real": _strict(_real),
    "string": _strict(as_text),
    "floor": _rounded(math.floor),
    "ceiling": _rounded(math.ceil),
    "round": _rounded(round),
    "min": partial(_min_or_max, "<"),
    "max": partial(_min_or_max, ">"),
    "strcat": _strcat,
    "toupper": _strict(partial(_change_case, bytes.upper)),
    "tolower": _strict(partial(_change_case, bytes.lower)),
    "strcmp": _if_defined(partial(_compare, _encoded)),
    "stricmp": _if_defined(partial(_compare, folded)),
    "substr": _if_defined(_substr),
    "size": _strict(_size),
    "member": _member,
    "stringlistmember": partial(_string_list_member, str),
    "stringlistimember": partial(_string_list_member, folded),
    "regexp": _strings_only(_regexp),
    "time": lambda: int(time.time()),
}
