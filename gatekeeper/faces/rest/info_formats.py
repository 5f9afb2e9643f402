"""The response to /v1/info, as JSON or as JSON-LD, whichever the request prefers."""

from contextlib import suppress

import mimeparse

from gatekeeper.config.settings import Settings
from gatekeeper.faces.rest.exchange import HttpExchange
from gram.contacts import ServiceContact
from gram.errors import GramError
from gram.job_json import Json
from gram.json_ld import JSON_LD, as_json_ld

_MAX_ACCEPT_LENGTH = 2048  # The time to parse the header can grow with the square of its length.
_HTTPS_PORT = 443


def respond_with_info(exchange: HttpExchange, settings: Settings, info: Json) -> None:
    """Send the site's description. It is plain JSON unless the Accept header prefers JSON-LD."""
    headers = {"Vary": "Accept"}
    if _prefers_json_ld(exchange.header("accept") or ""):
        headers["Content-Type"] = JSON_LD
        info = as_json_ld([(_requested_site(exchange.header("host") or "", settings), info)])
    exchange.respond(200, info, headers)


def _prefers_json_ld(accept: str) -> bool:
    if len(accept) <= _MAX_ACCEPT_LENGTH:
        with suppress(mimeparse.MimeTypeParseException):
            # The last type wins a tie.
            best: str = mimeparse.best_match([JSON_LD, "application/json"], accept.lower())
            return best == JSON_LD
    return False


def _requested_site(host: str, settings: Settings) -> ServiceContact:
    """Return the address that the client used, which is also how its commands name the site."""
    has_port = ":" in host.rpartition("]")[2]
    with suppress(GramError):
        return ServiceContact.parse(host if has_port else f"{host}:{_HTTPS_PORT}")
    return ServiceContact(settings.host, settings.port)
