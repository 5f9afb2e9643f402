"""A request from its text, which is RSL or else GT4's XML."""

import re

from gram.errors import Code, GramError
from rsl import parser
from rsl.errors import RslError
from rsl.parser import MAX_DEPTH, MAX_LENGTH
from rsl.tree import Request


def is_xml(text: str) -> bool:
    return bool(re.match(r"\s*<", text))


def is_submit_file(text: str) -> bool:
    """HTCondor's. One that starts as only RSL or XML can is not, whatever it holds in quotes."""
    is_other = re.match(r"\s*(?:[<&|(]|\+\s*\()", text)
    return not is_other and bool(
        re.search(r"(?i)(?:^|[\r\n])[ \t]*+queue(?![\w.])(?!\s*+[!<>@]?=)", text)
    )


def parse(text: str, max_length: int = MAX_LENGTH, max_depth: int = MAX_DEPTH) -> Request:
    """Raises `RslError`."""
    if is_xml(text):
        from gram import gt4

        return gt4.read(text, max_length, max_depth).request
    if is_submit_file(text):
        raise RslError("this is an HTCondor submit file; give it to gramway submit -f")
    try:
        return parser.parse(text, max_length, max_depth)
    except RslError:
        is_lines = re.match(r"\s*[\w#].*[\r\n]", text)
        if is_lines and re.search(r"(?im)^[ \t]*executable *=", text):
            raise RslError("this is no RSL, and a submit file needs a queue statement") from None
        raise


def parse_request(text: str, max_length: int = MAX_LENGTH, max_depth: int = MAX_DEPTH) -> Request:
    try:
        return parse(text, max_length, max_depth)
    except RslError as error:
        code = Code.BAD_RSL if text.strip() else Code.EMPTY_REQUEST
        raise GramError(code, str(error), error.offset) from None


def site_in(text: str) -> str:
    """The contact that a sound description of one job gives, as only XML can."""
    if not is_xml(text):
        return ""
    from gram import gt4

    return gt4.read(text, MAX_LENGTH, MAX_DEPTH).contact
