"""The main status page: the services, the plots and the list of jobs. It has no JavaScript."""

from collections.abc import Iterable

from twisted.web.template import Tag, tags

from gass.relay import format_urls
from gatekeeper.faces.monitor import markup
from gatekeeper.faces.monitor.markup import badge, table, text
from gatekeeper.faces.monitor.plot import plot
from gatekeeper.faces.monitor.view import SPANS, JobListing, OverviewData, View
from gatekeeper.store.admin_details import done_but_failed, reason_of
from gatekeeper.store.records import DONE_BUT_FAILED
from gram.job_json import Json
from gram.moved import format_moved, staging_progress
from gram.states import LIFECYCLE_ORDER
from rsl.errors import printable

_STATES = [state.name for state in LIFECYCLE_ORDER]
_PLOTS = {
    "In progress": [state.name for state in LIFECYCLE_ORDER if not state.is_final],
    "Ended in each interval": ["DONE", DONE_BUT_FAILED, "FAILED"],
}
_FILTERS = ("id", "name", "identity", "state", "service", "failed")
_ALL_JOBS = {"view": "jobs", "before": "", **dict.fromkeys(_FILTERS, "")}


def overview(contact: str, view: View, data: OverviewData) -> Tag:
    health = data.health
    return markup.document(
        contact,
        tags.p("The site is ", badge(health["status"]), " ", text("; ".join(health["faults"]))),
        markup.dateline(view, data.now),
        [] if view.is_list_only else [_services(view, health["services"]), _plots(view, data)],
        tags.h2("Jobs"),
        # A refresh would clear a form, so only a paused page has one.
        _search_links(view) if view.refresh_seconds else _form(view, health["services"]),
        _matches(view, data.listing),
        [_jobs(data.jobs), tags.p(_page_links(view, data.listing))] if data.jobs else [],
        refresh_seconds=view.refresh_seconds,
    )


def _services(view: View, services: list[Json]) -> list[Tag]:
    def count(number: int, suffix: str = "", **filters: str) -> Tag:
        if not number:
            return tags.span("0", class_="zero")
        return tags.a(f"{number:,}{suffix}", href=view.address(**_ALL_JOBS | filters))

    def row(service: Json) -> list[object]:
        name = service["name"]
        cells: dict[str, list[object]] = {
            state: [count(service["jobs"][state], service=name, state=state)] for state in _STATES
        }
        if failed := done_but_failed(service):
            link = count(failed, " failed", service=name, state="DONE", failed="on")
            cells["DONE"].append([" ", tags.small("(", link, ")")])
        return [
            text(name),
            text(service["scheduler"]),
            [badge(service["status"]), " ", text(service["reason"])],
            *cells.values(),
            count(service["total"], service=name),
        ]

    states = (name.replace("_", " ").capitalize() for name in _STATES)
    headings = ["Service", "Scheduler", "Health", *states, "Total"]
    return [tags.h2("Services"), table("services", headings, map(row, services))]


def _plots(view: View, data: OverviewData) -> list[Tag]:
    spans = (
        [tags.b(name) if name == view.span else tags.a(name, href=view.address(span=name)), " "]
        for name in SPANS
    )
    counts, seconds = data.counts_over_time, SPANS[view.span]
    plots = (
        plot(title, {name: counts[name] for name in names}, data.now, seconds)
        for title, names in _PLOTS.items()
    )
    return [
        tags.h2("Jobs by state"),
        tags.p("In the last: ", *spans),
        tags.div(*plots, class_="plots"),
    ]


def _search_links(view: View) -> Tag:
    search = tags.a("Search", href=view.address(view="jobs", refresh="0"), class_="button")
    line = tags.p(search, class_="controls")
    if not view.job_filter.failed:
        line(tags.a("Failed only", href=view.address(view="jobs", failed="on", before="")))
    if chosen := [key for key in _FILTERS if view.query.get(key)]:
        terms = ("failed" if key == "failed" else f"{key} {view.query[key]}" for key in chosen)
        line(tags.a("All jobs", href=view.address(**_ALL_JOBS)))
        line(tags.span("Filter: ", text(", ".join(terms))))
    return line


def _form(view: View, services: list[Json]) -> Tag:
    def choice(name: str, options: Iterable[str]) -> Tag:
        chosen = view.query.get(name, "").lower()
        items = (
            tags.option(
                option or "any",
                value=option,
                **({"selected": ""} if option.lower() == chosen else {}),
            )
            for option in ("", *options)
        )
        return tags.label(f"{name.title()} ", tags.select(*items, name=name))

    def field(name: str, hint: str) -> Tag:
        value = printable(view.query.get(name, ""))
        return tags.label(f"{name.title()} ", tags.input(name=name, value=value, placeholder=hint))

    failed = tags.input(type="checkbox", name="failed")
    return tags.form(
        field("id", "first digits, or contact"),
        field("name", "any part"),
        field("identity", "any part"),
        choice("state", _STATES),
        choice("service", (service["name"] for service in services)),
        tags.label(failed(checked="") if view.job_filter.failed else failed, " Failed only"),
        tags.input(type="hidden", name="view", value="jobs"),
        tags.input(type="hidden", name="refresh", value="0"),
        tags.button("Filter"),
        class_="controls",
    )


def _matches(view: View, listing: JobListing) -> Tag:
    if listing.error:
        return tags.p(text(listing.error), id="matches")
    summary = {0: "No jobs match.", 1: "1 job matches."}.get(
        listing.matches, f"{listing.matches:,} jobs match."
    )
    if 0 < len(listing.jobs) < listing.matches:
        summary += f" These are {listing.skipped + 1:,} to {listing.skipped + len(listing.jobs):,}."
    return tags.p(tags.span(summary, id="matches"), " ", _page_links(view, listing))


def _page_links(view: View, listing: JobListing) -> list[object]:
    newest = "" if listing.newer else None
    cursors = {"Newest": newest, "Newer": listing.newer, "Older": listing.older}
    return [
        [tags.a(label, href=view.address(view="jobs", before=cursor)), " "]
        for label, cursor in cursors.items()
        if cursor is not None
    ]


def _jobs(jobs: list[Json]) -> Tag:
    rows = (
        [
            markup.job_link(job["id"], job["id"]),
            markup.state_badge(job),
            *(text(job[name]) for name in ("name", "identity", "service")),
            markup.timestamp(job["accepted"]),
            _note(job),
        ]
        for job in jobs
    )
    return table("jobs", ["Id", "State", "Name", "Identity", "Service", "Accepted", "Note"], rows)


def _note(job: Json) -> list[Tag]:
    """Return the last cell of a job's row: its reason, and its staging or its progress."""
    reason = reason_of(job)
    lines = [tags.div(text(format_urls(reason)))] if reason else []
    if moved := staging_progress(job):
        lines.append(tags.div(format_moved(moved)))
    elif job["progress"] and job["state"] in ("ACTIVE", "SUSPENDED"):
        progress = " ".join(map("=".join, job["progress"].items()))
        lines.append(tags.div(text(progress), " ", markup.progress_date(job)))
    return lines
