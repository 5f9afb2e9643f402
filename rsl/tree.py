"""The syntax tree of a request.

Every node has the offset of its text, for error messages. Comparisons ignore offsets, and
nodes that a program builds have none.
"""

from __future__ import annotations

import itertools
import string
from collections.abc import Iterator
from dataclasses import dataclass, field

_CANONICAL = str.maketrans(string.ascii_uppercase, string.ascii_lowercase, "_")


@dataclass(frozen=True, slots=True, init=False, repr=False, eq=False)
class SyntaxNode:
    """The base of all nodes."""

    offset: int | None = field(default=None, compare=False, repr=False, kw_only=True)


@dataclass(frozen=True, slots=True)
class Literal(SyntaxNode):
    """A text, without its quotes."""

    text: str


@dataclass(frozen=True, slots=True)
class Variable(SyntaxNode):
    """A reference to a variable: `$(NAME)` or `$(NAME default)`."""

    name: Text
    default: Text | None = None


@dataclass(frozen=True, slots=True)
class Concatenation(SyntaxNode):
    """Texts that are joined into one: `a#$(B)`."""

    parts: tuple[Literal | Variable, ...]


@dataclass(frozen=True, slots=True)
class Sequence(SyntaxNode):
    """Values in parentheses: `(a b)`."""

    values: tuple[Value, ...]


@dataclass(frozen=True, slots=True)
class Relation(SyntaxNode):
    """A relation `attribute operator values`. The attribute keeps its original spelling."""

    attribute: str
    operator: str
    values: tuple[Value, ...]

    @property
    def name(self) -> str:
        return canonical(self.attribute)


@dataclass(frozen=True, slots=True)
class Boolean(SyntaxNode):
    """An operator `&`, `|` or `+` with its operands."""

    operator: str
    operands: tuple[Request, ...]


Text = Literal | Variable | Concatenation
Value = Text | Sequence
Request = Relation | Boolean


def canonical(attribute: str) -> str:
    """Return an attribute's name in lower case and without underscores, for comparisons."""
    return attribute.translate(_CANONICAL)


def assignment(attribute: str, *values: Value | str) -> Relation:
    """Return the relation `attribute = values`."""
    return Relation(attribute, "=", _as_values(values))


def sequence(*values: Value | str) -> Sequence:
    return Sequence(_as_values(values))


def _as_values(values: tuple[Value | str, ...]) -> tuple[Value, ...]:
    return tuple(Literal(value) if isinstance(value, str) else value for value in values)


def walk(node: SyntaxNode) -> Iterator[SyntaxNode]:
    """Yield the node and all nodes below it, in the order of the text."""
    pending = [node]
    while pending:
        node = pending.pop()
        yield node
        match node:
            case Boolean(operands=nodes) | Concatenation(parts=nodes):
                pending.extend(reversed(nodes))
            case Relation(values=values) | Sequence(values=values):
                pending.extend(reversed(values))
            case Variable(name, default):
                pending.extend([name] if default is None else [default, name])


def relations(request: Request) -> Iterator[Relation]:
    """Yield every relation at any depth, in the order of the text."""
    if isinstance(request, Relation):
        yield request
    else:
        for operand in request.operands:
            yield from relations(operand)


def is_multi(request: Request) -> bool:
    """True if the request is a multi-request: a `+`, possibly inside `&`."""
    if isinstance(request, Relation):
        return False
    return request.operator == "+" or (
        request.operator == "&" and any(map(is_multi, request.operands))
    )


def expand_alternatives(request: Request, limit: int) -> Iterator[tuple[Relation, ...]]:
    """Yield the relations of each way to choose among the request's `|` operands.

    The first `limit` alternatives are always yielded. Later ones may be left out.
    """
    if isinstance(request, Relation):
        yield (request,)
    elif request.operator == "|":
        for operand in request.operands:
            yield from expand_alternatives(operand, limit)
    else:
        choices = [
            list(itertools.islice(expand_alternatives(operand, limit), limit))
            for operand in request.operands
        ]
        for combination in itertools.product(*choices):
            yield tuple(itertools.chain(*combination))


def is_exact(request: Request) -> bool:
    """True if the request leaves nothing to choose: it has no `|`, and only `=` relations."""
    if isinstance(request, Relation):
        return request.operator == "="
    return request.operator != "|" and all(map(is_exact, request.operands))
