"""The substitution of variables: one pass from the left, with a scope per `&`, `|` and `+`."""

from collections import ChainMap
from collections.abc import Mapping

from rsl.errors import RslError, VariableError, did_you_mean, quoted, size
from rsl.tree import (
    Boolean,
    Concatenation,
    Literal,
    Relation,
    Request,
    Sequence,
    Text,
    Value,
    Variable,
)

# Without a limit, a few definitions that each repeat the previous one could fill any memory.
MAX_EXPANSION = 1 << 20

_Scope = ChainMap[str, str]


def evaluate(
    request: Request, symbols: Mapping[str, str], max_expansion: int = MAX_EXPANSION
) -> Request:
    """Return the request with every variable and concatenation turned into a literal."""
    return _Substitution(max_expansion).request(request, ChainMap({}, dict(symbols)))


class _Substitution:
    """One evaluation of a request, which counts how much text the variables add."""

    def __init__(self, max_expansion: int) -> None:
        self._bytes_left = self._max_expansion = max_expansion

    def request(self, node: Request, scope: _Scope) -> Request:
        if isinstance(node, Boolean):
            inner = scope.new_child()
            operands = tuple(self.request(operand, inner) for operand in node.operands)
            return Boolean(node.operator, operands, offset=node.offset)
        step = self._define if node.name == "rslsubstitution" else self._value
        values = tuple(step(value, scope) for value in node.values)
        return Relation(node.attribute, node.operator, values, offset=node.offset)

    def _define(self, pair: Value, scope: _Scope) -> Value:
        match self._value(pair, scope):
            case Sequence((Literal(name), Literal(text))) as definition:
                scope[name] = text
                return definition
        raise VariableError(
            "rsl_substitution takes pairs, as in (rsl_substitution=(NAME value))", pair.offset
        )

    def _value(self, node: Value, scope: _Scope) -> Value:
        if isinstance(node, Literal):
            return node
        if isinstance(node, Sequence):
            values = tuple(self._value(value, scope) for value in node.values)
            return Sequence(values, offset=node.offset)
        return Literal(self._text(node, scope), offset=node.offset)

    def _text(self, node: Text, scope: _Scope) -> str:
        match node:
            case Literal(text):
                return text
            case Concatenation(parts):
                return "".join(self._text(part, scope) for part in parts)
            case Variable():
                return self._look_up(node, scope)

    def _look_up(self, variable: Variable, scope: _Scope) -> str:
        name = self._text(variable.name, scope)
        if name not in scope:
            if variable.default is not None:
                return self._text(variable.default, scope)
            hint = did_you_mean(name, scope) or "; define it first with rsl_substitution"
            raise VariableError(f"undefined variable {quoted(name)}{hint}", variable.offset)
        self._bytes_left -= len(scope[name])
        if self._bytes_left < 0:
            raise RslError(
                f"substitutions add more than {size(self._max_expansion)} to the request; "
                "stage large input as a file",
                variable.offset,
            )
        return scope[name]
