"""The RSL lexer, with two rules that a grammar cannot state: nesting depth and implicit joining."""

import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NoReturn, TypeVar

from ply import lex

from rsl.errors import RslError, quoted

TOKENS = ("BOOLEAN", "OPERATOR", "WORD", "QUOTED", "OPEN", "CLOSE", "DOLLAR", "JOIN")

Token = Any  # PLY's LexToken, which has no type information

_Method = TypeVar("_Method", bound=Callable[..., object])

# The last four are the same quotes in Windows-1252, as bytes that could not be decoded.
_TYPOGRAPHIC_QUOTES = "\u2018\u2019\u201a\u201c\u201d\u201e\udc91\udc92\udc93\udc94"


def rule(text: str) -> Callable[[_Method], _Method]:
    """Attach a pattern or a production for PLY. `python -OO` would drop a real docstring."""

    def attach(method: _Method) -> _Method:
        method.__doc__ = text
        return method

    return attach


class _Rules:
    """The token rules. PLY tries the methods first, in the order of their definition."""

    tokens = TOKENS

    t_ignore = " \t\r\n"
    t_BOOLEAN = r"[&|+]"
    t_OPERATOR = r"[<>!]=|[<>=]"
    t_OPEN = r"\("
    t_CLOSE = r"\)"
    t_DOLLAR = r"\$"
    t_JOIN = r"\#"

    @rule(r"\(\*")
    def t_comment(self, token: Token) -> None:
        end = token.lexer.lexdata.find("*)", token.lexer.lexpos)
        if end < 0:
            hint = 'end it with "*)", or quote a value that starts with *'
            raise RslError(f"this comment is never closed; {hint}", token.lexpos)
        token.lexer.lexpos = end + 2

    @rule(r"""["']|\^[\s\S]""")
    def t_QUOTED(self, token: Token) -> Token:
        text, start, mark = token.lexer.lexdata, token.lexer.lexpos, token.value[-1]
        end = text.find(mark, start)
        while end >= 0 and text.startswith(mark * 2, end):
            end = text.find(mark, end + 2)
        if end < 0:
            raise RslError(_unclosed_quote_message(mark, text[start:]), token.lexpos)
        token.value = text[start:end].replace(mark * 2, mark)
        token.lexer.lexpos = end + 1
        return token

    @rule(r"""[^ \t\r\n=!<>()"'^\#$&|+][^ \t\r\n=!<>()"'^\#$]*""")
    def t_WORD(self, token: Token) -> Token:
        # Check only the first character, so that a file name may contain an apostrophe.
        if token.value[0] in _TYPOGRAPHIC_QUOTES:
            raise RslError(
                f"{_decoded(token.value[0])} is a typographic quote from a word processor; "
                'retype both quotes as plain "',
                token.lexpos,
            )
        return token

    def t_error(self, token: Token) -> NoReturn:
        raise RslError(
            f"unexpected {quoted(token.value[0])}; put a value that contains it in quotes",
            token.lexpos,
        )


def _decoded(mark: str) -> str:
    """Return the typographic quote that a character or a Windows-1252 byte stands for."""
    return mark.encode(errors="surrogateescape").decode("cp1252") if mark > "\udc00" else mark


def _unclosed_quote_message(mark: str, rest: str) -> str:
    if lookalike := re.search(f"[{_TYPOGRAPHIC_QUOTES}]", rest):
        return (
            f"this quotation is never closed: {_decoded(lookalike[0])} is a typographic quote; "
            f"retype it as a plain {mark}"
        )
    return f"this quotation is never closed; end it with {quoted(mark)[1:-1]}"


@cache
def _prototype() -> Any:
    return lex.lex(object=_Rules())


class Tokens:
    """The tokens of one text for PLY's parser, with the context that error messages need."""

    def __init__(self, text: str, max_depth: int) -> None:
        self._max_depth = max_depth
        self.open: list[Token] = []  # parentheses not yet closed
        self.previous: Token = None
        self.current: Token = None
        self._lexer = _prototype().clone()
        self._lexer.input(text)
        self._stream = self._joined()

    def token(self) -> Token:
        self.previous, self.current = self.current, next(self._stream, None)
        return self.current

    def _joined(self) -> Iterator[Token]:
        """Yield the tokens, with a `#` between variables and unquoted words that touch."""
        joinable_at = -1
        while token := self._lexer.token():
            if token.lexpos == joinable_at and token.type in ("WORD", "DOLLAR"):
                join = lex.LexToken()
                join.type, join.value, join.lexpos = "JOIN", "#", token.lexpos
                join.lineno = token.lineno
                yield join
            joinable_at = self._lexer.lexpos if self._ends_joinable(token) else -1
            yield token

    def _ends_joinable(self, token: Token) -> bool:
        """Track open parentheses. Return True if the token ends an unquoted word or a variable."""
        if token.type == "OPEN":
            if len(self.open) == self._max_depth:
                raise RslError(
                    f"parentheses nest more than {self._max_depth} deep; flatten the request",
                    token.lexpos,
                )
            token.opens_variable = self.current is not None and self.current.type == "DOLLAR"
            self.open.append(token)
        elif token.type == "CLOSE" and self.open:
            return bool(self.open.pop().opens_variable)
        return bool(token.type == "WORD")
