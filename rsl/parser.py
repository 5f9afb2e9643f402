"""The RSL grammar, and the messages for syntax errors."""

import copy
from functools import cache
from typing import Any, NoReturn, cast

from rsl.errors import MAX_LENGTH, RslError, quoted, too_long_message
from rsl.lexer import TOKENS, Token, Tokens, rule
from rsl.tree import Boolean, Concatenation, Literal, Relation, Request, Sequence, Variable

MAX_DEPTH = 100

# The message for an unexpected ")", by the kind of the token before it.
_UNEXPECTED_CLOSE = {
    "OPERATOR": 'a value is missing; write an empty one as ""',
    "OPEN": "these parentheses are empty; fill them or remove them",
    "CLOSE": 'this ")" closes nothing; remove it',
}
_Production = Any  # PLY's YaccProduction


def parse(text: str, max_length: int = MAX_LENGTH, max_depth: int = MAX_DEPTH) -> Request:
    """Parse one request, or raise `RslError`."""
    if len(text) > max_length:
        raise RslError(too_long_message(max_length))
    if (nul := text.find("\0")) >= 0:
        raise RslError("the request contains a NUL character; save it as plain text", nul)
    tokens = Tokens(text, max_depth)
    try:
        # The copy shares the tables but not the stacks, so threads can parse at the same time.
        return cast(Request, copy.copy(_prototype()).parse(lexer=tokens))
    except _UnexpectedToken:
        raise _syntax_error(tokens) from None


class _UnexpectedToken(Exception):
    """A syntax error, which `parse` turns into an `RslError` with an explanation."""


class _Grammar:
    """The productions for PLY, each with the action that builds its node."""

    tokens = TOKENS
    start = "request"

    @rule("request : BOOLEAN operands")
    def p_boolean(self, p: _Production) -> None:
        p[0] = Boolean(p[1], tuple(p[2]), offset=p.lexpos(1))

    @rule("request : WORD OPERATOR values \n | QUOTED OPERATOR values")
    def p_relation(self, p: _Production) -> None:
        p[0] = Relation(p[1], p[2], tuple(p[3]), offset=p.lexpos(1))

    @rule("operand : OPEN request CLOSE")
    def p_operand(self, p: _Production) -> None:
        p[0] = p[2]

    # Each production costs a call, so a plain word becomes one of the values in two steps.
    @rule("operands : operand \n values : part \n | concatenation \n | sequence")
    def p_first(self, p: _Production) -> None:
        p[0] = [p[1]]

    @rule(
        """operands : operands operand
        values : values part \n | values concatenation \n | values sequence
        parts : parts JOIN part"""
    )
    def p_append(self, p: _Production) -> None:
        p[1].append(p[len(p) - 1])
        p[0] = p[1]

    @rule("sequence : OPEN values CLOSE")
    def p_sequence(self, p: _Production) -> None:
        p[0] = Sequence(tuple(p[2]), offset=p.lexpos(1))

    @rule("parts : part JOIN part")
    def p_two_parts(self, p: _Production) -> None:
        p[0] = [p[1], p[3]]

    @rule("concatenation : parts")
    def p_concatenation(self, p: _Production) -> None:
        p[0] = Concatenation(tuple(p[1]), offset=p[1][0].offset)

    @rule("text : part \n | concatenation")
    def p_text(self, p: _Production) -> None:
        p[0] = p[1]

    @rule("part : DOLLAR OPEN text CLOSE \n | DOLLAR OPEN text text CLOSE")
    def p_variable(self, p: _Production) -> None:
        p[0] = Variable(p[3], p[4] if len(p) == 6 else None, offset=p.lexpos(1))

    @rule("part : WORD \n | QUOTED")
    def p_literal(self, p: _Production) -> None:
        p[0] = Literal(p[1], offset=p.lexpos(1))

    def p_error(self, token: Token) -> NoReturn:
        raise _UnexpectedToken


@cache
def _prototype() -> Any:
    from ply import yacc  # Many commands import this module, and never parse.

    return yacc.yacc(module=_Grammar(), write_tables=False, debug=False)


def _syntax_error(tokens: Tokens) -> RslError:
    """Return the error that best explains the unexpected token, given the token before it."""
    token, previous = tokens.current, tokens.previous
    if token is None and previous is None:
        return RslError("the request is empty; write one such as &(executable=/bin/date)", 0)
    if previous is not None and previous.type == "DOLLAR":
        return RslError('write a variable as $(NAME), and a plain "$" in quotes', previous.lexpos)
    if previous is not None and previous.type == "JOIN":
        return RslError('"#" joins two values; write a comment as (* text *)', previous.lexpos)
    if token is None and tokens.open:
        return RslError('this "(" is never closed; add a ")"', tokens.open[-1].lexpos)
    if token is None:
        message = f"the request stops at {quoted(previous.value)}; write &(attribute=value)..."
        return RslError(message, previous.lexpos)
    return RslError(_unexpected_token_message(tokens), token.lexpos)


def _unexpected_token_message(tokens: Tokens) -> str:
    kind, shown = tokens.current.type, quoted(tokens.current.value)
    previous_kind = tokens.previous.type if tokens.previous is not None else None
    if kind == "WORD" and not tokens.current.value[0].isprintable():
        return f"unexpected {shown}; retype this invisible character as a plain space"
    if kind == "JOIN":
        return 'unexpected "#"; write a comment as (* text *)'
    if previous_kind is None:
        return 'a request starts with "&", as in &(executable=/bin/date)'
    if kind == "CLOSE" and previous_kind in _UNEXPECTED_CLOSE:
        return _UNEXPECTED_CLOSE[previous_kind]
    if kind == "BOOLEAN" and previous_kind == "CLOSE":
        return f"write {shown} only once, before its operands, as in &(a=1)(b=2)"
    if kind in ("BOOLEAN", "OPERATOR") and previous_kind != "OPEN":
        return f'unexpected {shown}; put a value that contains it in quotes, or add a missing ")"'
    if previous_kind == "OPEN":
        return f"unexpected {shown}; a relation starts with the name of an attribute"
    if previous_kind in ("BOOLEAN", "CLOSE"):
        return f"unexpected {shown}; put each relation in parentheses, as in &(a=1)(b=2)"
    if any(parenthesis.opens_variable for parenthesis in tokens.open):
        return f"unexpected {shown}; write $(NAME) or $(NAME default), or put the text in quotes"
    return f'expected "=" after {quoted(tokens.previous.value)}, not {shown}'
