"""The ClassAd functions that requirements commonly call."""

import math
import re
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from gram.classad.values import ERROR, UNDEFINED, Special, Value, binary, folded, to_int64

MAX_TEXT_LENGTH = 1 << 20
MAX_SEARCH_SECONDS = 0.5  # of CPU time, for one call of regexp

_ERROR_FIRST, _UNDEFINED_FIRST = (ERROR, UNDEFINED), (UNDEFINED, ERROR)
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


def _strict(
    function: Callable[..., Value], order: tuple[Special, ...] = _ERROR_FIRST
) -> Callable[..., Value]:
    """Wrap a function so that a special argument becomes its result. `order` says which wins."""
    return lambda *values: (
        next((special for special in order if special in values), None) or function(*values)
    )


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
    texts = list(map(as_text, values))
    return "".join(texts) if sum(map(len, texts)) <= MAX_TEXT_LENGTH else ERROR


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
    if item is text is UNDEFINED:
        return UNDEFINED
    item, text = ("" if value is UNDEFINED else value for value in (item, text))
    if not (isinstance(item, str) and isinstance(text, str) and isinstance(delimiters, str)):
        return ERROR
    parts = re.split(f"[{re.escape(delimiters)}]", text) if delimiters else [text]
    return key(item) in (key(part.strip()) for part in parts if part.strip())


def _regexp(pattern: Value, text: Value, options: Value = "") -> Value:
    if not (isinstance(pattern, str) and isinstance(text, str) and isinstance(options, str)):
        return ERROR
    flags = sum({_REGEXP_FLAGS.get(letter, 0) for letter in options.lower()})
    with _cpu_limit(MAX_SEARCH_SECONDS):  # A pattern such as (a+)+$ takes exponential time.
        return bool(re.search(pattern, text, flags))


@contextmanager
def _cpu_limit(seconds: float) -> Iterator[None]:
    """Raise `TimeoutError` in a block that computes for too long.

    Only a signal can stop a search, so there is no limit outside the main thread.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def stop(*_: object) -> None:
        raise TimeoutError

    previous = signal.signal(signal.SIGVTALRM, stop)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


def _min_or_max(choose: Callable[[list[float]], float], items: Value) -> Value:
    if not isinstance(items, tuple):
        return UNDEFINED if items is UNDEFINED else ERROR
    defined = [item for item in items if item is not UNDEFINED]
    numbers = [item for item in defined if isinstance(item, int | float)]
    if len(numbers) < len(defined):
        return ERROR
    if len(numbers) < 2:
        return numbers[0] if numbers else UNDEFINED
    return float(choose(numbers)) if float in map(type, numbers) else int(choose(numbers))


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
    "min": partial(_min_or_max, min),
    "max": partial(_min_or_max, max),
    "strcat": _strcat,
    "toupper": _strict(partial(_change_case, bytes.upper)),
    "tolower": _strict(partial(_change_case, bytes.lower)),
    "strcmp": _strict(partial(_compare, _encoded), _UNDEFINED_FIRST),
    "stricmp": _strict(partial(_compare, folded), _UNDEFINED_FIRST),
    "substr": _strict(_substr, _UNDEFINED_FIRST),
    "size": _strict(_size),
    "member": _member,
    "stringlistmember": partial(_string_list_member, str),
    "stringlistimember": partial(_string_list_member, folded),
    "regexp": _strict(_regexp),
    "time": lambda: int(time.time()),
}
