"""The status page of one job. It shows the same details as `gramway admin job`."""

from datetime import datetime

from twisted.web.template import Tag, tags

from gass.relay import format_urls
from gatekeeper.faces.monitor import markup
from gatekeeper.faces.monitor.markup import pairs, table, text, timestamp
from gatekeeper.faces.monitor.view import View
from gatekeeper.store.admin_details import (
    AUDIT_COLUMNS,
    JOB_FIELDS,
    grouped_audit_entries,
    reason_of,
)
from gram.job_json import Json
from gram.moved import Moved, format_moved
from gram.states import State
from rsl.errors import printable

_AUDIT_ROWS = 100


def job(contact: str, view: View, details: Json, now: float) -> Tag:
    has_ended = State[details["state"]].is_final
    progress = [
        tags.h2("Progress ", markup.progress_date(details)),
        pairs("progress", details["progress"]),
    ]
    return markup.document(
        contact,
        markup.dateline(view, now, can_change=not has_ended),
        tags.h2(f"Job {details['id']} ", markup.state_badge(details)),
        _details_table(details),
        progress if details["progress"] else [],
        _subjobs(details["subjobs"]) if details["subjobs"] else [],
        tags.h2("Timeline"),
        _timeline(details["history"], None if has_ended else now),
        tags.h2("Requests, in the audit log"),
        _audit(details),
        refresh_seconds=0 if has_ended else view.refresh_seconds,
    )


def missing(contact: str, cause: str) -> Tag:
    return markup.document(contact, tags.p("The job was not found: ", text(cause)))


def _details_table(details: Json) -> Tag:
    rows = {
        "reason": format_urls(reason_of(details)),
        "exit_code": details["exit_code"],
        "command": format_urls(details["command"]),
        **{name: details[name] for name in JOB_FIELDS},
        "directory": details["results"]["directory"],
        "results_waiting": ", ".join(details["results"]["waiting"]),
        "held_before": details["held_before"],
        **{
            name: details[name] and format_moved(Moved.of(details[name]))
            for name in ("staged_in", "staged_out")
        },
        "scheduler's_id": details["scheduler_id"],
        **{name: f"{amount:,.1f}" for name, amount in details["usage"].items()},
    }
    lines = details["request"].strip().replace("\r\n", "\n").expandtabs().split("\n")
    rows["request"] = tags.pre("\n".join(map(printable, lines)))
    return pairs("details", {name.replace("_", " "): value for name, value in rows.items()})


def _subjobs(subjobs: list[Json]) -> list[Tag]:
    rows = (
        [text(subjob["label"]), markup.job_link(subjob["job"], subjob["job"])] for subjob in subjobs
    )
    return [tags.h2("Subjobs"), table("subjobs", ["Label", "Job"], rows)]


def _timeline(history: list[Json], now: float | None) -> Tag:
    """Return a table of the time that a job spent in each state. `now` is None if it has ended."""
    times = [datetime.fromisoformat(step["time"]).timestamp() for step in history]
    ends = [*times[1:], now or times[-1]]
    total = max(ends[-1] - times[0], 1e-3)
    rows = (
        [
            markup.badge(step["state"]),
            timestamp(step["time"]),
            f"{end - start:,.1f} s",
            tags.meter(value=f"{(end - start) / total:.3f}"),
        ]
        for step, start, end in zip(history, times, ends, strict=True)
    )
    return table("timeline", ["State", "From", "For", "Share"], rows)


def _audit(details: Json) -> list[Tag]:
    runs = list(grouped_audit_entries(details))
    if not runs:
        message = details["audit_error"] or "The current audit log has no request for this job."
        return [tags.p(text(message))]

    def row(entry: Json, repeats: int) -> list[object]:
        cells = ((timestamp if name == "time" else text)(entry[name]) for name in AUDIT_COLUMNS)
        return [*cells, f"{repeats:,}" if repeats else ""]

    rows = (row(first, repeats) for first, repeats in runs[-_AUDIT_ROWS:])
    parts = [table("audit", [*map(str.title, AUDIT_COLUMNS), "Repeats"], rows)]
    if len(runs) > _AUDIT_ROWS:
        parts.append(tags.p(f"These are the last {_AUDIT_ROWS}; gramway admin job prints all."))
    return parts
