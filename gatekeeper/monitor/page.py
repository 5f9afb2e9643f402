"""The status page. It is built as a tree, so text can never become markup. It has no script."""

import base64
import hashlib
import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from importlib.resources import files
from typing import NamedTuple, Self
from urllib.parse import urlencode

from twisted.web.template import Tag, tags

from gass.relay import shown
from gatekeeper.monitor.plot import plot
from gatekeeper.stored.records import Filter, Records
from gram.job_json import Json
from gram.states import State
from rsl.errors import printable

_STYLE = files(__package__).joinpath("page.css").read_text()
_DIGEST = base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()
POLICY = (
    f"default-src 'none'; style-src 'sha256-{_DIGEST}'; form-action 'self'; frame-ancestors 'none'"
)

ROWS, STEPS = 50, 60
SPANS = {"10 minutes": 600, "hour": 3600, "day": 86400, "week": 7 * 86400}

_COUNTED = (State.PENDING, State.ACTIVE, State.DONE, State.FAILED)
_ORDER = (
    "UNSUBMITTED",
    "STAGE_IN",
    "PENDING",
    "ACTIVE",
    "SUSPENDED",
    "STAGE_OUT",
    "DONE",
    "FAILED",
)


class Facts(NamedTuple):
    now: float
    counts: dict[tuple[str, State], int]
    course: dict[State, list[int]]
    jobs: list[Json]
    older: float | None  # where the next page begins


@dataclass(frozen=True)
class View:
    """What the address asks for. A value that makes no sense counts as none."""

    query: dict[str, str]
    span: str
    wanted: Filter

    @classmethod
    def of(cls, query: dict[str, str]) -> Self:
        before, state = math.inf, State.__members__.get(query.get("state", "").upper())
        with suppress(ValueError):
            before = min(before, float(query.get("before", "")))
        texts = {name: query.get(name, "").strip() for name in ("service", "identity", "name")}
        wanted = Filter(states=[state] if state else [], before=before, failed=False, **texts)
        return cls(query, span if (span := query.get("span", "")) in SPANS else "hour", wanted)

    def read(self, records: Records, now: float) -> Facts:
        jobs, seconds = records.jobs(self.wanted, ROWS + 1), SPANS[self.span]
        course = records.course(now - seconds, seconds / STEPS, STEPS)
        older = jobs[ROWS - 1].accepted_at if len(jobs) > ROWS else None
        return Facts(now, records.counts(), course, list(map(records.as_json, jobs[:ROWS])), older)

    def link(self, text: str, **changes: object) -> Tag:
        query = {name: each for name, each in (self.query | changes).items() if each}
        return tags.a(text, href=f"?{urlencode(query)}")


def overview(contact: str, health: Json, view: View, facts: Facts) -> Tag:
    services = (
        [
            _text(each["name"]),
            _text(each["scheduler"]),
            [_badge(each["status"]), " ", _text(each["reason"] or "")],
            *(f"{facts.counts.get((each['name'], state), 0):,}" for state in _COUNTED),
        ]
        for each in health["services"]
    )
    jobs = (
        [
            tags.a(each["id"], href=f"?job={each['id']}"),
            _badge(each["state"]),
            *(_text(each[name]) for name in ("name", "identity", "service")),
            _time(each["accepted"]),
            _note(each),
        ]
        for each in facts.jobs
    )
    spans = (
        [tags.b(name) if name == view.span else view.link(name, span=name), " "] for name in SPANS
    )
    course = {State[name]: facts.course[State[name]] for name in _ORDER}
    return _page(
        contact,
        tags.p("The site is ", _badge(health["status"]), " ", "; ".join(health["faults"])),
        tags.h2("Services"),
        _table(
            "services",
            ["Service", "Scheduler", "Health", *(each.name.title() for each in _COUNTED)],
            services,
        ),
        tags.h2("Jobs by state"),
        tags.p("In the last: ", *spans),
        tags.div(
            plot(
                "Under way",
                {key: each for key, each in course.items() if not key.is_final},
                facts.now,
                SPANS[view.span],
            ),
            plot(
                "Ended, in each step",
                {key: each for key, each in course.items() if key.is_final},
                facts.now,
                SPANS[view.span],
            ),
            class_="plots",
        ),
        tags.h2("Jobs"),
        _form(view, [each["name"] for each in health["services"]]),
        _table("jobs", ["Id", "State", "Name", "Identity", "Service", "Accepted", "Note"], jobs)
        if facts.jobs
        else tags.p("No jobs."),
        tags.p(view.link("Older", before=repr(facts.older)) if facts.older else ""),
    )


def job(contact: str, facts: Json, now: float) -> Tag:
    labels = "name identity account service project count scheduler_id exit_code reason".split()  # noqa: SIM905
    details = {label: facts[label] for label in labels} | facts["usage"]
    times = [datetime.fromisoformat(each["time"]).timestamp() for each in facts["history"]]
    ends = [*times[1:], times[-1] if State[facts["state"]].is_final else now]
    whole = max(ends[-1] - times[0], 1e-3)
    steps = (
        [
            _badge(step["state"]),
            _time(step["time"]),
            f"{end - start:,.1f} s",
            tags.meter(value=f"{(end - start) / whole:.3f}"),
        ]
        for step, start, end in zip(facts["history"], times, ends, strict=True)
    )
    subjobs = [
        [_text(each["label"]), tags.a(each["job"], href=f"?{urlencode({'job': each['job']})}")]
        for each in facts["subjobs"]
    ]
    return _page(
        contact,
        tags.h2(f"Job {facts['id']} ", _badge(facts["state"])),
        _pairs("details", {name.replace("_", " "): each for name, each in details.items()}),
        [tags.h2("Progress"), _pairs("progress", facts["progress"])] if facts["progress"] else "",
        [tags.h2("Subjobs"), _table("subjobs", ["Label", "Job"], subjobs)] if subjobs else "",
        tags.h2("Timeline"),
        _table("timeline", ["State", "From", "For", "Share"], steps),
    )


def missing(contact: str, name: str) -> Tag:
    return _page(contact, tags.p("There is no such job, or it has expired: ", _text(name)))


def _page(contact: str, *body: object) -> Tag:
    head = tags.head(
        tags.meta(charset="utf-8"),
        tags.meta(name="viewport", content="width=device-width"),
        tags.title(f"gramway at {contact}"),
        tags.style(_STYLE),
    )
    title = tags.h1(tags.a(f"gramway at {contact}", href="./"))
    return tags.html(head, tags.body(title, *body), lang="en")  # type: ignore[arg-type]


def _form(view: View, services: list[str]) -> Tag:
    def choice(name: str, options: Iterable[str]) -> Tag:
        chosen = view.query.get(name, "").lower()
        items = (
            tags.option(
                each or "any", value=each, **({"selected": ""} if each.lower() == chosen else {})
            )
            for each in ("", *options)
        )
        return tags.label(f"{name.title()} ", tags.select(*items, name=name))

    def field(name: str) -> Tag:
        return tags.label(
            f"{name.title()} ", tags.input(name=name, value=printable(view.query.get(name, "")))
        )

    fields = choice("state", _ORDER), choice("service", services), field("identity"), field("name")
    return tags.form(
        *fields, tags.input(type="hidden", name="span", value=view.span), tags.button("Filter")
    )


def _table(name: str, headings: list[str], rows: Iterable[Sequence[object]]) -> Tag:
    body = (tags.tr(*(tags.td(cell) for cell in row)) for row in rows)  # type: ignore[arg-type]
    return tags.table(
        tags.thead(tags.tr(*(tags.th(each) for each in headings))), tags.tbody(*body), id=name
    )


def _pairs(name: str, values: Json) -> Tag:
    rows = (
        tags.tr(tags.th(_text(key)), tags.td(_text(shown(str(each)))))
        for key, each in values.items()
        if each not in (None, "")
    )
    return tags.table(tags.tbody(*rows), id=name)


def _note(facts: Json) -> Tag:
    progress = " ".join(map("=".join, facts["progress"].items()))
    ended = f"exit code {facts['exit_code']}" if facts["state"] == "DONE" else ""
    return _text(shown(facts["reason"] or "") or ended or progress)


def _text(text: str) -> Tag:
    """Apart from its neighbours, so that right-to-left writing cannot reorder them."""
    return Tag("bdi")(printable(text))


def _badge(word: str) -> Tag:
    return tags.span(word, class_=f"badge {word.lower()}")


def _time(text: str) -> str:
    return f"{text[:19].replace('T', ' ')} UTC"
