"""The value of an expression, between a job's ad and a machine's."""

from collections.abc import Mapping
from functools import partial

from clients.condor.classad.functions import FUNCTIONS, called
from clients.condor.classad.syntax import Call, Chain, Constant, Expression, Reference
from clients.condor.classad.values import (
    ERROR,
    UNDEFINED,
    Special,
    Value,
    binary,
    logical,
    truth,
    unary,
)


def evaluate(
    tree: Expression, my: Mapping[str, Expression] = {}, target: Mapping[str, Value] = {}
) -> Value:
    """The ads' names are in lower case."""
    try:
        return _Evaluation(my, target).value(tree)
    except RecursionError:
        return ERROR


class _Evaluation:
    def __init__(self, my: Mapping[str, Expression], target: Mapping[str, Value]) -> None:
        self._my, self._target = my, target
        self._known: dict[str, Value] = {}  # or a few that each name the last twice take for ever

    def value(self, tree: Expression) -> Value:
        match tree:
            case Constant(value):
                return value
            case Reference(scope, name):
                return self._look_up(scope, name)
            case Chain(first, rest):
                value = self.value(first)
                for sign, operand in rest:
                    if sign in ("&&", "||"):
                        value = logical(sign, value, partial(self.value, operand))
                    else:
                        value = binary(sign, value, self.value(operand))
                return value
            case Call():
                return self._call(tree)

    def _call(self, call: Call) -> Value:
        match call.name, call.operands:
            case "?", (condition, yes, no):
                known = truth(self.value(condition))
                return known if isinstance(known, Special) else self.value(yes if known else no)
            case "?:", (first, fallback):
                return self.value(fallback) if (value := self.value(first)) is UNDEFINED else value
            case "{}", operands:
                return tuple(map(self.value, operands))
        values = list(map(self.value, call.operands))
        return called(call.name, values) if call.name in FUNCTIONS else unary(call.name, values[0])

    def _look_up(self, scope: str, name: str) -> Value:
        if scope != "target" and name in self._my:
            if name not in self._known:
                self._known[name] = ERROR  # for as long as meeting it again is a circle
                self._known[name] = self.value(self._my[name])
            return self._known[name]
        if scope != "my" and name in self._target:
            return self._target[name]
        return called("time", []) if (scope, name) == ("", "currenttime") else UNDEFINED
