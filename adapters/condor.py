"""HTCondor, on a pool that shares the jobs' folders.

Each process of a job is an HTCondor job of its own in one cluster, so they may run at different
times. With `host_count` or MPI they are one job of the parallel universe.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from adapters import base
from adapters.base import Adapter, BatchJob, Phase, Sighting, rubbish
from adapters.commands import Command, Reply
from adapters.errors import Refused, Unsupported
from gram.queues import Node, Queue
from gram.resources import JobType
from gram.usage import Usage

# By JobStatus, of which 3 is "being removed" and 6 "sending output".
_PHASES = {
    "1": Phase.PENDING,
    "2": Phase.RUNNING,
    "3": Phase.UNCHANGED,
    "4": Phase.ENDED,
    "5": Phase.STUCK,  # HTCondor turns every error into a hold
    "6": Phase.RUNNING,
    "7": Phase.SUSPENDED,
}
_HOLDS_BY_PEOPLE = (1, 15)
# Of a cluster's jobs, that which is first here speaks for all.
_PRECEDENCE = [Phase.STUCK, Phase.RUNNING, Phase.SUSPENDED, Phase.UNCHANGED, Phase.PENDING]
_NOTIFICATIONS = {
    frozenset[str](): "Never",
    frozenset({"abort"}): "Error",
    frozenset({"termination"}): "Complete",
    frozenset({"termination", "abort"}): "Always",
}
_RUN_TIME = "time() - JobCurrentStartDate - (CumulativeSuspensionTime ?: 0)"


class Condor(Adapter):
    title = "HTCondor"
    honours = frozenset(
        {*base.CLASSIC, *base.MAIL, "name", "priority", "gpus", "min_disk", "licenses"}
        | {"start_time", "requeue", JobType.CONDOR}
    ) - {"queue", "email_on_execution"}
    enforces = ("max_wall_time", "max_memory")
    directive_prefix = ""  # they go into the submit description
    id_variable = "CONDOR_CLUSTER"
    busy = "MAX_JOBS_(SUBMITTED|PER_OWNER)|Can't find address|Failed to fetch ads|SECMAN"
    _tells_kills_apart = True
    _has_one_memory_figure = True

    def check(self, job: BatchJob) -> None:
        if job.count % (job.host_count or 1):
            raise Unsupported("host_count", "must divide count on HTCondor; make count a multiple")

    def submit_command(self, job: BatchJob) -> Command:
        if self.user == "root":
            raise Refused(
                "it runs root's jobs under another account, which cannot enter their folders; "
                "serve the site from an ordinary account, or make it a shared one"
            )
        return Command(["condor_submit", "-terse", "-"], self._description(job))

    def submitted_id(self, reply: Reply) -> str | None:
        return found[1] if (found := re.search(r"^(\d+)\.0 - ", reply.stdout, re.M)) else None

    def dry_run(self, job: BatchJob) -> None:
        self.poll([])
        self.run("condor_submit", "-dry-run", "/dev/null", "-", stdin=self._description(job))

    def _description(self, job: BatchJob) -> str:
        slots = _slots(job)
        cpus, megabytes = job.count // slots, job.max_megabytes or job.min_megabytes
        start = job.start_time and math.ceil(job.start_time.timestamp())
        wall = job.wall_seconds and math.ceil(job.wall_seconds)
        is_late = f"(JobStatus == 2 && {_RUN_TIME} > {wall})"
        commands = {
            "universe": "parallel" if _is_parallel(job) else "vanilla",
            "machine_count": _is_parallel(job) and slots,
            "+ParallelShutdownPolicy": _is_parallel(job)
            and self._starts_each_process(job)
            and '"WAIT_FOR_ALL"',
            "executable": "/bin/sh",
            "arguments": f'"{_quoted(str(job.script))} $(Process)"',
            "environment": '"CONDOR_CLUSTER=$(Cluster) PATH=/usr/local/bin:/usr/bin:/bin"',
            "initialdir": "/",
            "transfer_executable": "false",
            "should_transfer_files": "NO",
            "+GramwayTag": f'"{job.tag}"',
            "batch_name": job.name or job.tag,
            "request_cpus": cpus,
            "request_memory": megabytes and f"{megabytes * cpus}M",
            "request_gpus": job.gpus,
            "request_disk": job.disk_megabytes and f"{job.disk_megabytes}M",
            "concurrency_limits": job.asked().get("licenses"),
            "accounting_group": job.project,
            "priority": job.priority,
            # deferral_time would have it wait on a slot, and look as though it ran.
            "requirements": start and f"($(requirements:true)) && time() >= {start}",
            "periodic_hold": wall and f"{is_late} || ($(periodic_hold:false))",
            "periodic_hold_reason": wall
            and f'{is_late} ? "{base.OVER_WALL_TIME}" : ($(periodic_hold_reason:undefined))',
            "notification": _NOTIFICATIONS[job.email_on],
            "notify_user": job.email_address,
        }
        ours = [f"{name} = {value}" for name, value in commands.items() if value]
        # Later lines win, so the site's are defaults; its conditions are kept through $(...).
        return "\n".join([*job.directives, *ours, f"queue {1 if _is_parallel(job) else slots}\n"])

    def _starts_each_process(self, job: BatchJob) -> bool:
        return job.processes > 1 and job.job_type is not JobType.MPI

    def _script_body(self, job: BatchJob, start: str, logged: str) -> str:
        # HTCondor's SIGTERM reaches only this shell, which must pass it on.
        lines = ["trap 'trap \"\" TERM; kill -TERM 0' TERM"]
        if self._starts_each_process(job):
            each = job.count // _slots(job)
            ranks = (f"$((${{_CONDOR_PROCNO:-$1}} * {each} + {number}))" for number in range(each))
            lines += [f"{start} {rank} {logged} &" for rank in ranks]
        else:  # the other nodes of a parallel job are ended with the first
            lines += ['[ "${_CONDOR_PROCNO:-0}" = 0 ] || exec sleep 999999999'] * _is_parallel(job)
            lines.append(f"{start} {logged} &")
        return "\n".join([*lines, "until wait; do :; done"])

    def poll(self, ids: Collection[str]) -> Mapping[str, Sighting]:
        wanted = "ClusterId,JobStatus,HoldReasonCode,HoldReason,LastRejMatchReason"
        clusters = defaultdict(list)
        for ad in self._ads("condor_q", "-constraint", "GramwayTag =!= undefined", wanted=wanted):
            clusters[str(ad.get("ClusterId"))].append(self._judged(ad))
        order = [*_PRECEDENCE, Phase.ENDED].index
        return {
            each: min(clusters[each], key=lambda seen: order(seen.phase))
            for each in ids
            if each in clusters
        }

    def _judged(self, ad: Mapping[str, Any]) -> Sighting:
        seen = self._sighting(_PHASES, str(ad.get("JobStatus")))
        if seen.phase is Phase.STUCK:
            is_wanted = ad.get("HoldReasonCode") in _HOLDS_BY_PEOPLE
            return Sighting(Phase.PENDING if is_wanted else Phase.STUCK, ad.get("HoldReason", ""))
        is_idle = seen.phase is Phase.PENDING
        return Sighting(seen.phase, ad.get("LastRejMatchReason", "").strip() if is_idle else "")

    def find(self, job: BatchJob) -> str | None:
        ads = self._ads("condor_q", "-constraint", f'GramwayTag == "{job.tag}"', wanted="ClusterId")
        return str(ads[0]["ClusterId"]) if ads else None

    def history(self, job_id: str) -> Sighting | None:
        wanted = "JobStatus,RemoveReason,ResidentSetSize"
        if not (ads := self._ads("condor_history", job_id, "-limit", "1", wanted=wanted)):
            return None
        usage = Usage(peak_megabytes=ads[0].get("ResidentSetSize", 0) / 1024)
        if ads[0].get("JobStatus") == 3:
            return Sighting(Phase.FAILED, f"it was removed {ads[0].get('RemoveReason', '')}", usage)
        return Sighting(Phase.ENDED, usage=usage)

    def describe(self) -> list[Queue]:
        """A slot of ours is a CPU. Of a slot that is carved up, each piece has an ad."""
        wanted = "Machine,State,Cpus,Memory,TotalSlotMemory,Arch,OpSys"
        machines = defaultdict(list)
        for ad in self._ads("condor_status", wanted=wanted):
            if ad.get("State") not in ("Owner", "Drained"):
                machines[ad.get("Machine")].append(ad)
        nodes = (
            Node(
                sum(ad["Cpus"] for ad in ads),
                sum(ad["Cpus"] for ad in ads if ad.get("State") == "Unclaimed"),
                max(ad.get("TotalSlotMemory", ad["Memory"]) for ad in ads),
                *(ads[0].get(name, "") for name in ("Arch", "OpSys")),
            )
            for ads in machines.values()
        )
        idle = self._ads("condor_q", "-allusers", "-constraint", "JobStatus == 1", wanted="ProcId")
        return [Queue._of(nodes, waiting_jobs=len(idle))]

    def _ads(self, *words: str, wanted: str) -> list[dict[str, Any]]:
        text = self.run(*words, "-json", "-attributes", wanted).stdout
        try:
            return list(map(dict, json.loads(text.strip() or "[]")))
        except (ValueError, TypeError):
            raise rubbish(words[0], text) from None

    def cancel(self, job_id: str) -> None:
        self.run("condor_rm", job_id)

    def hold(self, job_id: str) -> None:
        self._act("condor_hold", job_id, on_status=1)  # it would kill a job that is running

    def release(self, job_id: str) -> None:
        self._act("condor_release", job_id, on_status=5)

    def suspend(self, job_id: str) -> None:
        self._act("condor_suspend", job_id, on_status=2)

    def resume(self, job_id: str) -> None:
        self._act("condor_continue", job_id, on_status=7)

    def _act(self, program: str, job_id: str, on_status: int) -> None:
        constraint = f"ClusterId == {int(job_id)} && JobStatus == {on_status}"
        reply = self.run(program, "-constraint", constraint, check=False)
        if reply.status and "Couldn't find" not in reply.complaint:
            self._fail(reply, program)

    def prioritize(self, job_id: str, priority: int) -> None:
        self.run("condor_prio", "-p", str(priority), job_id)


def _is_parallel(job: BatchJob) -> bool:
    return _slots(job) > 1 and (bool(job.host_count) or job.job_type is JobType.MPI)


def _slots(job: BatchJob) -> int:
    return job.host_count or job.processes


def _quoted(argument: str) -> str:
    if not argument.isprintable():
        raise Refused("it cannot be given the job's folder, whose name has a control character")
    escaped = argument.replace("'", "''").replace('"', '""').replace("$", "$(DOLLAR)")
    return f"'{escaped}'"
