"""The status page of one job. It tells what `gramway admin job` does."""

from datetime import datetime

from twisted.web.template import Tag, tags

from gass.relay import shown
from gatekeeper.admin.facts import ABOUT_A_JOB, AUDIT_COLUMNS, audit_runs, reason_of
from gatekeeper.faces.monitor import markup
from gatekeeper.faces.monitor.markup import pairs, table, text, timestamp
from gatekeeper.faces.monitor.view import View
from gram.job_json import Json
from gram.moved import Moved, in_words
from gram.states import State
from rsl.errors import printable

_AUDIT_ROWS = 100


def job(contact: str, view: View, facts: Json, now: float) -> Tag:
    has_ended = State[facts["state"]].is_final
    progress = [
        tags.h2("Progress ", markup.progress_date(facts)),
        pairs("progress", facts["progress"]),
    ]
    return markup.document(
        contact,
        markup.dateline(view, now, can_change=not has_ended),
        tags.h2(f"Job {facts['id']} ", markup.state_badge(facts)),
        _details(facts),
        progress if facts["progress"] else [],
        _subjobs(facts["subjobs"]) if facts["subjobs"] else [],
        tags.h2("Timeline"),
        _timeline(facts["history"], None if has_ended else now),
        tags.h2("Requests, in the audit log"),
        _audit(facts),
        refresh_seconds=0 if has_ended else view.refresh_seconds,
    )


def missing(contact: str, cause: str) -> Tag:
    return markup.document(contact, tags.p("The job was not found: ", text(cause)))


def _details(facts: Json) -> Tag:
    details = {
        "reason": shown(reason_of(facts)),
        "exit_code": facts["exit_code"],
        "command": shown(facts["command"]),
        **{name: facts[name] for name in ABOUT_A_JOB},
        "directory": facts["results"]["directory"],
        "results_waiting": ", ".join(facts["results"]["waiting"]),
        "held_before": facts["held_before"],
        **{
            name: facts[name] and in_words(Moved.of(facts[name]))
            for name in ("staged_in", "staged_out")
        },
        "scheduler's_id": facts["scheduler_id"],
        **{name: f"{amount:,.1f}" for name, amount in facts["usage"].items()},
    }
    lines = facts["request"].strip().replace("\r\n", "\n").expandtabs().split("\n")
    details["request"] = tags.pre("\n".join(map(printable, lines)))
    return pairs("details", {name.replace("_", " "): each for name, each in details.items()})


def _subjobs(subjobs: list[Json]) -> list[Tag]:
    rows = ([text(each["label"]), markup.job_link(each["job"], each["job"])] for each in subjobs)
    return [tags.h2("Subjobs"), table("subjobs", ["Label", "Job"], rows)]


def _timeline(history: list[Json], now: float | None) -> Tag:
    """`now` is None if the job has ended."""
    times = [datetime.fromisoformat(each["time"]).timestamp() for each in history]
    ends = [*times[1:], now or times[-1]]
    whole = max(ends[-1] - times[0], 1e-3)
    rows = (
        [
            markup.badge(step["state"]),
            timestamp(step["time"]),
            f"{end - start:,.1f} s",
            tags.meter(value=f"{(end - start) / whole:.3f}"),
        ]
        for step, start, end in zip(history, times, ends, strict=True)
    )
    return table("timeline", ["State", "From", "For", "Share"], rows)


def _audit(facts: Json) -> list[Tag]:
    if not (runs := list(audit_runs(facts))):
        return [tags.p(text(facts["audit_error"] or "The current log has none."))]
    rows = (
        [
            *(
                timestamp(first[name]) if name == "time" else text(first[name])
                for name in AUDIT_COLUMNS
            ),
            f"{more:,}" if more else "",
        ]
        for first, more in runs[-_AUDIT_ROWS:]
    )
    parts = [table("audit", [*map(str.title, AUDIT_COLUMNS), "Repeats"], rows)]
    if len(runs) > _AUDIT_ROWS:
        parts.append(tags.p(f"These are the last {_AUDIT_ROWS}; gramway admin job prints all."))
    return parts
