"""Samples of ordinary text for names and labels."""

ORDINARY = [
    "run\u00a01\u202f!",  # no-break spaces
    "\u0645\u06cc\u200c\u0631\u0648\u0645",  # Persian, with a zero-width non-joiner
    "\U0001f469\u200d\U0001f52c",  # joined emoji
    "\U0001f3f4\U000e0067\U000e0062\U000e0073\U000e0063\U000e0074\U000e007f",  # Scotland's flag
    "\u5b9f\u9a13\u3000\u4e00",  # an ideographic space
    "co\u00adop \u05d0\u200f!",  # a soft hyphen, and a right-to-left mark
    "\U0001fae9",  # an emoji that Python 3.11 does not know
]
ALL_ORDINARY = "".join(ORDINARY)
