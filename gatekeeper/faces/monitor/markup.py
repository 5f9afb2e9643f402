"""HTML elements for the status pages. They escape a user's text, so it never becomes markup."""

import base64
import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from importlib.resources import files
from urllib.parse import urlencode

from twisted.web.template import Tag, tags

from gatekeeper.faces.monitor.view import View
from gatekeeper.store.records import DONE_BUT_FAILED
from gram.job_json import Json, format_iso_time
from rsl.errors import printable

_STYLE = files(__package__).joinpath("page.css").read_text()
_DIGEST = base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()
POLICY = (
    f"default-src 'none'; style-src 'sha256-{_DIGEST}'; form-action 'self'; frame-ancestors 'none'"
)


def document(contact: str, *body: object, refresh_seconds: int = 0) -> Tag:
    refresh = tags.meta(content=str(refresh_seconds), **{"http-equiv": "refresh"})
    head = tags.head(
        tags.meta(charset="utf-8"),
        tags.meta(name="viewport", content="width=device-width, initial-scale=1"),
        refresh if refresh_seconds else "",
        tags.title(f"gramway at {contact}"),
        tags.style(_STYLE),
    )
    title = tags.h1(tags.a(f"gramway at {contact}", href="?"))
    return tags.html(head, tags.body(title, *body), lang="en")  # type: ignore[arg-type]


def dateline(view: View, now: float, *, can_change: bool = True) -> Tag:
    """Return a line with the time of the page, and a link to pause or resume its refreshing."""
    line = tags.p("As of ", timestamp(format_iso_time(now)), ". ", id="dateline")
    if not can_change:
        return line
    if view.refresh_seconds:
        pause = tags.a("Pause", href=view.address(refresh="0"))
        return line(f"The page refreshes every {view.refresh_seconds} s. ", pause)
    return line("Refreshing is paused. ", tags.a("Resume", href=view.address(refresh="")))


def table(name: str, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Tag:
    """Return a table. Each cell names its column, since a narrow window hides the headings."""

    def cell(heading: str, content: object) -> Tag:
        return tags.td(content, **{"data-label": heading})  # type: ignore[arg-type]

    body = (tags.tr(*map(cell, headings, row)) for row in rows)
    head = tags.thead(tags.tr(*(tags.th(heading) for heading in headings)))
    return tags.div(tags.table(head, tags.tbody(*body), id=name), class_="rows")


def pairs(name: str, values: Mapping[str, object]) -> Tag:
    """Return a table of names and values, without the empty values."""
    rows = (
        tags.tr(tags.th(text(key)), tags.td(value if isinstance(value, Tag) else text(str(value))))
        for key, value in values.items()
        if value not in (None, "")
    )
    return tags.table(tags.tbody(*rows), id=name, class_="pairs")


def text(content: str | None) -> Tag | str:
    """Return a user's text in an element that keeps right-to-left writing from affecting others."""
    return Tag("bdi")(printable(content)) if content else ""


def job_link(label: str, job: str) -> Tag:
    return tags.a(label, href=f"?{urlencode({'job': job})}")


def style_of(label: str) -> str:
    """Return the CSS class that has the colour of a state, or of a service's health."""
    return re.sub(r"\W+", "-", label.lower())


def badge(label: str) -> Tag:
    return tags.span(label, class_=f"badge {style_of(label)}")


def state_badge(job: Json) -> Tag:
    return badge(DONE_BUT_FAILED if job["failed"] and job["state"] == "DONE" else job["state"])


def progress_date(job: Json) -> Tag | str:
    """Return a note of when a running job's progress was read. Other jobs' progress is final."""
    if job["state"] not in ("ACTIVE", "SUSPENDED"):
        return ""
    if not job["progress_read_at"]:
        return tags.small("may be out of date")
    return tags.small("read at ", timestamp(job["progress_read_at"]))


def timestamp(iso_time: str) -> Tag:
    return Tag("time")(f"{iso_time[:19].replace('T', ' ')} UTC", datetime=iso_time)
