"""Grid Engine. The states are those of qstat(1), and the failures those of sge_status(5)."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import ClassVar
from xml.etree import ElementTree

from adapters import base
from adapters.base import Adapter, BatchJob, Phase, Sighting, rubbish
from adapters.commands import Command, Reply
from adapters.errors import Unsupported
from adapters.units import clock, flags, letters, megabytes_in, seconds_in, whole_minutes_in
from gram.queues import Node, Queue
from gram.usage import Usage

# A state is a set of letters, of which the first here decides.
_PHASES = {
    "d": Phase.UNCHANGED,  # being deleted
    "E": Phase.STUCK,
    **dict.fromkeys("sST", Phase.SUSPENDED),
    **dict.fromkeys("rt", Phase.RUNNING),
    **dict.fromkeys("qwh", Phase.PENDING),
}
_FAILURES = {
    "37": "it reached its limit of wall time, CPU time or memory; raise that limit",
    "100": "it was killed there, by someone or at a limit",
}
_MAIL = {"abort": "a", "execution": "b", "termination": "e", "suspend": "s"}
_MOST_EXPLAINED = 100  # `qstat -j` is heavy on the qmaster
_ENVIRONMENT = "parallel_environment"
_CPU_MARGIN_SECONDS = 3  # h_cpu kills outright, so let the warning from our own limit come first

# Slots on the first host need no qrsh, which only some parallel environments allow.
# It joins its words for a shell, so it is given a name that needs no quoting.
_LAUNCHER = """\
ln -s "$2" process
via=
while read -r host slots _; do
  while [ "$slots" -gt 0 ]; do
    ${via:+$via $host} /bin/sh process </dev/null &
    slots=$((slots - 1))
  done
  via="${SGE_BINARY_PATH:+$SGE_BINARY_PATH/}qrsh -inherit -nostdin -V -cwd"
done <"$PE_HOSTFILE"
wait"""


class GridEngine(Adapter):
    title = "Grid Engine"
    honours = frozenset(
        {*base.CLASSIC, *base.MAIL, "email_on_suspend", "name", "priority", "gpus", "licenses"}
        | {"reservation", "start_time", "requeue"}
    )
    enforces = ("max_wall_time", "max_memory")
    directive_prefix = "#$"
    id_variable = "JOB_ID"
    busy = "commlib error|unable to send message|failed receiving gdi|jobs are allowed per"
    _ceilings: ClassVar = {"priority": 0}
    _tells_kills_apart = True
    _attributes = (_ENVIRONMENT,)
    _licenses_are_resources = True

    def check(self, job: BatchJob) -> None:
        if not -1023 <= job.priority <= 0:
            raise Unsupported("priority", "can only be lowered on Grid Engine; give -1023 to 0")

    def submit_command(self, job: BatchJob) -> Command:
        # `-w e` refuses what could never run. But it takes any measured value, as mem_free, for 0.
        verified = ["-w", "n" if job.min_megabytes else "e"]
        zone = {"TZ": "UTC0"} if job.start_time else {}
        return Command(["qsub", "-terse", *verified, *self._options(job)], job.script, zone)

    def submitted_id(self, reply: Reply) -> str | None:
        found = re.findall(r"^(?:Your job )?(\d+)(?: \(.*)?\s*$", reply.stdout, re.MULTILINE)
        return found[-1] if found else None

    def dry_run(self, job: BatchJob) -> None:
        options = self._options(replace(job, min_megabytes=None))
        self.run("qsub", "-w", "v", *options, stdin="\n".join([*job.directives, "true\n"]))

    def _options(self, job: BatchJob) -> list[str]:
        resources = {
            "h_rt": job.wall_seconds and clock(job.wall_seconds),
            "h_cpu": job.cpu_seconds and clock(job.cpu_seconds + _CPU_MARGIN_SECONDS),
            "mem_free": job.min_megabytes and f"{job.min_megabytes}M",
            "h_vmem": job.max_megabytes and f"{job.max_megabytes}M",
            "gpu": job.gpus,
            **job.licenses,
        }
        options = {
            "-S": "/bin/sh",
            "-r": "y" if job.requeue else "n",
            "-o": "/dev/null",
            "-e": "/dev/null",
            "-wd": "/",
            "-N": job.name or job.tag,
            "-ac": f"gramway={job.tag}",
            "-q": job.queue,
            "-P": job.project,
            "-ar": job.reservation,
            "-p": job.priority,
            "-a": job.start_time and f"{job.start_time:%Y%m%d%H%M.%S}",
            "-m": letters(job.email_on, _MAIL),
            "-M": job.email_address,
            "-l": ",".join(f"{name}={value}" for name, value in resources.items() if value),
        }
        is_parallel = job.count > 1 or _ENVIRONMENT in job.attributes
        parallel = ["-pe", self._parallel_environment(job), str(job.count)] if is_parallel else []
        return [*flags(options), *parallel]

    def _parallel_environment(self, job: BatchJob) -> str:
        """Its allocation rule is the only say that a job has in its number of hosts."""
        named = job.attributes.get(_ENVIRONMENT, ())[:1]
        if not job.host_count:
            return named[0] if named else "smp"
        rules = {f"{job.count / job.host_count:g}", *["$pe_slots"] * (job.host_count == 1)}
        for name in named or self.run("qconf", "-spl").stdout.split():
            if _fields(self.run("qconf", "-sp", name).stdout).get("allocation_rule") in rules:
                return name
        raise Unsupported(
            "host_count",
            f"needs a parallel environment that puts {job.count} slots on {job.host_count} "
            "host(s), and none does; leave it out",
        )

    def launcher(self, job: BatchJob) -> str:
        return _LAUNCHER

    def poll(self, ids: Collection[str]) -> Mapping[str, Sighting]:
        jobs = self._elements("job_list", "qstat", "-u", self.user, "-s", "prs")
        states = {job.findtext("JB_job_number", ""): job.findtext("state", "") for job in jobs}
        seen = {each: self._judged(states[each]) for each in ids if each in states}
        for job_id, reason in self._reasons(seen).items():
            seen[job_id] = replace(seen[job_id], reason=reason)
        return seen

    def _elements(self, tag: str, *words: str) -> list[ElementTree.Element]:
        text = self.run(*words, "-xml").stdout
        try:
            return list(ElementTree.fromstring(text[text.index("<?xml") :]).iter(tag))
        except (ValueError, ElementTree.ParseError):
            raise rubbish(words[0], text) from None

    def _judged(self, state: str) -> Sighting:
        letter = next((letter for letter in _PHASES if letter in state), state)
        return self._sighting(_PHASES, letter, "it is held" if state.startswith("hq") else "")

    def _reasons(self, seen: Mapping[str, Sighting]) -> dict[str, str]:
        stuck, waiting = (
            [job_id for job_id, each in seen.items() if each.phase is phase and not each.reason]
            for phase in (Phase.STUCK, Phase.PENDING)
        )
        if not (ids := (stuck + waiting)[:_MOST_EXPLAINED]):
            return {}
        reasons = {}
        for record in self._details(",".join(ids)):
            if found := re.search(r"^(?:error reason +\d+|scheduling info): +(.*)", record, re.M):
                reasons[_fields(record).get("job_number:", "")] = found[1].strip()
        return {each: text for each, text in reasons.items() if each in ids and text[:1] != "("}

    def find(self, job: BatchJob) -> str | None:
        self.poll([])  # the next command fails alike for no job and for no qmaster
        for record in map(_fields, self._details(job.name or job.tag)):
            if f"gramway={job.tag}" in record.get("context:", "").split(","):
                return record["job_number:"]
        return None

    def _details(self, which: str) -> list[str]:
        return _records(self.run("qstat", "-j", which, check=False).stdout)

    def history(self, job_id: str) -> Sighting | None:
        if not (records := _records(self.run("qacct", "-j", job_id, check=False).stdout)):
            return None
        last = _fields(records[-1])
        kilobytes = last.get("ru_maxrss", "")
        usage = Usage(
            wall_seconds=seconds_in(last.get("ru_wallclock")),
            cpu_seconds=seconds_in(last.get("cpu")),
            peak_megabytes=megabytes_in(kilobytes + "k" * kilobytes[-1:].isdigit()),
        )
        code, _, words = map(str.strip, last.get("failed", "0").partition(":"))
        if code in ("0", "24", "25"):  # the other two are of a run that was then requeued
            return Sighting(Phase.ENDED if code == "0" else Phase.UNCHANGED, usage=usage)
        return Sighting(Phase.FAILED, _FAILURES.get(code, f"failure {code} ({words})"), usage)

    def describe(self) -> list[Queue]:
        """Jobs wait for the whole cluster, and one that names no queue may run in any."""
        hosts = (
            {value.get("name"): value.text or "" for value in host}
            for host in self._elements("host", "qhost")
        )
        nodes = [
            Node(0, 0, megabytes_in(each["mem_total"]), each["arch_string"].partition("-")[2])
            for each in hosts
            if each.get("load_avg", "-") != "-"
        ]
        waiting = len(self._elements("job_list", "qstat", "-u", "*", "-s", "p"))
        whole = Queue._of(nodes, is_default=True, waiting_jobs=waiting)
        queues = []
        for summary in self._elements("cluster_queue_summary", "qstat", "-g", "c"):
            used, free, most = (
                int(summary.findtext(each, "0")) for each in ("used", "available", "total")
            )
            limit = _fields(
                self.run("qconf", "-sq", name := summary.findtext("name", "")).stdout
            ).get("h_rt")
            queue = replace(
                whole, name=name, is_default=False, total_slots=used + free, free_slots=free
            )
            queues.append(replace(queue, max_count=most, max_wall_time=whole_minutes_in(limit)))
        total, free = (
            sum(getattr(each, name) for each in queues) for name in ("total_slots", "free_slots")
        )
        return (
            queues
            if len(queues) == 1
            else [replace(whole, total_slots=total, free_slots=free), *queues]
        )

    def cancel(self, job_id: str) -> None:
        self.run("qdel", job_id)

    def hold(self, job_id: str) -> None:
        self.run("qhold", job_id)

    def release(self, job_id: str) -> None:
        self.run("qrls", job_id)

    def suspend(self, job_id: str) -> None:
        self.run("qmod", "-sj", job_id)

    def resume(self, job_id: str) -> None:
        self.run("qmod", "-usj", job_id)

    def prioritize(self, job_id: str, priority: int) -> None:
        self.run("qalter", "-p", str(priority), job_id)


def _records(text: str) -> list[str]:
    return re.split(r"^={10,}\n", text, flags=re.MULTILINE)[1:]


def _fields(record: str) -> dict[str, str]:
    return {name: value.strip() for name, value in re.findall(r"^(\S+) +(.*)", record, re.M)}
