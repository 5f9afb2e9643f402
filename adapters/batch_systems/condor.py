"""The adapter for an HTCondor pool that shares the jobs' folders.

Each process of a job is a separate HTCondor job in one cluster, so the processes may run at
different times. With `host_count` or MPI they are one job in the parallel universe.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from adapters import base, signals
from adapters.base import BatchJob, BatchSystemAdapter, Phase, Sighting, unparsable
from adapters.commands import Command, Reply
from adapters.errors import NotInstalled, Refused, Unsupported
from adapters.units import batches, fewest_hosts, share
from gram.queues import ComputeNode, Queue
from gram.resources import JobType
from gram.usage import Usage
from rsl.errors import is_plain_text

# The phase of an unfinished process, by JobStatus. 3 is "being removed", 6 is "sending output".
_PHASES = {
    "1": Phase.PENDING,
    "2": Phase.RUNNING,
    "3": Phase.UNCHANGED,
    "5": Phase.STUCK,  # HTCondor turns every error into a hold
    "6": Phase.RUNNING,
    "7": Phase.SUSPENDED,
}
_UNSUPPORTED = {"queue", "reservation", "email_on_execution"}  # of the common attributes
_MANUAL_HOLD_CODES = (1, 15)
# A cluster's phase is the first in this list that any of its processes has.
_PRECEDENCE = [
    *(Phase.STUCK, Phase.RUNNING, Phase.SUSPENDED, Phase.UNCHANGED, Phase.PENDING),
    *(Phase.FAILED, Phase.GONE, Phase.ENDED),
]
_NOTIFICATIONS = {
    frozenset[str](): "Never",
    frozenset({"abort"}): "Error",
    frozenset({"termination"}): "Complete",
    frozenset({"termination", "abort"}): "Always",
}
# For each order, its command and the JobStatus of the processes to which it applies.
_ORDERS = {
    "hold": ("condor_hold", 1),  # a hold would kill a running process
    "release": ("condor_release", 5),
    "suspend": ("condor_suspend", 2),
    "resume": ("condor_continue", 7),
}
_RUN_TIME = "time() - JobCurrentStartDate - (CumulativeSuspensionTime ?: 0)"
# The shadow of a parallel job, which applies its limits, never sets its JobStatus to 2.
_IS_RUNNING = "(JobStatus == 2 || (JobStatus == 1 && CurrentHosts > 0))"
# HTCondor stores this text with queued jobs, and polls compare it exactly, so it must not change.
_WALL_TIME_HOLD = "it reached its limit of wall time; raise max_wall_time or max_time"
# HTCondor may requeue a parallel job that its shadow has held, but it keeps the hold's reason.
_WAS_OVER_TIME = f'HoldReason =?= "{_WALL_TIME_HOLD}"'
# These would change what runs, or hide the job from its polls. They are without underscores.
_RESERVED_COMMANDS = (
    "queue|if|elif|else|endif|include|use|error|warning|(job)?universe|executable|cmd|arguments|args"
    "|env(ironment)?|initialdir|iwd|(should)?transfer.*|gramway.*|cluster(id)?|proc(id|ess)|dollar"
)
_PARALLEL_UNIVERSE = 11
_LONGEST_HOLD_SECONDS = 86400  # a held job is kept if a pool's rule releases it within this time
_OUTCOME_ATTRIBUTES = (
    "ProcId,TotalSubmitProcs,JobStatus,JobFinishedHookDone,HoldReason,RemoveReason,"
    "ExitBySignal,ExitSignal"
)
_FINAL_ATTRIBUTES = f"{_OUTCOME_ATTRIBUTES},ResidentSetSize"
_POLL_ATTRIBUTES = (
    f"{_OUTCOME_ATTRIBUTES},ClusterId,GramwayTag,GramwayArray,"
    "HoldReasonCode,LastRejMatchReason,PeriodicRelease"
)


class Condor(BatchSystemAdapter):
    title = "HTCondor"
    honours = (
        base.COMMON.union({"min_disk", "cpus", "condor_submit", JobType.CONDOR}) - _UNSUPPORTED
    )
    directive_prefix = ""  # the directives go into the submit description
    id_variable = "CONDOR_CLUSTER"
    busy = "MAX_JOBS_(SUBMITTED|PER_OWNER)|Can't find address|Failed to fetch ads|SECMAN"
    _has_one_memory_figure = True
    _max_array_size, _no_room = 10_000, "MAX_JOBS_(SUBMITTED|PER_OWNER|PER_SUBMISSION)"
    _pack_number = "$(($1 + 1))"

    def check(self, job: BatchJob) -> None:
        if job._packs and job.processes > 1:
            raise Unsupported("count", "cannot be above 1 in an array on HTCondor; use cpus")
        for name, _ in job._submit_commands:
            if re.fullmatch(_RESERVED_COMMANDS, re.sub(r"^\+|^my\.|_", "", name.lower())):
                raise Unsupported("condor_submit", f"cannot hold {name}, which gramway sets itself")
        if job.count % (job.host_count or 1):
            raise Unsupported("host_count", "must divide count on HTCondor; make count a multiple")

    def submit_command(self, job: BatchJob) -> Command:
        if self.user == "root":
            raise Refused(
                "HTCondor runs root's jobs under another account, which cannot enter their "
                "folders; serve the site from an ordinary account, or make it a shared site"
            )
        return Command(["condor_submit", "-terse", "-"], self._description(job))

    def submitted_id(self, reply: Reply) -> str | None:
        match = re.search(r"^(\d+)\.0 - ", reply.stdout, re.MULTILINE)
        return match[1] if match else None

    def _can_never_fit(self, job: BatchJob, message: str) -> bool:
        is_user_limit = "MAX_JOBS_PER_OWNER" in message
        return is_user_limit and not self._ads("condor_q", self.user, fields="ProcId")

    def dry_run(self, job: BatchJob) -> None:
        self.poll([])
        self.run("condor_submit", "-dry-run", "/dev/null", "-", stdin=self._description(job))

    def _description(self, job: BatchJob) -> str:
        """Return the submit description that condor_submit reads."""
        slots = self._slots(job)
        cpus = math.ceil(job.count / slots)
        start = job.start_time and math.ceil(job.start_time.timestamp())
        wall = job.wall_seconds and math.ceil(job.wall_seconds)
        is_over_time = f"({_WAS_OVER_TIME} || ({_IS_RUNNING} && {_RUN_TIME} > {wall}))"
        is_parallel = self._is_parallel(job)
        waits_for_all = is_parallel and self._starts_each_process(job)
        commands = {
            "universe": "parallel" if is_parallel else "vanilla",
            "machine_count": is_parallel and slots,
            "+ParallelShutdownPolicy": waits_for_all and '"WAIT_FOR_ALL"',
            "executable": "/bin/sh",
            "arguments": f'"{_quoted(str(job.script))} $(Process)"',
            "environment": '"CONDOR_CLUSTER=$(Cluster) PATH=/usr/local/bin:/usr/bin:/bin"',
            "initialdir": "/",
            "transfer_executable": "false",
            "should_transfer_files": "NO",
            "+GramwayTag": f'"{job.tag}"',
            "+GramwayArray": job._is_native_array and "true",
            "max_materialize": job._is_native_array and job._packs_at_once,
            "batch_name": job.name or job.tag,
            "request_cpus": cpus * (job.cpus or 1),
            "request_memory": job._megabytes and f"{job._megabytes * cpus}M",
            "request_gpus": job.gpus,
            "request_disk": job.disk_megabytes and f"{job.disk_megabytes}M",
            "concurrency_limits": ",".join(
                f"{name}:{share(total, slots)}" for name, total in job.licenses.items()
            ),
            "accounting_group": job.project,
            "priority": job.priority,
            # deferral_time would make the job wait on a slot, where it would seem to run.
            "requirements": start and f"($(requirements:true)) && time() >= {start}",
            "periodic_hold": wall and f"{is_over_time} || ($(periodic_hold:false))",
            "periodic_hold_reason": wall
            and f'{is_over_time} ? "{_WALL_TIME_HOLD}" : ($(periodic_hold_reason:undefined))',
            "periodic_release": wall and f"!({_WAS_OVER_TIME}) && ($(periodic_release:false))",
            "notification": _NOTIFICATIONS[job.email_on],
            "notify_user": job.email_address,
        }
        lines = [f"{name} = {value}" for name, value in commands.items() if value]
        # Later lines win, so the site's directives are defaults. $(...) keeps their conditions.
        count = job._packs or (1 if is_parallel else slots)
        own = (f"{name} = {text.replace('$', '$(DOLLAR)')}" for name, text in job._submit_commands)
        return "\n".join([*job.directives, *own, *lines, f"queue {count}\n"])

    def _slots(self, job: BatchJob) -> int:
        """Return how many slots the job takes. GPUs are per slot, so a GPU job takes few."""
        if job.host_count or not job.gpus or job.processes == 1:
            return job.host_count or job.processes
        sizes = (cpus // (job.cpus or 1) for cpus, gpus in self._slot_sizes if gpus >= job.gpus)
        return fewest_hosts(job.count, sizes)

    @cached_property
    def _slot_sizes(self) -> list[tuple[int, int]]:
        """The CPUs and GPUs of each slot in the pool."""
        with suppress(NotInstalled):  # `gramway adapter show` must work without HTCondor
            ads = self._ads("condor_status", fields="TotalSlotCpus,TotalSlotGPUs")
            return [(int(ad.get("TotalSlotCpus", 1)), ad.get("TotalSlotGPUs", 0)) for ad in ads]
        return []

    def _is_parallel(self, job: BatchJob) -> bool:
        return (bool(job.host_count) or job.job_type is JobType.MPI) and self._slots(job) > 1

    def _starts_each_process(self, job: BatchJob) -> bool:
        return job.processes > 1 and job.job_type is not JobType.MPI

    def _script_body(self, job: BatchJob, start: str, redirects: str) -> str:
        lines, commands = [], [signals.in_background(f"{start} {redirects}")]
        if self._starts_each_process(job):
            slots = self._slots(job)
            per_slot = math.ceil(job.count / slots)
            commands = []
            for number in range(per_slot):
                rank = f"$((${{_CONDOR_PROCNO:-$1}} * {per_slot} + {number}))"
                is_on_every_slot = (slots - 1) * per_slot + number < job.count
                condition = "" if is_on_every_slot else f"[ {rank} -ge {job.count} ] || "
                commands.append(condition + signals.in_background(f"{start} {rank} {redirects}"))
        elif self._is_parallel(job):  # the other nodes only wait, and end with the first
            lines.append('[ "${_CONDOR_PROCNO:-0}" = 0 ] || exec sleep 999999999')
        return "\n".join([*lines, signals.forwarding(signals.ALL), *commands, signals.WAIT_FOR_ALL])

    def poll(self, ids: Collection[str]) -> Mapping[str, Sighting]:
        return self._sightings(ids, "-constraint", "GramwayTag =!= undefined")

    def _look_up_by_id(self, ids: Collection[str]) -> Mapping[str, Sighting]:
        return self._sightings(ids, *ids)

    def _sightings(self, ids: Collection[str], *selection: str) -> dict[str, Sighting]:
        ads = self._ads("condor_q", *selection, fields=_POLL_ATTRIBUTES)
        ads = [ad for ad in ads if str(ad.get("ClusterId")) in ids]
        stuck = [ad for ad in ads if self._to_sighting(ad).phase is Phase.STUCK]
        released = self._to_be_released(stuck)
        clusters = defaultdict(list)
        for ad in ads:
            sighting = replace(self._to_sighting(ad), tag=str(ad.get("GramwayTag", "")))
            phase = Phase.PENDING if _process_id(ad) in released else sighting.phase
            clusters[str(ad["ClusterId"])].append(replace(sighting, phase=phase))
        totals = {str(ad["ClusterId"]): ad.get("TotalSubmitProcs", 1) for ad in ads}
        arrays = {str(ad["ClusterId"]) for ad in ads if ad.get("GramwayArray")}
        jobs = {job_id: _job_sighting(clusters[job_id], totals[job_id]) for job_id in clusters}
        return jobs | base.by_job((key, one) for key in arrays for one in clusters[key])

    def _to_be_released(self, held: list[dict[str, Any]]) -> set[str]:
        """Return the ids of the held jobs that a rule of the pool will release within a day."""
        if not (held := [ad for ad in held if ad.get("HoldReason") != _WALL_TIME_HOLD]):
            return set()
        words = "condor_config_val", "-schedd", "-dump", "-expand", "SYSTEM_PERIODIC_RELEASE"
        settings = ""
        with suppress(Refused):  # a pool may hide its settings from its users
            settings = self.run(*words).stdout
        rules = set(re.findall(r"(?im)^SYSTEM_PERIODIC_RELEASE(?!_NAMES)\w* = (\S.*)", settings))
        for ad in held:
            if match := re.fullmatch(r"/Expr\((.*)\)/|True", str(ad.get("PeriodicRelease"))):
                rules.add(f"ClusterId == {ad['ClusterId']} && ({match[1] or 'true'})")
        later = f"(time() + {_LONGEST_HOLD_SECONDS})"
        rules |= {re.sub(r"(?i)\btime\(\)|\bCurrentTime\b", later, rule) for rule in rules}
        released: set[str] = set()
        for batch in batches(sorted(rules), 200):
            condition = " || ".join(f"({rule}) =?= true" for rule in batch)
            selection = "-constraint", f"JobStatus != 3 && (JobStatus != 5 || {condition})"
            ads = self._ads("condor_q", *selection, fields="ClusterId,ProcId")
            released.update(map(_process_id, ads))
        return released & set(map(_process_id, held))

    def _to_sighting(self, ad: Mapping[str, Any]) -> Sighting:
        if _has_ended(ad):
            return _failure(ad) or Sighting(Phase.ENDED)
        if ad.get("HoldReason") == _WALL_TIME_HOLD and ad.get("JobStatus") != 3:
            return Sighting(Phase.STUCK, base.OVER_WALL_TIME)
        sighting = self._sighting(_PHASES, str(ad.get("JobStatus")))
        if sighting.phase is Phase.STUCK:
            is_manual = ad.get("HoldReasonCode") in _MANUAL_HOLD_CODES
            return Sighting(Phase.PENDING if is_manual else Phase.STUCK, ad.get("HoldReason", ""))
        is_idle = sighting.phase is Phase.PENDING
        return Sighting(sighting.phase, ad.get("LastRejMatchReason", "").strip() if is_idle else "")

    def find(self, job: BatchJob) -> str | None:
        ads = self._ads("condor_q", "-constraint", f'GramwayTag == "{job.tag}"', fields="ClusterId")
        return str(ads[0]["ClusterId"]) if ads else None

    def history(self, job_id: str) -> Sighting | None:
        """Read the record of each process. The search runs backwards, and stops at `-limit`."""
        tag = f"gw-{int(self._jobs_in_call[job_id].folder.name)}-"
        selection = "-constraint", f'ClusterId == {int(job_id)} && regexp("^{tag}", GramwayTag)'
        history = partial(self._ads, "condor_history", *selection, fields=_FINAL_ATTRIBUTES)
        if not (ads := history("-limit", "1")):
            return None
        total = ads[0].get("TotalSubmitProcs", 1)
        if total > 1:
            ads = history("-limit", str(total))
        if len(ads) < total:  # a process gets its record only when it leaves the queue
            ended = filter(_has_ended, self._ads("condor_q", *selection, fields=_FINAL_ATTRIBUTES))
            ads = list({ad.get("ProcId"): ad for ad in [*ended, *ads]}.values())
        usage = Usage(peak_megabytes=max(ad.get("ResidentSetSize", 0) for ad in ads) / 1024)
        if failure := next(filter(None, map(_failure, ads)), None):
            return replace(failure, usage=usage)
        return Sighting(Phase.ENDED if len(ads) == total else Phase.UNCHANGED, usage=usage)

    def describe(self) -> list[Queue]:
        """Return one queue, with a slot for each CPU. A partitioned slot has an ad per part."""
        fields = "Machine,State,Cpus,Memory,TotalSlotMemory,Arch,OpSys"
        machines = defaultdict(list)
        for ad in self._ads("condor_status", fields=fields):
            if ad.get("State") not in ("Owner", "Drained"):
                machines[ad.get("Machine")].append(ad)
        nodes = (
            ComputeNode(
                sum(ad["Cpus"] for ad in ads),
                sum(ad["Cpus"] for ad in ads if ad.get("State") == "Unclaimed"),
                max(ad.get("TotalSlotMemory", ad["Memory"]) for ad in ads),
                *(ads[0].get(name, "") for name in ("Arch", "OpSys")),
            )
            for ads in machines.values()
        )
        idle = self._ads("condor_q", "-allusers", "-constraint", "JobStatus == 1", fields="ProcId")
        return [Queue._of(nodes, waiting_jobs=len(idle))]

    def _ads(self, *words: str, fields: str) -> list[dict[str, Any]]:
        text = self.run(*words, "-json", "-attributes", fields).stdout
        try:
            return list(map(dict, json.loads(text.strip() or "[]")))
        except (ValueError, TypeError):
            raise unparsable(words[0], text) from None

    def cancel(self, job_id: str) -> None:
        self.run("condor_rm", job_id)

    def _send_order(self, verb: str, job_id: str, *arguments: str) -> None:
        program, status = _ORDERS[verb]
        constraint = f"ClusterId == {int(job_id)} && JobStatus == {status}"
        reply = self.run(program, "-constraint", constraint, check=False)
        if reply.status and "Couldn't find" not in reply.complaint:
            self._fail(reply, program)

    def suspend(self, job_id: str) -> None:
        ads = self._ads("condor_q", job_id, fields="JobUniverse")
        if any(ad.get("JobUniverse") == _PARALLEL_UNIVERSE for ad in ads):
            raise Refused("HTCondor would evict a job with MPI or a host_count, and lose its work")
        super().suspend(job_id)

    def prioritize(self, job_id: str, priority: int) -> None:
        self.run("condor_prio", "-p", str(priority), job_id)


def _process_id(ad: Mapping[str, Any]) -> str:
    return f"{ad.get('ClusterId')}.{ad.get('ProcId')}"


def _has_ended(ad: Mapping[str, Any]) -> bool:
    """True if a listed process has completed, or has been removed and is dead."""
    # A removed process has status 3 at once, and gets JobFinishedHookDone only when it is dead.
    return ad.get("JobStatus") == 4 or (ad.get("JobStatus") == 3 and "JobFinishedHookDone" in ad)


def _job_sighting(listed: list[Sighting], total: int) -> Sighting:
    """Return the sighting of a whole job, given those of its processes that are still listed."""
    # A process that has left the list may have been removed, which only the history shows.
    unlisted = [Sighting(Phase.GONE, tag=listed[0].tag)] * (total - len(listed))
    return min(listed + unlisted, key=lambda sighting: _PRECEDENCE.index(sighting.phase))


def _failure(ad: Mapping[str, Any]) -> Sighting | None:
    if ad.get("HoldReason") == _WALL_TIME_HOLD:
        return Sighting(Phase.FAILED, base.OVER_WALL_TIME)
    if ad.get("JobStatus") == 3:
        reason = f"the job was removed {ad.get('RemoveReason', '')}"
        return Sighting(Phase.FAILED, reason, is_cancelled=True)
    if ad.get("ExitBySignal"):
        return Sighting(Phase.FAILED, f"{base.KILLED_BY_SIGNAL} {ad.get('ExitSignal')}")
    return None


def _quoted(argument: str) -> str:
    if not is_plain_text(argument):
        raise Refused("HTCondor cannot use the job's folder, whose name has a control character")
    escaped = argument.replace("'", "''").replace('"', '""').replace("$", "$(DOLLAR)")
    return f"'{escaped}'"
