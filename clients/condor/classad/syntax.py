"""From an expression's text to its tree."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache

import pyparsing as pp

from clients.condor.classad.functions import FUNCTIONS
from clients.condor.classad.values import ERROR, UNDEFINED, Value, wrapped
from rsl.errors import did_you_mean, quoted

MAX_LENGTH = 64 << 10
MAX_DEPTH = 32

# From the loosest to the tightest.
_LEVELS = (
    *(("||",), ("&&",), ("|",), ("^",), ("&",)),
    *(("==", "!=", "=?=", "=!=", "is", "isnt"), ("<", "<=", ">", ">=")),
    *(("<<", ">>", ">>>"), ("+", "-"), ("*", "/", "%")),
)
_WORDS: dict[str, Value] = {"true": True, "false": False, "undefined": UNDEFINED, "error": ERROR}
_NAME = r"[A-Za-z_]\w*"
_TEXT = r'"(?:\\"(?!\s*$)|[^"])*"'  # a backslash is plain, but before a quote that is not the last


@dataclass(frozen=True)
class Constant:
    value: Value


@dataclass(frozen=True)
class Reference:
    scope: str  # "my", "target" or empty
    name: str  # in lower case


@dataclass(frozen=True)
class Call:
    """A function, or else `{}`, `?`, `?:` or a unary operator."""

    name: str
    operands: tuple["Expression", ...]


@dataclass(frozen=True)
class Chain:
    """Operators of one level. It is flat, so that a long one costs no recursion."""

    first: "Expression"
    rest: tuple[tuple[str, "Expression"], ...]


Expression = Constant | Reference | Call | Chain


@lru_cache(maxsize=1024)
def parse(text: str) -> Expression:
    """Raises `ValueError`, with words that read after the name of what the text is for."""
    if len(text) > MAX_LENGTH:
        raise ValueError(f"is longer than {MAX_LENGTH >> 10} KiB; shorten it")
    try:
        if _depth(text) > MAX_DEPTH:
            raise RecursionError
        tree: Expression = _grammar().parse_string(text, parse_all=True)[0]
    except RecursionError:
        raise ValueError(f"nests deeper than {MAX_DEPTH}; flatten it") from None
    except pp.ParseBaseException as error:
        rest = text[error.loc :].strip()
        cure = 'write "==" to compare' if rest[:1] == "=" else "check its operators and quotes"
        place = f"at {quoted(rest[:40])}" if rest else "at its end"
        raise ValueError(f"is not a ClassAd expression, {place}; {cure}") from None
    return tree


def names_in(tree: Expression) -> Iterator[str]:
    match tree:
        case Reference(name=name):
            yield name
        case Call(operands=operands):
            yield from (name for each in operands for name in names_in(each))
        case Chain(first, rest):
            yield from names_in(Call("", (first, *(each for _, each in rest))))


def _depth(text: str) -> int:
    depth = deepest = 0
    for mark in re.findall(r"[(){}]", re.sub(_TEXT, "", text)):
        depth += 1 if mark in "({" else -1
        deepest = max(depth, deepest)
    return deepest


@cache
def _grammar() -> pp.ParserElement:
    """With `-`, a fault is reported where it is, and nothing is tried twice."""
    whole, term = pp.Forward(), pp.Forward()
    some = pp.Opt(whole + (pp.Suppress(",") - whole)[...])
    number = pp.Regex(r"(?:\d+\.\d*|\.\d+|\d+)(?:[eE][-+]?\d+)?(?!\w)", re.ASCII)
    call = pp.Regex(rf"{_NAME}(?=\s*\()", re.ASCII) - pp.Suppress("(") - some - pp.Suppress(")")
    name = pp.Regex(rf"(?:(?:my|target)\s*\.\s*)?{_NAME}", re.ASCII | re.IGNORECASE)
    atom = (
        number.set_parse_action(lambda found: _number(found[0]))
        | pp.Regex(_TEXT).set_parse_action(lambda found: _text(found[0]))
        | call.set_parse_action(lambda found: _call(*found))
        | name.set_parse_action(lambda found: _named(found[0]))
        | pp.Suppress("(") - whole - pp.Suppress(")")
        | ("{" - some - pp.Suppress("}")).set_parse_action(lambda found: Call("{}", (*found[1:],)))
    )
    unary = (pp.one_of("- + ! ~") - term).set_parse_action(
        lambda found: Call(found[0], (found[1],))
    )
    term <<= unary | atom
    signs = sorted((sign for level in _LEVELS for sign in level), key=len, reverse=True)
    forms = (rf"{sign}\b" if sign.isalpha() else re.escape(sign) for sign in signs)
    flat = term + (pp.Regex("|".join(forms), re.IGNORECASE) - term)[...]
    flat.set_parse_action(lambda found: _chained(list(found), 0))
    choice = pp.Suppress("?") - pp.Opt(whole) - pp.Suppress(":") - whole
    whole <<= (flat + pp.Opt(choice)).set_parse_action(_choice)
    return whole.parse_with_tabs()


def _number(text: str) -> Constant:
    if not text.isdigit():
        return Constant(float(text))
    if len(text) > 19 or wrapped(int(text)) != int(text):
        raise ValueError(f"has the number {quoted(text)}, which is too large; write it as 1e19")
    return Constant(int(text))


def _text(written: str) -> Constant:
    return Constant(written[1:-1].replace('\\"', '"'))


def _named(text: str) -> Expression:
    scope, _, name = (part.strip() for part in text.lower().rpartition("."))
    return Constant(_WORDS[name]) if name in _WORDS and not scope else Reference(scope, name)


def _call(name: str, *operands: Expression) -> Expression:
    if name.lower() == "ifthenelse":
        return Call("?", operands) if len(operands) == 3 else Constant(ERROR)
    if name.lower() not in FUNCTIONS:
        cure = did_you_mean(name, [*FUNCTIONS, "ifThenElse"]) or "; do without it"
        raise ValueError(f"calls {quoted(name)}, a function that gramway lacks{cure}")
    return Call(name.lower(), operands)


def _choice(found: pp.ParseResults) -> Expression:
    """One operand stands for itself, two are `a ?: b`, and three `a ? b : c`."""
    operands: tuple[Expression, ...] = tuple(found)
    return (
        operands[0] if len(operands) == 1 else Call("?:" if len(operands) == 2 else "?", operands)
    )


def _chained(items: list[Expression | str], level: int) -> Expression:
    if len(items) == 1 and not isinstance(items[0], str):
        return items[0]
    signs, groups = [], [list[Expression | str]()]
    for item in items:
        if isinstance(item, str) and item.lower() in _LEVELS[level]:
            signs.append(item.lower())
            groups.append([])
        else:
            groups[-1].append(item)
    first, *rest = (_chained(group, level + 1) for group in groups)
    return Chain(first, tuple(zip(signs, rest, strict=True))) if rest else first
