"""The rules that an access token must meet. No message repeats the token."""

import re
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import jwt

from gatekeeper.config.mapping import Caller, Issuer, has_capability
from gram.errors import Code, GramError
from gsi import tokens
from gsi.tokens import Claims
from rsl.errors import quoted

ALGORITHMS = ("RS256", "ES256")
MAX_SUBJECT_LENGTH = 255

_CLOCK_SKEW_SECONDS = 60  # for a token's start only
_ID_TOKEN = "it is an ID token, which only a login page may use; send the access token"
_TELL_ISSUER = "tell the issuer's admin"


class InvalidToken(GramError):
    """A token does not prove who its sender is."""

    def __init__(self, problem: str) -> None:
        super().__init__(Code.NOT_AUTHORIZED, f"the site refused your token: {problem}")


@dataclass(frozen=True)
class UnverifiedToken:
    """A token that claims to be from a listed issuer. Its methods raise `InvalidToken`."""

    issuer: Issuer
    key_id: str
    _text: str
    _header: Claims
    _claims: Claims

    @classmethod
    def parse(cls, text: str, issuers: Iterable[Issuer]) -> "UnverifiedToken":
        if len(text) > tokens.MAX_BYTES:
            limit = tokens.MAX_BYTES >> 10
            raise InvalidToken(f"it is longer than {limit} KiB; ask for one with fewer groups")
        header, claims = _header_of(text), tokens.claims_in(text)
        if header.get("alg") not in ALGORITHMS:
            problem = f"its algorithm is {quoted(str(header.get('alg')))}"
            raise InvalidToken(f"{problem}; get one that is signed with RS256 or ES256")
        urls = {issuer.url: issuer for issuer in issuers}
        if not (issuer := urls.get(url := str(claims.get("iss")))):
            hint = f"get one from {' or '.join(urls)}" if urls else "it takes only proxies"
            raise InvalidToken(f"the site does not trust its issuer {quoted(url)}; {hint}")
        if "kid" not in header or "crit" in header:
            raise InvalidToken(f'its header lacks "kid" or has "crit"; {_TELL_ISSUER}')
        return cls(issuer, header["kid"], text, header, claims)

    @property
    def seconds_left(self) -> float:
        return (tokens.time_in(self._claims, "exp") or 0) - time.time()

    def verify(self, keys: Mapping[str, jwt.PyJWK]) -> Caller:
        """Check the token with its issuer's keys, and return who it is for."""
        if not (key := keys.get(self.key_id)):
            problem = f"{self.issuer.url} has no key {quoted(self.key_id)} that the site knows"
            raise InvalidToken(f"{problem}; get a new token, or try again in a minute")
        try:
            jwt.PyJWS().decode(self._text, key, [key.algorithm_name])
        except jwt.PyJWTError:
            raise InvalidToken("its signature is invalid; get a new token") from None
        return self.claimed_caller()

    def claimed_caller(self) -> Caller:
        """Check all but the signature, and return who the token says that it is for."""
        claims, scopes = self._claims, tokens.scopes_in(self._claims)
        is_from_grid = self._is_from_grid(scopes)
        self._check_times()
        self._check_audience(takes_wildcard=is_from_grid and self.issuer.accept_wildcard)
        if not (
            type(subject := claims.get("sub")) is str and 0 < len(subject) <= MAX_SUBJECT_LENGTH
        ):
            problem = f'it has no subject ("sub") of up to {MAX_SUBJECT_LENGTH} characters'
            raise InvalidToken(f"{problem}; {_TELL_ISSUER}")
        usual_claim = "wlcg.groups" if is_from_grid or "wlcg.groups" in claims else "groups"
        return Caller(
            tokens.identity_of(self.issuer.url, subject),
            groups=tuple(tokens.texts_in(claims, self.issuer.groups_claim or usual_claim)),
            scopes=tuple(scopes),
            is_from_grid=is_from_grid,
        )

    def _is_from_grid(self, scopes: list[str]) -> bool:
        """Return True for a WLCG token or a SciToken, and False for one of RFC 9068."""
        claims, kind = self._claims, str(self._header.get("typ")).lower()
        is_rfc_9068 = kind.removeprefix("application/") == "at+jwt"
        is_surely_for_access = is_rfc_9068 or has_capability(scopes)
        if not is_surely_for_access and claims.keys() & {"at_hash", "c_hash", "nonce"}:
            raise InvalidToken(_ID_TOKEN)
        if "wlcg.ver" in claims:
            if not re.fullmatch(r"1\.[0-9]+", version := str(claims["wlcg.ver"])):
                raise InvalidToken(f"its wlcg.ver is {quoted(version)}; get one of version 1")
            for name in (name for name in ("iat", "jti") if name not in claims):
                raise InvalidToken(f'it lacks the claim "{name}", which WLCG needs; {_TELL_ISSUER}')
            return True
        if is_rfc_9068 and claims.get("ver") != "scitoken:2.0":
            return False
        # A SciToken of version 1 has nothing but its scopes to show what it is.
        if claims.get("ver") == "scitoken:2.0" or ("ver" not in claims and has_capability(scopes)):
            return True
        raise InvalidToken(
            'it has no "wlcg.ver", no SciTokens "ver" and no type "at+jwt", so it may be an ID '
            "token; send the access token, or have the issuer use one of those forms"
        )

    def _check_times(self) -> None:
        claims, now = self._claims, time.time()
        if (expiry := tokens.time_in(claims, "exp")) is None:
            raise InvalidToken(f'it has no time of expiry ("exp"); {_TELL_ISSUER}')
        if now >= expiry:
            raise InvalidToken(f"it expired at {tokens.format_time(expiry)}; get a new token")
        for name in claims.keys() & {"nbf", "iat"}:
            if (start := tokens.time_in(claims, name)) is None:
                raise InvalidToken(f'its claim "{name}" is not a time; {_TELL_ISSUER}')
            if now < start - _CLOCK_SKEW_SECONDS:
                when = tokens.format_time(start)
                raise InvalidToken(f"it is not valid until {when}; check the clocks")

    def _check_audience(self, *, takes_wildcard: bool) -> None:
        own, named = self.issuer.audience, tokens.texts_in(self._claims, "aud")
        if {*own, *(tokens.WILDCARD_AUDIENCES if takes_wildcard else ())}.isdisjoint(named):
            if self.issuer.client_id in named:
                raise InvalidToken(_ID_TOKEN)
            problem = (
                f"its audience is {quoted(' '.join(named))}" if named else "it has no audience"
            )
            raise InvalidToken(f"{problem}; get a token for the audience {own[0]}")


def _header_of(text: str) -> Claims:
    try:
        return jwt.get_unverified_header(text)
    except jwt.PyJWTError:
        problem = "it is not a signed JSON Web Token, and the site cannot check an opaque token"
        raise InvalidToken(f"{problem}; get an access token in that form") from None
