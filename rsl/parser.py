"""The grammar, and what to tell someone whose text breaks it."""

import copy
from functools import cache
from typing import Any, NoReturn

from ply import yacc

from rsl.errors import RslError, quoted, size
from rsl.lexer import TOKENS, Token, Tokens, rule
from rsl.tree import Boolean, Concatenation, Literal, Relation, Request, Sequence, Variable

MAX_LENGTH = 1 << 20
MAX_DEPTH = 100

_Production = Any  # PLY's YaccProduction


def parse(text: str, max_length: int = MAX_LENGTH, max_depth: int = MAX_DEPTH) -> Request:
    """Read one request, or raise `RslError`."""
    if len(text) > max_length:
        raise RslError(
            f"the request is longer than {size(max_length)}; stage bulky input as a file"
        )
    if (nul := text.find("\0")) >= 0:
        raise RslError("the request holds a NUL character; save it as plain text", nul)
    tokens = Tokens(text, max_depth)
    try:
        # The tables are shared but the stacks are not, so threads can parse side by side.
        request: Request = copy.copy(_prototype()).parse(lexer=tokens)
    except _Unexpected:
        raise _explain(tokens) from None
    return request


class _Unexpected(Exception):
    pass


class _Grammar:
    tokens = TOKENS
    start = "request"

    @rule("request : BOOLEAN operands")
    def p_boolean(self, p: _Production) -> None:
        p[0] = Boolean(p[1], tuple(p[2]), offset=p.lexpos(1))

    @rule("request : literal OPERATOR values")
    def p_relation(self, p: _Production) -> None:
        p[0] = Relation(p[1].text, p[2], tuple(p[3]), offset=p[1].offset)

    @rule("operand : OPEN request CLOSE")
    def p_operand(self, p: _Production) -> None:
        p[0] = p[2]

    @rule("operands : operand \n values : value \n parts : part")
    def p_first(self, p: _Production) -> None:
        p[0] = [p[1]]

    @rule("operands : operands operand \n values : values value \n parts : parts JOIN part")
    def p_further(self, p: _Production) -> None:
        p[1].append(p[len(p) - 1])
        p[0] = p[1]

    @rule("value : text \n part : literal")
    def p_same(self, p: _Production) -> None:
        p[0] = p[1]

    @rule("value : OPEN values CLOSE")
    def p_sequence(self, p: _Production) -> None:
        p[0] = Sequence(tuple(p[2]), offset=p.lexpos(1))

    @rule("text : parts")
    def p_text(self, p: _Production) -> None:
        first, *others = p[1]
        p[0] = Concatenation((first, *others), offset=first.offset) if others else first

    @rule("part : DOLLAR OPEN text CLOSE \n | DOLLAR OPEN text text CLOSE")
    def p_variable(self, p: _Production) -> None:
        p[0] = Variable(p[3], p[4] if len(p) == 6 else None, offset=p.lexpos(1))

    @rule("literal : WORD \n | QUOTED")
    def p_literal(self, p: _Production) -> None:
        p[0] = Literal(p[1], offset=p.lexpos(1))

    def p_error(self, token: Token) -> NoReturn:
        raise _Unexpected


@cache
def _prototype() -> Any:
    return yacc.yacc(module=_Grammar(), write_tables=False, debug=False)


def _explain(tokens: Tokens) -> RslError:
    """Say what is wrong, judging by the unexpected token and the one before it."""
    found, before = tokens.current, tokens.previous
    if found is None and before is None:
        return RslError("the request is empty; write one such as &(executable=/bin/date)", 0)
    if before is not None and before.type == "DOLLAR":
        return RslError('write a variable as $(NAME), and a plain "$" in quotes', before.lexpos)
    if before is not None and before.type == "JOIN":
        return RslError('"#" joins two values; a comment is written (* so *)', before.lexpos)
    if found is None and tokens.open:
        return RslError('this "(" is never closed; add a ")"', tokens.open[-1].lexpos)
    if found is None:
        message = f"the request stops at {quoted(before.value)}; write &(attribute=value)..."
        return RslError(message, before.lexpos)
    return RslError(_complaint(tokens), found.lexpos)


def _complaint(tokens: Tokens) -> str:
    found, shown = tokens.current.type, quoted(tokens.current.value)
    before = tokens.previous.type if tokens.previous is not None else None
    if found == "WORD" and not tokens.current.value[0].isprintable():
        return f"unexpected {shown}; retype this invisible character as a plain blank"
    if found == "JOIN":
        return 'unexpected "#"; a comment is written (* so *)'
    if before is None:
        return 'a request starts with "&", as in &(executable=/bin/date)'
    if found == "CLOSE" and before == "OPERATOR":
        return 'a value is missing; write an empty one as ""'
    if found == "CLOSE" and before == "OPEN":
        return "these parentheses are empty; fill them or remove them"
    if found == "CLOSE" and before == "CLOSE":
        return 'this ")" closes nothing; remove it'
    if found == "BOOLEAN" and before == "CLOSE":
        return f"{shown} stands once, before its operands, as in &(a=1)(b=2)"
    if found in ("BOOLEAN", "OPERATOR") and before != "OPEN":
        return f'unexpected {shown}; put a value that holds it in quotes, or add a missing ")"'
    if before == "OPEN":
        return f"unexpected {shown}; a relation starts with the name of an attribute"
    if before in ("BOOLEAN", "CLOSE"):
        return f"unexpected {shown}; each relation stands in parentheses, as in &(a=1)(b=2)"
    if any(parenthesis.opens_variable for parenthesis in tokens.open):
        return f"unexpected {shown}; write $(NAME) or $(NAME default), or put the text in quotes"
    return f'expected "=" after {quoted(tokens.previous.value)}, not {shown}'
