"""Functions that parse, evaluate and print RSL, and its syntax tree. All of these are public.

>>> request = parse("&(executable=$(HOME)/sim)(count=4)")
>>> unparse(evaluate(request, {"HOME": "/home/ada"}))
'&(executable=/home/ada/sim)(count=4)'
"""

from rsl.errors import RslError
from rsl.evaluate import evaluate
from rsl.parser import parse
from rsl.printer import pretty, unparse
from rsl.tree import Boolean, Concatenation, Literal, Relation, Request, Sequence, Variable

__all__ = [
    "Boolean",
    "Concatenation",
    "Literal",
    "Relation",
    "Request",
    "RslError",
    "Sequence",
    "Variable",
    "evaluate",
    "parse",
    "pretty",
    "unparse",
]
