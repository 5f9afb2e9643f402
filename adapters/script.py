"""The adapter for a site's own executable, which is called with a verb. See docs/adapters.md."""

import logging
import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from adapters.base import CLASSIC, Adapter, BatchJob, Phase, Sighting, unparsable
from adapters.commands import Command, Reply
from adapters.errors import Refused, Unavailable
from adapters.units import batches
from gram.queues import Queue, read_queue

log = logging.getLogger(__name__)

NO_SUCH_VERB = os.EX_USAGE
TRY_LATER = os.EX_TEMPFAIL

_PHASES = {
    **{phase.value: phase for phase in Phase},
    "held": Phase.PENDING,
    "active": Phase.RUNNING,
    "done": Phase.ENDED,
}

# Nothing is installed on a host that is reached by SSH, so each call sends the script there.
_COPY_AND_RUN = """\
file=$(mktemp "$HOME/.gramway-adapter.XXXXXX") || exit 75
cat >"$file" && chmod 700 "$file" && "$file" "$@" </dev/null
status=$?; rm -f "$file"; exit $status"""


class ScriptAdapter(Adapter):
    def __init__(self, path: Path, *, is_remote: bool) -> None:
        self._path, self._is_remote = path, is_remote

    def _supported_attributes(self) -> Collection[str]:
        return self._declared_attributes

    @cached_property
    def _declared_attributes(self) -> Collection[str]:
        with suppress(Refused):
            return self._call("honours").stdout.lower().split() or CLASSIC
        return CLASSIC

    def submit_command(self, job: BatchJob) -> Command:
        return self._command("submit", str(job.script), job=job)

    def _submit(self, job: BatchJob) -> Reply:
        return self._call("submit", str(job.script), job=job)

    def dry_run(self, job: BatchJob) -> None:
        self._call("check", job=job, is_optional=True)

    def poll(self, ids: Collection[str]) -> Mapping[str, Sighting]:
        sightings = {}
        for batch in list(batches(list(ids))) or [[]]:
            for line in filter(str.strip, self._call("poll", *batch).stdout.splitlines()):
                job_id, tag, state, reason = _poll_fields(line)
                if job_id in ids:
                    sightings[job_id] = replace(self._sighting(_PHASES, state, reason), tag=tag)
                elif state not in _PHASES:
                    raise unparsable(f"{self._path.name} poll", line)
        return sightings

    def find(self, job: BatchJob) -> str | None:
        with suppress(Refused):
            if job_id := self.submitted_id(self._call("find", job.tag, job=job)):
                return job_id
        return super().find(job)

    def describe(self) -> list[Queue]:
        reply = self._call("describe", is_optional=True)
        lines = filter(str.strip, reply.stdout.splitlines() if not reply.status else ())
        rows = ((word.partition("=") for word in line.split()) for line in lines)
        try:
            return [read_queue({name.lower(): text for name, _, text in row}) for row in rows]
        except ValueError as error:
            raise Unavailable(
                f"{self._path.name} describe printed an invalid line: {error}"
            ) from None

    def cancel(self, job_id: str) -> None:
        self._call("cancel", job_id)

    def _send_order(self, verb: str, job_id: str, *arguments: str) -> None:
        self._call(verb, job_id, *arguments)

    def _call(
        self, verb: str, *arguments: str, job: BatchJob | None = None, is_optional: bool = False
    ) -> Reply:
        """Run the script with a verb, and turn its exit status into a reply or an error."""
        name = f"{self._path.name} {verb}"
        reply = self._run(self._command(verb, *arguments, job=job))
        if reply.status == TRY_LATER:
            raise Unavailable(reply.complaint)
        if reply.status == NO_SUCH_VERB:
            if not is_optional:
                raise Refused(f"this service's adapter does not support {verb}")
        elif reply.status:
            self._fail(reply, name)
        elif reply.stderr.strip():
            log.info("%s wrote to stderr: %s", name, reply.complaint)
        return reply

    def _command(self, *words: str, job: BatchJob | None) -> Command:
        variables = {f"OPTION_{name.upper()}": value for name, value in self.options.items()}
        if job:
            variables |= {f"RSL_{name.upper()}": value for name, value in job.requested().items()}
            variables["GRAMWAY_TAG"] = job.tag
        if not self._is_remote:
            return Command([self._path, *words], environment=variables)
        text = os.fsdecode(self._path.read_bytes())
        return Command(["/bin/sh", "-c", _COPY_AND_RUN, "sh", *words], text, variables)


def _poll_fields(line: str) -> tuple[str, str | None, str, str]:
    """Split a line of the form `ID [tag=TAG] STATE [REASON]`. The state is put in lower case."""
    job_id, *rest = line.split()
    tag = rest.pop(0).removeprefix("tag=") if rest and rest[0].startswith("tag=") else None
    state, *reason = rest or [""]
    return job_id, tag, state.lower(), " ".join(reason)
