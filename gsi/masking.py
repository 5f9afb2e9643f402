"""The masking of private keys, of tokens and of the secret parts of URLs, in messages and logs."""

import re

_KEY = re.compile(
    r"-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*KEY-----|\Z)"
    # This matches the lines of a key whose start was cut off. Their separator is not base64.
    r"|(?:[A-Za-z0-9+/]{64}[^\w+/]{1,3}){2,}[A-Za-z0-9+/=]*",
    re.DOTALL,
)
_TOKEN = re.compile(r"(?<![\w-])eyJ[\w-]{8,}+\.eyJ[\w-]*+(?:\.[\w-]*+)?")  # a JSON Web Token
_LONGEST_KEY = 16 << 10

_NOT_A_PORT = r"""(?![0-9]*[/\s"'()?,;])"""
_UP_TO_QUERY = r'(?:[^\s"?:]|:(?!//))*\?'

# In each pattern, all that follows the first group is secret.
_URL_SECRETS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"(://[^/:\s]*:){_NOT_A_PORT}[^/]+(?=@)",  # a password
        rf"(://[^/:\s\[]*:){_NOT_A_PORT}[^\s@]{{1,200}}(?=@)",  # a password with a bare slash
        r"(https?://)[^/:\s@]+(?=@)",  # a token in place of a user
        r"(://)\w+(?=\.relay\.invalid)",  # the name of a relay
        r"(/v1/relays/)\w+",
        r"(/\.snapshot-)[\w-]+",  # the key of a job's inputs
        # A query may be a token. In other schemes than HTTP, ? is a wildcard unless = follows.
        rf'(://{_UP_TO_QUERY})[^\s"=()?]*=[^\s"]*',
        rf'(https?://{_UP_TO_QUERY})(?!\.\.\.)[^\s"()]+',
    )
]


def without_keys(text: str) -> str:
    return _TOKEN.sub("[a token]", _KEY.sub("[a key]", text))


def without_url_secrets(text: str) -> str:
    for pattern in _URL_SECRETS if "/" in text else ():
        text = pattern.sub(r"\1***", text)
    return text


def without_secrets(text: str) -> str:
    return without_url_secrets(without_keys(text))


def masked_tail(text: str, length: int) -> str:
    """Return the last `length` characters of the text, with keys masked.

    The text is masked before it is cut, because a piece of a key cannot be recognized.
    """
    return without_keys(text[-length - _LONGEST_KEY :])[-length:]
