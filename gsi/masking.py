"""Keeping keys out of messages. An adapter's or a prologue's words could be a proxy's."""

import re

_KEY = re.compile(
    r"-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*KEY-----|\Z)"
    # Lines of one whose start was cut off. What parts them is none of base64's own characters.
    r"|(?:[A-Za-z0-9+/]{64}[^\w+/]{1,3}){2,}[A-Za-z0-9+/=]*",
    re.DOTALL,
)
_LONGEST_KEY = 16 << 10


def without_keys(text: str) -> str:
    return _KEY.sub("[a key]", text)


def masked_end(text: str, length: int) -> str:
    """Masked before it is cut, since a piece of a key looks like any word."""
    return without_keys(text[-length - _LONGEST_KEY :])[-length:]
