"""The tree of a request.

Every node knows the offset of its text, for error messages. Offsets do not count in
comparisons, and nodes that a program builds have none.
"""

from __future__ import annotations

import itertools
import string
from collections.abc import Iterator
from dataclasses import dataclass, field

_CANONICAL = str.maketrans(string.ascii_uppercase, string.ascii_lowercase, "_")


@dataclass(frozen=True, slots=True)
class Node:
    offset: int | None = field(default=None, compare=False, repr=False, kw_only=True)


@dataclass(frozen=True, slots=True)
class Literal(Node):
    text: str


@dataclass(frozen=True, slots=True)
class Variable(Node):
    """`$(NAME)` or `$(NAME default)`."""

    name: Text
    default: Text | None = None


@dataclass(frozen=True, slots=True)
class Concatenation(Node):
    parts: tuple[Literal | Variable, ...]


@dataclass(frozen=True, slots=True)
class Sequence(Node):
    values: tuple[Value, ...]


@dataclass(frozen=True, slots=True)
class Relation(Node):
    """`attribute operator values`, with the attribute as it was written."""

    attribute: str
    operator: str
    values: tuple[Value, ...]

    @property
    def name(self) -> str:
        return canonical(self.attribute)


@dataclass(frozen=True, slots=True)
class Boolean(Node):
    """`&`, `|` or `+` with its operands."""

    operator: str
    operands: tuple[Request, ...]


Text = Literal | Variable | Concatenation
Value = Text | Sequence
Request = Relation | Boolean


def canonical(attribute: str) -> str:
    """Attribute names ignore ASCII case and underscores."""
    return attribute.translate(_CANONICAL)


def assignment(attribute: str, *values: Value | str) -> Relation:
    """Build `attribute = values`."""
    return Relation(attribute, "=", _as_values(values))


def sequence(*values: Value | str) -> Sequence:
    return Sequence(_as_values(values))


def _as_values(values: tuple[Value | str, ...]) -> tuple[Value, ...]:
    return tuple(Literal(value) if isinstance(value, str) else value for value in values)


def walk(node: Node) -> Iterator[Node]:
    """The node and all beneath it, in the order of the text."""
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
    """Every relation at any depth, in the order of the text."""
    if isinstance(request, Relation):
        yield request
    else:
        for operand in request.operands:
            yield from relations(operand)


def is_multi(request: Request) -> bool:
    if isinstance(request, Relation):
        return False
    return request.operator == "+" or (
        request.operator == "&" and any(map(is_multi, request.operands))
    )


def ways_through(request: Request, most: int) -> Iterator[tuple[Relation, ...]]:
    """Each choice among its `|`s, flat. Past `most` of them, some may be left out."""
    if isinstance(request, Relation):
        yield (request,)
    elif request.operator == "|":
        for operand in request.operands:
            yield from ways_through(operand, most)
    else:
        ways = [list(itertools.islice(ways_through(each, most), most)) for each in request.operands]
        for way in itertools.product(*ways):
            yield tuple(itertools.chain(*way))


def is_ground(request: Request) -> bool:
    """Whether it leaves nothing to choose."""
    if isinstance(request, Relation):
        return request.operator == "="
    return request.operator != "|" and all(map(is_ground, request.operands))
