"""The parsing of a request's text, which is RSL or GT4 XML."""

import re

from gram.errors import Code, GramError
from rsl import parser
from rsl.errors import MAX_LENGTH, RslError
from rsl.parser import MAX_DEPTH
from rsl.tree import Request


def is_xml(text: str) -> bool:
    """True for XML, whose standard allows a byte order mark also in text that is not a file."""
    return bool(re.match(r"\ufeff?\s*<", text))


def is_submit_file(text: str) -> bool:
    """True if the text is an HTCondor submit file.

    Text that starts like RSL or XML is never a submit file, whatever it has in quotes.
    """
    is_other = re.match(r"\s*(?:[<&|(]|\+\s*\()", text)
    return not is_other and bool(
        re.search(r"(?i)(?:^|[\r\n])[ \t]*+queue(?![\w.])(?!\s*+[!<>@]?=)", text)
    )


def parse(text: str, max_length: int = MAX_LENGTH, max_depth: int = MAX_DEPTH) -> Request:
    """Parse RSL or XML, or raise `RslError`."""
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
            raise RslError("this is not RSL, and a submit file needs a queue statement") from None
        raise


def parse_request(text: str, max_length: int = MAX_LENGTH, max_depth: int = MAX_DEPTH) -> Request:
    """Parse RSL or XML, or raise `GramError`."""
    try:
        return parse(text, max_length, max_depth)
    except RslError as error:
        code = Code.BAD_RSL if text.strip() else Code.EMPTY_REQUEST
        raise GramError(code, str(error), error.offset) from None


def contact_in(text: str) -> str:
    """Return the contact in a valid description of one job, or "". Only XML can have one."""
    if not is_xml(text):
        return ""
    from gram import gt4

    return gt4.read(text, MAX_LENGTH, MAX_DEPTH).contact
