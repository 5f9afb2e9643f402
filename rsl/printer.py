"""The RSL printer. Printed text parses back to the same tree, also in stock Globus."""

import re

from rsl.tree import Boolean, Concatenation, Literal, Relation, Request, Sequence, Value, Variable

_NEEDS_NO_QUOTES = re.compile(r"[A-Za-z0-9_./:,@%-]+")


def unparse(request: Request) -> str:
    """Return the request as one line of text, except for newlines inside its values."""
    if isinstance(request, Boolean):
        return request.operator + "".join(f"({unparse(operand)})" for operand in request.operands)
    return f"{_literal(request.attribute)}{request.operator}{_values(request.values)}"


def pretty(request: Request, indent: str = "") -> str:
    """Return the request as text with one relation on each line."""
    if isinstance(request, Relation):
        return unparse(request)
    operands = (f"({pretty(operand, indent + '  ')})" for operand in request.operands)
    return request.operator + f"\n{indent} ".join(operands)


def as_json(request: Request) -> object:
    """Return an evaluated request as JSON data, with canonical attribute names."""
    if isinstance(request, Boolean):
        return {"op": request.operator, "operands": list(map(as_json, request.operands))}
    values = [_json_value(value) for value in request.values]
    return {"attribute": request.name, "op": request.operator, "values": values}


def _json_value(value: Value) -> object:
    if isinstance(value, Sequence):
        return [_json_value(item) for item in value.values]
    if isinstance(value, Literal):
        return value.text
    raise ValueError("the request has not been evaluated")


def _values(values: tuple[Value, ...]) -> str:
    return " ".join(_value(value) for value in values)


def _value(value: Value) -> str:
    match value:
        case Literal(text):
            return _literal(text)
        case Variable(name, default):
            return f"$({_values((name,) if default is None else (name, default))})"
        case Concatenation(parts):
            return " # ".join(_value(part) for part in parts)
        case Sequence(values):
            return f"({_values(values)})"


def _literal(text: str) -> str:
    return text if _NEEDS_NO_QUOTES.fullmatch(text) else '"' + text.replace('"', '""') + '"'
