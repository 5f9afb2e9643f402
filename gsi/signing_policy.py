"""The `HASH.signing_policy` files, which list the names that a CA may certify."""

import fnmatch
import re
import shlex
from typing import NamedTuple, Self

from gsi.names import Fields, fields


class _Grant:
    def __init__(self, ca: Fields) -> None:
        self.ca, self.may_sign = ca, False
        self.subjects, self.banned = list[bytes](), list[bytes]()


class SigningPolicy(NamedTuple):
    grants: list[_Grant]

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse a policy. Raise `ValueError` if it is invalid or has an unsupported condition."""
        words = shlex.split(text, comments=True)
        if len(words) % 3:
            raise ValueError("each entry takes three words")
        grants: list[_Grant] = []
        for keyword, value in zip(map(str.lower, words[::3]), words[2::3], strict=True):
            if keyword == "access_id_ca":
                grants.append(_Grant(fields(value)))
            elif not grants:
                raise ValueError("the file must start with access_id_CA")
            elif keyword in ("pos_rights", "neg_rights"):
                if value.lower() == "ca:sign":
                    grants[-1].may_sign = keyword == "pos_rights"
            elif keyword == "cond_subjects":
                grants[-1].subjects += _patterns(value)
            elif keyword == "cond_banned_subjects":
                grants[-1].banned += _patterns(value)
            else:
                raise ValueError(f"unknown keyword {keyword}")
        return cls(grants)

    def allows(self, ca: str, subject: str) -> bool:
        name, issuer = _normalized(subject), fields(ca)
        return any(
            grant.ca == issuer
            and grant.may_sign
            and any(fnmatch.fnmatchcase(name, pattern) for pattern in grant.subjects)
            and not any(fnmatch.fnmatchcase(name, pattern) for pattern in grant.banned)
            for grant in self.grants
        )


def _patterns(text: str) -> list[bytes]:
    """Return the `fnmatch` patterns in a value. Only `*` and `?` are wildcards."""
    return [
        _normalized(name).replace(b"[", b"[[]") for name in re.findall('"([^"]*)"', text) or [text]
    ]


def _normalized(name: str) -> bytes:
    return b"".join(b"/%s=%s" % pair if pair[0] else pair[1] for pair in fields(name))
