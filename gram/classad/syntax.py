"""The parser of ClassAd expressions, and the nodes of its tree."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache

import pyparsing as pp

from gram.classad.functions import FUNCTIONS
from gram.classad.values import ERROR, UNDEFINED, Value, to_int64
from rsl.errors import did_you_mean, quoted

MAX_LENGTH = 64 << 10
MAX_DEPTH = 32

# The binary operators, from the lowest precedence to the highest.
_LEVELS = (
    *(("||",), ("&&",), ("|",), ("^",), ("&",)),
    *(("==", "!=", "=?=", "=!=", "is", "isnt"), ("<", "<=", ">", ">=")),
    *(("<<", ">>", ">>>"), ("+", "-"), ("*", "/", "%")),
)
_KEYWORDS: dict[str, Value] = {"true": True, "false": False, "undefined": UNDEFINED, "error": ERROR}
_NAME = r"[A-Za-z_]\w*"
# A backslash escapes only a quote, and not the quote that ends the expression.
_TEXT = r'"(?:\\"(?!\s*$)|[^"])*"'


@dataclass(frozen=True)
class Constant:
    value: Value


@dataclass(frozen=True)
class Reference:
    scope: str  # "my", "target" or empty
    name: str  # in lower case


@dataclass(frozen=True)
class Operation:
    """A function call, a list (`{}`), a conditional (`?` or `?:`) or a unary operator."""

    name: str
    operands: tuple["Expression", ...]


@dataclass(frozen=True)
class Chain:
    """Operators of equal precedence. The chain is flat, so a long one needs no recursion."""

    first: "Expression"
    rest: tuple[tuple[str, "Expression"], ...]


Expression = Constant | Reference | Operation | Chain


@lru_cache(maxsize=1024)
def parse(text: str) -> Expression:
    """Return the tree of an expression.

    Raises `ValueError`, whose message is meant to follow the name of the command with this text.
    """
    if len(text) > MAX_LENGTH:
        raise ValueError(f"is longer than {MAX_LENGTH >> 10} KiB; shorten it")
    if re.fullmatch("0|[1-9][0-9]{0,8}", text):  # Each job has its own cluster and process numbers.
        return Constant(int(text))
    try:
        if _depth(text) > MAX_DEPTH:
            raise RecursionError
        tree: Expression = _grammar().parse_string(text, parse_all=True)[0]
    except RecursionError:
        raise ValueError(f"nests deeper than {MAX_DEPTH}; flatten it") from None
    except pp.ParseBaseException as error:
        rest = text[error.loc :].strip()
        hint = 'write "==" to compare' if rest[:1] == "=" else "check its operators and quotes"
        place = f"at {quoted(rest[:40])}" if rest else "at its end"
        raise ValueError(f"is not a ClassAd expression, {place}; {hint}") from None
    return tree


def names_in(tree: Expression) -> Iterator[str]:
    match tree:
        case Reference(name=name):
            yield name
        case Operation(operands=operands):
            yield from (name for operand in operands for name in names_in(operand))
        case Chain(first, rest):
            yield from names_in(Operation("", (first, *(operand for _, operand in rest))))


def _depth(text: str) -> int:
    depth = deepest = 0
    for mark in re.findall(r"[(){}]", re.sub(_TEXT, "", text)):
        depth += 1 if mark in "({" else -1
        deepest = max(depth, deepest)
    return deepest


@cache
def _grammar() -> pp.ParserElement:
    """Build the grammar. Its `-` stops backtracking, so an error is reported at its position."""
    expression, term = pp.Forward(), pp.Forward()
    operands = pp.Opt(expression + (pp.Suppress(",") - expression)[...])
    number = pp.Regex(r"(?:\d+\.\d*|\.\d+|\d+)(?:[eE][-+]?\d+)?(?!\w)", re.ASCII)
    call = pp.Regex(rf"{_NAME}(?=\s*\()", re.ASCII) - pp.Suppress("(") - operands - pp.Suppress(")")
    name = pp.Regex(rf"(?:(?:my|target)\s*\.\s*)?{_NAME}", re.ASCII | re.IGNORECASE)
    atom = (
        number.set_parse_action(lambda tokens: _number(tokens[0]))
        | pp.Regex(_TEXT).set_parse_action(lambda tokens: _text(tokens[0]))
        | call.set_parse_action(lambda tokens: _call(*tokens))
        | name.set_parse_action(lambda tokens: _named(tokens[0]))
        | pp.Suppress("(") - expression - pp.Suppress(")")
        | ("{" - operands - pp.Suppress("}")).set_parse_action(
            lambda tokens: Operation("{}", (*tokens[1:],))
        )
    )
    unary = (pp.one_of("- + ! ~") - term).set_parse_action(
        lambda tokens: Operation(tokens[0], (tokens[1],))
    )
    term <<= unary | atom
    symbols = sorted((symbol for level in _LEVELS for symbol in level), key=len, reverse=True)
    forms = (rf"{symbol}\b" if symbol.isalpha() else re.escape(symbol) for symbol in symbols)
    flat = term + (pp.Regex("|".join(forms), re.IGNORECASE) - term)[...]
    flat.set_parse_action(lambda tokens: _chained(list(tokens), 0))
    choice = pp.Suppress("?") - pp.Opt(expression) - pp.Suppress(":") - expression
    expression <<= (flat + pp.Opt(choice)).set_parse_action(_conditional)
    return expression.parse_with_tabs()


def _number(text: str) -> Constant:
    if not text.isdigit():
        return Constant(float(text))
    if len(text) > 19 or to_int64(int(text)) != int(text):
        raise ValueError(f"has the number {quoted(text)}, which is too large; write it as 1e19")
    return Constant(int(text))


def _text(written: str) -> Constant:
    return Constant(written[1:-1].replace('\\"', '"'))


def _named(text: str) -> Expression:
    scope, _, name = (part.strip() for part in text.lower().rpartition("."))
    return Constant(_KEYWORDS[name]) if name in _KEYWORDS and not scope else Reference(scope, name)


def _call(name: str, *operands: Expression) -> Expression:
    if name.lower() == "ifthenelse":
        return Operation("?", operands) if len(operands) == 3 else Constant(ERROR)
    if name.lower() not in FUNCTIONS:
        hint = did_you_mean(name, [*FUNCTIONS, "ifThenElse"]) or "; remove the call"
        raise ValueError(f"calls {quoted(name)}, a function that is not supported{hint}")
    return Operation(name.lower(), operands)


def _conditional(tokens: pp.ParseResults) -> Expression:
    """Build `a ?: b` from two operands, or `a ? b : c` from three. Return a single one as it is."""
    operands: tuple[Expression, ...] = tuple(tokens)
    name = "?:" if len(operands) == 2 else "?"
    return operands[0] if len(operands) == 1 else Operation(name, operands)


def _chained(items: list[Expression | str], level: int) -> Expression:
    """Group a flat list of operands and operators by precedence, starting at `level`."""
    if len(items) == 1 and not isinstance(items[0], str):
        return items[0]
    symbols, groups = [], [list[Expression | str]()]
    for item in items:
        if isinstance(item, str) and item.lower() in _LEVELS[level]:
            symbols.append(item.lower())
            groups.append([])
        else:
            groups[-1].append(item)
    first, *rest = (_chained(group, level + 1) for group in groups)
    return Chain(first, tuple(zip(symbols, rest, strict=True))) if rest else first
