"""The warning that a job's proxy will expire before the job has sent its results."""

from contextlib import suppress

from clients.jobs import requests
from gram.attributes import plain_texts
from gsi.credential import Credential
from rsl.tree import Literal, Request, walk

_USUAL_SECONDS = 3600  # for a job that has no time limit
_SENDING = ("filestageout", "filesyncout", "stdout", "stderr")
_SCHEMES_WITH_PROXY = ("gsiftp://", "https://")


def proxy_warning(proxy: Credential, request: Request) -> str:
    """Return a warning with `{job}` in the place of the job's contact, or else ""."""
    values = (value for name in _SENDING for value in requests.values_of(request, name))
    texts = (node.text for value in values for node in walk(value) if isinstance(node, Literal))
    if not any(text.lower().startswith(_SCHEMES_WITH_PROXY) for text in texts):
        return ""
    if proxy.seconds_left > _time_limit(request):
        return ""
    return (
        f"your proxy expires in {proxy.seconds_left / 60:.0f} minutes, which may be before the job "
        "sends its results; run grid-proxy-init -valid HOURS:00, and then globusrun -y {job}"
    )


def _time_limit(request: Request) -> float:
    for name in ("maxwalltime", "maxtime"):
        with suppress(ValueError, IndexError):
            return float((plain_texts(requests.values_of(request, name)) or [])[0]) * 60
    return _USUAL_SECONDS
