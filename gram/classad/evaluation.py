"""The evaluation of an expression against a job's ad and a machine's ad."""

from collections.abc import Mapping

from gram.classad.functions import FUNCTIONS, call_function
from gram.classad.syntax import Chain, Constant, Expression, Operation, Reference
from gram.classad.values import ERROR, UNDEFINED, Special, Value, binary, truth, unary


def evaluate(
    tree: Expression, my: Mapping[str, Expression] = {}, target: Mapping[str, Value] = {}
) -> Value:
    """Return an expression's value. The keys of `my` and `target` must be in lower case."""
    try:
        return _AdEvaluator(my, target).value(tree)
    except (RecursionError, TimeoutError):
        return ERROR


class _AdEvaluator:
    """One evaluation, which remembers the values of the job's attributes."""

    def __init__(self, my: Mapping[str, Expression], target: Mapping[str, Value]) -> None:
        self._my, self._target = my, target
        # Without a cache, attributes that each use the previous one twice take exponential time.
        self._cache: dict[str, Value] = {}

    def value(self, tree: Expression) -> Value:
        match tree:
            case Constant(value):
                return value
            case Reference(scope, name):
                return self._look_up(scope, name)
            case Chain(first, rest):
                value = self.value(first)
                for symbol, operand in rest:
                    if symbol in ("&&", "||"):
                        value = self._logical(symbol, value, operand)
                    else:
                        value = binary(symbol, value, self.value(operand))
                return value
            case Operation("?", (condition, yes, no)):
                is_true = truth(self.value(condition))
                return (
                    is_true if isinstance(is_true, Special) else self.value(yes if is_true else no)
                )
            case Operation("?:", (first, fallback)):
                value = self.value(first)
                return self.value(fallback) if value is UNDEFINED else value
            case Operation("{}", operands):
                return tuple(map(self.value, operands))
            case Operation("time", ()) if "currenttime" in self._my:
                return self._look_up("my", "currenttime")
        values = list(map(self.value, tree.operands))
        if tree.name in FUNCTIONS:
            return call_function(tree.name, values)
        return unary(tree.name, values[0])

    def _logical(self, symbol: str, left: Value, right: Expression) -> Value:
        """Apply `&&` or `||`. The right operand is evaluated only if it can change the result."""
        decisive = symbol == "||"
        if (first := truth(left)) is decisive or first is ERROR:
            return first
        second = truth(self.value(right))
        return second if second in (decisive, ERROR) or first is not UNDEFINED else UNDEFINED

    def _look_up(self, scope: str, name: str) -> Value:
        if scope != "target" and name in self._my:
            if name not in self._cache:
                self._cache[name] = ERROR  # A circular reference gets this value.
                self._cache[name] = self.value(self._my[name])
            return self._cache[name]
        if scope != "my" and name in self._target:
            return self._target[name]
        return call_function("time", []) if (scope, name) == ("", "currenttime") else UNDEFINED
