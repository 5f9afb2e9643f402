"""The parts of the status pages. They are trees, so text can never become markup."""

import base64
import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from importlib.resources import files
from urllib.parse import urlencode

from twisted.web.template import Tag, tags

from gatekeeper.faces.monitor.view import View
from gatekeeper.store.records import DONE_BUT_FAILED
from gram.job_json import Json, moment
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
    """Say when the page was made, and offer to pause or resume its refreshing."""
    line = tags.p("As of ", timestamp(moment(now)), ". ", id="dateline")
    if not can_change:
        return line
    if view.refresh_seconds:
        pause = tags.a("Pause", href=view.address(refresh="0"))
        return line(f"It refreshes every {view.refresh_seconds} s. ", pause)
    return line("Refreshing is paused. ", tags.a("Resume", href=view.address(refresh="")))


def table(name: str, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Tag:
    """Each cell names its column, since a narrow window shows no row of headings."""

    def cell(heading: str, content: object) -> Tag:
        return tags.td(content, **{"data-label": heading})  # type: ignore[arg-type]

    body = (tags.tr(*map(cell, headings, row)) for row in rows)
    head = tags.thead(tags.tr(*(tags.th(each) for each in headings)))
    return tags.div(tags.table(head, tags.tbody(*body), id=name), class_="rows")


def pairs(name: str, values: Mapping[str, object]) -> Tag:
    rows = (
        tags.tr(tags.th(text(key)), tags.td(each if isinstance(each, Tag) else text(str(each))))
        for key, each in values.items()
        if each not in (None, "")
    )
    return tags.table(tags.tbody(*rows), id=name, class_="pairs")


def text(words: str | None) -> Tag | str:
    """Isolate someone's text, so that right-to-left writing cannot reorder its neighbours."""
    return Tag("bdi")(printable(words)) if words else ""


def job_link(label: str, job: str) -> Tag:
    return tags.a(label, href=f"?{urlencode({'job': job})}")


def style_of(words: str) -> str:
    """Return the CSS class that has the colour of a state, or of a service's health."""
    return re.sub(r"\W+", "-", words.lower())


def badge(words: str) -> Tag:
    return tags.span(words, class_=f"badge {style_of(words)}")


def state_badge(job: Json) -> Tag:
    return badge(DONE_BUT_FAILED if job["failed"] and job["state"] == "DONE" else job["state"])


def progress_date(job: Json) -> Tag | str:
    """Say how old the progress of a running job is. That of any other job is final."""
    if job["state"] not in ("ACTIVE", "SUSPENDED"):
        return ""
    if not job["progress_read_at"]:
        return tags.small("may be out of date")
    return tags.small("read at ", timestamp(job["progress_read_at"]))


def timestamp(iso_time: str) -> Tag:
    return Tag("time")(f"{iso_time[:19].replace('T', ' ')} UTC", datetime=iso_time)
