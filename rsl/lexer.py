"""Text to tokens, with the two rules that a grammar cannot state: depth and implicit joining."""

import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NoReturn, TypeVar

from ply import lex

from rsl.errors import RslError, quoted

TOKENS = ("BOOLEAN", "OPERATOR", "WORD", "QUOTED", "OPEN", "CLOSE", "DOLLAR", "JOIN")

Token = Any  # PLY's LexToken, which has no type information

_Method = TypeVar("_Method", bound=Callable[..., object])

# The last four are the same marks in Windows-1252, as undecodable bytes.
_TYPOGRAPHIC_QUOTES = "\u2018\u2019\u201a\u201c\u201d\u201e\udc91\udc92\udc93\udc94"


def rule(text: str) -> Callable[[_Method], _Method]:
    """Give PLY a pattern or a production. A docstring would do, but `python -OO` drops those."""

    def attach(method: _Method) -> _Method:
        method.__doc__ = text
        return method

    return attach


class _Rules:
    """PLY tries the methods first, in the order in which they stand."""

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
            cure = 'end it with "*)", or quote a value that starts with *'
            raise RslError(f"this comment is never closed; {cure}", token.lexpos)
        token.lexer.lexpos = end + 2

    @rule(r"""["']|\^[\s\S]""")
    def t_QUOTED(self, token: Token) -> Token:
        text, start, mark = token.lexer.lexdata, token.lexer.lexpos, token.value[-1]
        end = text.find(mark, start)
        while end >= 0 and text.startswith(mark * 2, end):
            end = text.find(mark, end + 2)
        if end < 0:
            raise RslError(_unclosed_quote(mark, text[start:]), token.lexpos)
        token.value = text[start:end].replace(mark * 2, mark)
        token.lexer.lexpos = end + 1
        return token

    @rule(r"""[^ \t\r\n=!<>()"'^\#$&|+][^ \t\r\n=!<>()"'^\#$]*""")
    def t_WORD(self, token: Token) -> Token:
        # Only at the start, so that an apostrophe in a file's name stays text.
        if token.value[0] in _TYPOGRAPHIC_QUOTES:
            raise RslError(
                f"{_named(token.value[0])} is a typographic quote, as word processors make; "
                'retype it and its partner as plain "',
                token.lexpos,
            )
        return token

    def t_error(self, token: Token) -> NoReturn:
        raise RslError(
            f"unexpected {quoted(token.value[0])}; put a value that holds it in quotes",
            token.lexpos,
        )


def _named(mark: str) -> str:
    return mark.encode(errors="surrogateescape").decode("cp1252") if mark > "\udc00" else mark


def _unclosed_quote(mark: str, rest: str) -> str:
    if lookalike := re.search(f"[{_TYPOGRAPHIC_QUOTES}]", rest):
        return (
            f"this quotation is never closed: {_named(lookalike[0])} is a typographic quote; "
            f"retype it as a plain {mark}"
        )
    return f"this quotation is never closed; end it with {quoted(mark)[1:-1]}"


@cache
def _prototype() -> Any:
    return lex.lex(object=_Rules())


class Tokens:
    """The tokens of one text, as PLY's parser pulls them, and the context of the latest."""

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
        """Put a `#` between a variable and an unquoted word or a variable that touches it."""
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
