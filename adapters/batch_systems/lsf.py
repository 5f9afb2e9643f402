"""The adapter for IBM Spectrum LSF. The states are those of bjobs(1)."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from datetime import timedelta
from typing import ClassVar

from adapters import base
from adapters.base import BatchJob, BatchSystemAdapter, Phase, Sighting, unparsable
from adapters.commands import Command, Reply, VariableFilter
from adapters.errors import Unsupported
from adapters.units import flags, megabytes_in, minutes, usage_in
from gram.queues import ComputeNode, Queue

_PHASES = {
    **dict.fromkeys(["PEND", "PROV", "WAIT", "PSUSP"], Phase.PENDING),
    "RUN": Phase.RUNNING,
    **dict.fromkeys(["USUSP", "SSUSP"], Phase.SUSPENDED),
    **dict.fromkeys(["DONE", "PDONE", "PERR", "EXIT"], Phase.ENDED),
    "ZOMBI": Phase.FAILED,  # killed while its host was unreachable
    "UNKWN": Phase.UNCHANGED,
}
_LIMITS = {
    "TERM_RUNLIMIT": base.OVER_WALL_TIME,
    "TERM_CPULIMIT": base.OVER_CPU_TIME,
    "TERM_MEMLIMIT": base.OVER_MEMORY,
}
_MAIL_FLAGS = {"execution": "-B", "termination": "-N"}
_NO_JOBS = re.compile(r"No (\w+ )?job found")
_FIELDS = "jobid stat run_time cpu_used max_mem exit_reason pend_reason job_description job_name"
# With "task", the request states its own unit, such as MB/task. That needs LSF 10.1.0.9.
_COUNTED_PER = {
    "reserve_memory_per": ("task", "host", "slot", "job"),
    "limit_memory_per": ("slot", "job"),
}


class Lsf(BatchSystemAdapter):
    title = "LSF"
    honours = base.COMMON | {"min_disk", "gpu_type"}
    default_options: ClassVar = {name: choices[0] for name, choices in _COUNTED_PER.items()}
    directive_prefix = "#BSUB"
    id_variable = "LSB_JOBID"
    busy = "Please wait|LSF is down|threshold reached|Failed in an LSF library call"
    _option_choices = _COUNTED_PER
    _unwanted_variables = VariableFilter(("LSB_BJOBS_",))
    _licenses_are_resources = _chains_jobs = True
    _max_array_size, _no_room = 1000, "[Jj]ob array index too large|threshold reached"
    _pack_number = '"$LSB_JOBINDEX"'
    _batch_system, _submit_folder_variable = "lsf", "LS_SUBCWD"
    _order_commands: ClassVar = {
        **dict.fromkeys(["hold", "suspend"], "bstop"),
        **dict.fromkeys(["release", "resume"], "bresume"),
    }

    def check(self, job: BatchJob) -> None:
        if job.priority < 0:
            raise Unsupported("priority", "must be 1 or more on LSF (default: half the maximum)")
        if job.host_count and math.ceil(job.count / _per_host(job)) != job.host_count:
            raise Unsupported("host_count", "must divide count on LSF; make count a multiple of it")
        if len(job.email_on & {"termination", "abort"}) == 1:
            detail = "and email_on_termination are one option in LSF; give both or neither"
            raise Unsupported("email_on_abort", detail)

    def submit_command(self, job: BatchJob) -> Command:
        reserved = {**self._reservations(job), **job.licenses}
        rusage = ":".join(f"{name}={value}" for name, value in reserved.items() if value)
        span = "span[hosts=1]" if job.host_count == 1 else f"span[ptile={_per_host(job)}]"
        needs = [span if job.host_count else "", f"rusage[{rusage}]" if rusage else ""]
        start = job.start_time and job.start_time + timedelta(seconds=-job.start_time.second % 60)
        options = {
            "-J": (job.name or job.tag) + (_array_suffix(job) if job._is_native_array else ""),
            "-Jd": job.tag,
            "-env": "all" if job._keeps_environment else "none",
            "-w": " && ".join(f"ended({job_id})" for job_id in job._after),
            "-o": "/dev/null",
            "-n": job.count,
            "-R": " ".join(filter(None, needs)),
            "-q": job.queue,
            "-P": job.project,
            "-U": job.reservation,
            "-W": job.wall_seconds and minutes(job.wall_seconds),
            "-c": job.cpu_seconds and minutes(job.cpu_seconds * job.count),
            "-M": self._memory_limit(job),
            "-gpu": job.gpus
            and f"num={job.gpus}" + (f":gmodel={job.gpu_type}" if job.gpu_type else ""),
            "-sp": job.priority,
            "-b": start and f"{start:%Y:%m:%d:%H:%M}",
            "-u": job.email_address,
        }
        mail = [flag for event, flag in _MAIL_FLAGS.items() if event in job.email_on]
        words = ["bsub", *job._passed_words, *flags(options), *mail, "-r" if job.requeue else "-rn"]
        return Command(words, job.script, job._time_zone)

    def _reservations(self, job: BatchJob) -> dict[str, object]:
        """Return the amounts to reserve, with units, since the default unit varies by cluster."""
        per = self.options["reserve_memory_per"]
        slots = {"host": _per_host(job), "job": job.count}.get(per, 1)
        per_task, per_host = ("/task", "/host") if per == "task" else ("", "")
        return {
            "mem": job.min_megabytes and f"{job.min_megabytes * slots}MB{per_task}",
            "tmp": job.disk_megabytes and f"{job.disk_megabytes}MB{per_host}",
        }

    def _memory_limit(self, job: BatchJob) -> str | None:
        """Return the value for -M. A job's only process may use the memory of all its slots."""
        slots = job.count if self.options["limit_memory_per"] == "job" or job.processes == 1 else 1
        return f"{job.max_megabytes * slots}MB" if job.max_megabytes else None

    def submitted_id(self, reply: Reply) -> str | None:
        match = re.search(r"Job <(\d+)> is submitted", reply.stdout)
        return match[1] if match else None

    def dry_run(self, job: BatchJob) -> None:
        """Check that the queue exists, since bsub has no way to test a job."""
        self.run("bqueues", *filter(None, [job.queue]))

    def launcher(self, job: BatchJob) -> str:
        return '"${LSF_BINDIR:+$LSF_BINDIR/}blaunch" "$@"'

    def poll(self, ids: Collection[str]) -> Mapping[str, Sighting]:
        return self._sightings(ids)

    def _look_up_by_id(self, ids: Collection[str]) -> Mapping[str, Sighting]:
        return self._sightings(ids, *ids)

    def _sightings(self, ids: Collection[str], *filters: str) -> dict[str, Sighting]:
        return base.by_job(
            (job_id, replace(self._to_sighting(*fields), tag=f"{description} {name}"))
            for job_id, *fields, description, name in self._rows(_FIELDS, *filters)
            if job_id in ids
        )

    def _to_sighting(
        self, state: str, wall: str, cpu: str, peak: str, end: str, wait: str
    ) -> Sighting:
        sighting = self._sighting(_PHASES, state)
        if sighting.phase is Phase.PENDING:
            return replace(sighting, reason=base.HELD if state == "PSUSP" else wait.strip("; "))
        if not sighting.phase._is_over:
            return sighting
        # The reason stays when a job is requeued, even if its next run succeeds.
        termination = _parse_termination(end) if state in ("EXIT", "ZOMBI") else None
        return replace(termination or sighting, usage=usage_in(wall, cpu, megabytes_in(peak)))

    def find(self, job: BatchJob) -> str | None:
        rows = self._rows("jobid job_description", "-J", job.name or job.tag)
        return next((job_id for job_id, description in rows if description == job.tag), None)

    def _rows(self, fields: str, *filters: str) -> list[list[str]]:
        """List the account's jobs, with those that ended within the site's CLEAN_PERIOD."""
        reply = self.run("bjobs", "-a", "-o", f"{fields} delimiter='^'", *filters, check=False)
        output = reply.stdout + reply.stderr
        has_unknown_jobs = bool(filters) and "is not found" in output
        heading = re.search(r"^JOBID\^.*\n", reply.stdout, re.MULTILINE)
        if not heading and (has_unknown_jobs or _NO_JOBS.search(output)):
            return []
        if not heading or (reply.status and not has_unknown_jobs):
            raise base.failed_query("bjobs", reply)
        width = len(fields.split())
        rows = (line.split("^", width - 1) for line in reply.stdout[heading.end() :].splitlines())
        return [["" if cell == "-" else cell for cell in row] for row in rows if len(row) == width]

    def history(self, job_id: str) -> Sighting | None:
        text = re.sub(r"\n {21}", "", self.run("bhist", "-l", job_id, check=False).stdout)
        records = re.split(r"(?m)^(?=Job <\d+>,)", text)
        record = next(filter(self._jobs_in_call[job_id].is_tagged_in, records), "")
        last_run = re.split(r": (?:Dispatched|Starting)", record)[-1]
        reasons = re.findall(r"Completed <exit>; (TERM_[^;]*)", last_run)
        has_exited = re.search(": (Done successfully|Exited with exit code)", last_run)
        termination = _parse_termination(reasons[-1]) if reasons else None
        return termination or (Sighting(Phase.ENDED) if has_exited else None)

    def describe(self) -> list[Queue]:
        """Return the open queues, and count all of the hosts for each."""
        memories = {row["HOST_NAME"]: megabytes_in(row["maxmem"]) for row in self._table("lshosts")}
        nodes = [
            ComputeNode(
                int(row["MAX"]), int(row["MAX"]) - int(row["NJOBS"]), memories.get(row["HOST_NAME"])
            )
            for row in self._table("bhosts")
            if row["MAX"].isdigit()
            and row["STATUS"] in ("ok", "closed_Full", "closed_Busy", "closed_Excl")
        ]
        _, *parts = re.split(r"(?m)^QUEUE: (\S+)", self.run("bqueues", "-l").stdout)
        details = dict(zip(parts[::2], parts[1::2], strict=True))
        queues = []
        for row in (row for row in self._table("bqueues") if row["STATUS"].startswith("Open")):
            name = row["QUEUE_NAME"]
            text = details.get(name, "").split("DEFAULT LIMITS")
            hard = text[0] if len(text) == 1 else text[1].partition("MAXIMUM LIMITS")[2]
            limit = re.search(r"^ *RUNLIMIT *\n *(\d+)[\d.]* min", hard, re.MULTILINE)
            queue = Queue._of(nodes, name=name, waiting_jobs=int(row["PEND"]))
            is_default = "This is the default queue" in text[0]
            max_minutes = int(limit[1]) if limit else None
            queues.append(replace(queue, is_default=is_default, max_wall_time=max_minutes))
        return queues

    def _table(self, program: str) -> list[dict[str, str]]:
        heading, *rows = map(str.split, self.run(program, "-w").stdout.strip().split("\n"))
        if heading[:1] not in (["HOST_NAME"], ["QUEUE_NAME"]):
            raise unparsable(program, " ".join(heading))
        return [dict(zip(heading, row, strict=False)) for row in rows if len(row) > 5]

    def cancel(self, job_id: str) -> None:
        reply = self.run("bkill", job_id, check=False)
        if reply.status and not re.search("already finished|No matching job", reply.complaint):
            self._fail(reply, "bkill")

    def prioritize(self, job_id: str, priority: int) -> None:
        self.run("bmod", *(["-sp", str(priority)] if priority else ["-spn"]), job_id)


def _array_suffix(job: BatchJob) -> str:
    return f"[1-{job._packs}]" + (f"%{job._packs_at_once}" if job._packs_at_once else "")


def _per_host(job: BatchJob) -> int:
    return math.ceil(job.count / (job.host_count or 1))


def _parse_termination(text: str) -> Sighting | None:
    """Return the sighting for a TERM_ reason in `text`, if LSF has stopped the run."""
    if not (match := re.search(r"TERM_\w+", text)):
        return None
    if match[0].startswith("TERM_REQUEUE"):
        return Sighting(Phase.GONE)  # the job comes back, or its exit record decides
    is_cancelled = match[0].endswith(("_OWNER", "_ADMIN"))
    return Sighting(Phase.FAILED, _LIMITS.get(match[0], text), is_cancelled=is_cancelled)
