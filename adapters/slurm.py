"""Slurm. The states are those of squeue(1)."""

import re
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import ClassVar

from adapters import base
from adapters.base import Adapter, BatchJob, Phase, Sighting, rubbish
from adapters.commands import Command, Reply
from adapters.errors import Unsupported
from adapters.units import megabytes_in, minutes, seconds_in, whole_minutes_in
from gram.queues import Node, Queue
from gram.usage import Usage

_ENDED_BY_SLURM = {
    "TIMEOUT": base.OVER_WALL_TIME,
    "OUT_OF_MEMORY": base.OVER_MEMORY,
    "CANCELLED": "someone cancelled it there",
    "PREEMPTED": "it was preempted; add (requeue=yes) if it can start again",
    "NODE_FAIL": "a node failed; submit it again",
    "BOOT_FAIL": "a node would not boot; submit it again",
    "DEADLINE": "it could not end by its deadline",
    "REVOKED": "another cluster has taken it",
}
_WAITING = "PENDING CONFIGURING REQUEUED REQUEUE_FED REQUEUE_HOLD RESV_DEL_HOLD SPECIAL_EXIT"
_PHASES = {
    **dict.fromkeys(_WAITING.split(), Phase.PENDING),
    **dict.fromkeys(["RUNNING", "COMPLETING", "RESIZING", "SIGNALING", "STAGE_OUT"], Phase.RUNNING),
    **dict.fromkeys(["SUSPENDED", "STOPPED"], Phase.SUSPENDED),
    **dict.fromkeys(["COMPLETED", "FAILED"], Phase.ENDED),  # FAILED is any exit status but 0
    **dict.fromkeys(_ENDED_BY_SLURM, Phase.FAILED),
}
_OUT_OF_USE = re.compile(r"DOWN(?<!_DOWN)|DRAIN|FAIL|MAINT|FUTURE|NOT_RESPONDING|\*")
_MAIL_TYPES = {"execution": "BEGIN", "termination": "END", "abort": "FAIL"}


class Slurm(Adapter):
    title = "Slurm"
    honours = frozenset(
        {*base.CLASSIC, *base.MAIL, "name", "priority", "gpus", "min_disk", "licenses"}
        | {"reservation", "start_time", "requeue"}
    )
    enforces = ("max_wall_time", "max_memory")
    directive_prefix = "#SBATCH"
    id_variable = "SLURM_JOB_ID"
    busy = "MaxSubmit|standby mode|Zero Bytes|[Pp]rotocol authentication error|Munge"
    _ceilings: ClassVar = {"priority": 0}
    _tells_kills_apart = True
    _has_one_memory_figure = True
    _unwanted_variables = ("SBATCH_", "SQUEUE_", "SACCT_", "SCANCEL_")  # options, and filters

    def check(self, job: BatchJob) -> None:
        if job.priority > 0:
            raise Unsupported("priority", "can only be lowered on Slurm; give 0 or less")

    def submit_command(self, job: BatchJob) -> Command:
        return Command(["sbatch", "--parsable", *self._options(job)], stdin=job.script)

    def submitted_id(self, reply: Reply) -> str | None:
        found = re.findall(r"^(?:Submitted batch job )?(\d+)(?:;\S+)?\s*$", reply.stdout, re.M)
        return found[-1] if found else None

    def dry_run(self, job: BatchJob) -> None:
        script = "\n".join(["#!/bin/sh", *job.directives, "true\n"])
        self.run("sbatch", "--test-only", *self._options(job), stdin=script)

    def _options(self, job: BatchJob) -> list[str]:
        megabytes = job.max_megabytes or job.min_megabytes
        # From now, so that no time zone comes into it.
        delay = job.start_time and max(0, round(job.start_time.timestamp() - time.time() + 0.5))
        options = {
            "job-name": job.name or job.tag,
            "comment": job.tag,
            "export": "NONE",
            "output": "/dev/null",
            "ntasks": job.count,
            "nodes": job.host_count,
            "partition": job.queue,
            "account": job.project,
            "reservation": job.reservation,
            "time": job.wall_seconds and minutes(job.wall_seconds),
            "mem-per-cpu": megabytes and f"{megabytes}M",
            "gres": job.gpus and f"gpu:{job.gpus}",
            "tmp": job.disk_megabytes and f"{job.disk_megabytes}M",
            "licenses": job.asked().get("licenses"),
            "nice": -job.priority,
            "begin": delay and f"now+{delay}",
            "mail-user": job.email_address,
            "mail-type": ",".join(sorted(_MAIL_TYPES[each] for each in job.email_on)),
        }
        given = (f"--{name}={value}" for name, value in options.items() if value)
        return [*given, "--requeue" if job.requeue else "--no-requeue"]

    def launcher(self, job: BatchJob) -> str:
        return f'srun --ntasks={job.count} --kill-on-bad-exit=0 --wait=0 "$@"'

    def _script_body(self, job: BatchJob, start: str, logged: str) -> str:
        # Else `--export=NONE` would pass on to any srun in the job, which then finds no program.
        return f"unset SLURM_EXPORT_ENV\n{super()._script_body(job, start, logged)}"

    def poll(self, ids: Collection[str]) -> Mapping[str, Sighting]:
        rows = self._queue("JobID", "State", "exit_code", "Reason")
        return {row[0]: self._judged(*row[1:]) for row in rows if row[0] in ids}

    def _judged(self, state: str, wait_status: str, reason: str) -> Sighting:
        if state in _ENDED_BY_SLURM:
            return Sighting(Phase.FAILED, f"{_ENDED_BY_SLURM[state]} ({state})")
        if state == "FAILED" and reason == "BadConstraints":
            return Sighting(Phase.FAILED, f"no node has what it asks for ({reason})")
        if state == "FAILED" and wait_status.isdigit() and 0 < int(wait_status) < 128:
            return Sighting(Phase.FAILED, f"its script was killed by signal {wait_status}")
        return self._sighting(_PHASES, state, "" if reason == "None" else reason)

    def find(self, job: BatchJob) -> str | None:
        """Some jobs that sbatch refuses are listed all the same, as FAILED."""
        rows = self._queue("JobID", "State", "Comment")
        return next((row[0] for row in rows if row[1] != "FAILED" and row[2] == job.tag), None)

    def _queue(self, *columns: str) -> list[list[str]]:
        """All of the account's jobs: a list of ids is slower, and a partition can change."""
        layout = ",".join(f"{column}:|" for column in columns)
        text = self.run("squeue", "--me", "--all", "--states=all", f"--Format={layout}").stdout
        if not (heading := re.search(r"^JOBID\|.*\n", text, re.M)):
            raise rubbish("squeue", text)
        lines = text[heading.end() :].splitlines()
        rows = (line.removesuffix("|").split("|", len(columns) - 1) for line in lines)
        return [row for row in rows if len(row) == len(columns)]

    def history(self, job_id: str) -> Sighting | None:
        columns = "JobIDRaw,State,ExitCode,Elapsed,TotalCPU,MaxRSS"
        reply = self.run("sacct", "-nP", "-j", job_id, "-o", columns, check=False)
        rows = [line.split("|") for line in reply.stdout.splitlines() if line.count("|") == 5]
        if not (own := next((row for row in rows if row[0] == job_id), None)):
            return None  # or the site keeps no accounts
        _, state, exit_code, wall, cpu, _ = own
        peak = max(megabytes_in(step[5]) or 0 for step in rows)
        usage = Usage(
            wall_seconds=seconds_in(wall), cpu_seconds=seconds_in(cpu), peak_megabytes=peak
        )
        seen = self._judged(state.partition(" ")[0], exit_code.partition(":")[2], "")
        return replace(seen, usage=usage)

    def describe(self) -> list[Queue]:
        nodes = defaultdict(list)
        for each in self._shown("node", "NodeName"):
            if not _OUT_OF_USE.search(each["State"]):
                slots = int(each.get("CPUEfctv") or each["CPUTot"])
                system = each.get("Arch", ""), each.get("OS", "")
                node = Node(slots, slots - int(each["CPUAlloc"]), int(each["RealMemory"]), *system)
                for name in each.get("Partitions", "").split(","):
                    nodes[name].append(node)
        words = "squeue", "--all", "--noheader", "--states=pending", "--format=%P"
        waiting = Counter(re.split(r"[,\s]", self.run(*words).stdout))
        return [
            Queue._of(
                nodes[name := each["PartitionName"]],
                name=name,
                is_default=each["Default"] == "YES",
                waiting_jobs=waiting[name],
                max_count=int(each["TotalCPUs"]),
                max_wall_time=whole_minutes_in(each["MaxTime"]),
            )
            for each in self._shown("partition", "PartitionName")
            if each["State"] == "UP"
        ]

    def _shown(self, kind: str, key: str) -> list[dict[str, str]]:
        """The first of a name counts, since an admin's remarks come last."""
        lines = self.run("scontrol", "--oneliner", "show", kind).stdout.splitlines()
        pairs = (re.findall(r"(\w+)=(\S*)", line) for line in lines if line.startswith(key))
        return [dict(reversed(each)) for each in pairs]

    def cancel(self, job_id: str) -> None:
        self.run("scancel", job_id)

    def hold(self, job_id: str) -> None:
        self.run("scontrol", "uhold", job_id)

    def release(self, job_id: str) -> None:
        self.run("scontrol", "release", job_id)

    # `scontrol suspend` is for admins. These stop the job as well, but its clock runs on.

    def suspend(self, job_id: str) -> None:
        self._signal(job_id, "STOP")

    def resume(self, job_id: str) -> None:
        self._signal(job_id, "CONT")

    def _signal(self, job_id: str, name: str) -> None:
        """`--full` reaches the script and its children, but not the tasks of an srun."""
        self.run("scancel", f"--signal={name}", job_id)
        reply = self.run("scancel", "--full", f"--signal={name}", job_id)
        if "error" in reply.stderr:  # it exits 0 all the same
            self._fail(reply, "scancel")

    def prioritize(self, job_id: str, priority: int) -> None:
        self.run("scontrol", "update", f"JobId={job_id}", f"Nice={-priority}")
