"""The adapter for Grid Engine. Its states are in qstat(1), and its failures in sge_status(5)."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import ClassVar
from xml.etree import ElementTree

from adapters import base, signals, units
from adapters.base import BatchJob, BatchSystemAdapter, Phase, Sighting, unparsable
from adapters.commands import Command, Reply
from adapters.errors import NotInstalled, Refused, Unavailable, Unsupported
from gram.queues import ComputeNode, Queue

# A state is a set of letters. The first letter in this table that it contains gives the phase.
_PHASES = {
    "d": Phase.UNCHANGED,  # being deleted
    "E": Phase.STUCK,
    **dict.fromkeys("sST", Phase.SUSPENDED),
    **dict.fromkeys("rt", Phase.RUNNING),
    **dict.fromkeys("qwh", Phase.PENDING),
}
_FAILURES = {
    "37": f"the job reached its {base.LIMIT} of wall time, CPU time or memory; raise that limit",
    "100": f"the job was {base.KILLED} in Grid Engine, by someone or at a {base.LIMIT}",
}
_MAIL = {"abort": "a", "execution": "b", "termination": "e", "suspend": "s"}
_MAX_REASON_QUERIES = 100  # `qstat -j` puts a heavy load on the qmaster
_ENVIRONMENT = "parallel_environment"
_CPU_MARGIN_SECONDS = 3  # h_cpu kills at once, so the job script's own limit must warn first
_KEYWORDS = ("all", "none", "template")  # no job may have one of them as its name
_CAN_NEVER_RUN = "no suitable queues"

# Slots on the first host need no qrsh, which only some parallel environments allow. A host has
# a line for each of its queues. qrsh joins its words for a shell, so it gets a plain name.
_LAUNCHER = """\
ln -s "$2" process
read -r first _ <"$PE_HOSTFILE"
while read -r host slots _; do
  via="${SGE_BINARY_PATH:+$SGE_BINARY_PATH/}qrsh -inherit -nostdin -V -cwd $host"
  [ "$host" != "$first" ] || via=
  while [ "$slots" -gt 0 ]; do
    $via /bin/sh process </dev/null &
    slots=$((slots - 1))
  done
done <"$PE_HOSTFILE"
"""


class GridEngine(BatchSystemAdapter):
    title = "Grid Engine"
    honours = base.COMMON | {"email_on_suspend"}
    directive_prefix = "#$"
    id_variable = "JOB_ID"
    busy = "commlib error|unable to send message|failed receiving gdi|jobs are allowed per"
    _ceilings: ClassVar = {"priority": 0}
    _signal_before_kill = "USR2"  # with -notify
    _attributes = (_ENVIRONMENT,)
    _licenses_are_resources = _chains_jobs = True
    _max_array_size, _no_room = 10_000, r"job with more than \d+ tasks|jobs are allowed per"
    _pack_number = '"$SGE_TASK_ID"'
    _batch_system, _submit_folder_variable = "gridengine", "SGE_O_WORKDIR"
    _order_commands: ClassVar = {
        "hold": "qhold",
        "release": "qrls",
        "resume": "qmod -usj",
        "prioritize": "qalter -p",
    }

    def check(self, job: BatchJob) -> None:
        if not -1023 <= job.priority <= 0:
            raise Unsupported("priority", "can only be lowered on Grid Engine; give -1023 to 0")

    def submit_command(self, job: BatchJob) -> Command:
        # `-w e` refuses a job that could never run. But it assumes 0 for every measured value,
        # such as mem_free.
        return self._qsub(job, "n" if job.min_megabytes or job._passed_options else "e")

    def _qsub(self, job: BatchJob, verification: str) -> Command:
        words = ["qsub", "-terse", "-w", verification, *self._options(job)]
        return Command(words, job.script, job._time_zone)

    def _submit(self, job: BatchJob) -> Reply:
        try:
            return super()._submit(job)
        except Refused as error:
            if not self._is_false_refusal(job, error):
                raise
        return self._checked(self._qsub(job, "n"))

    def _is_false_refusal(self, job: BatchJob, error: Refused) -> bool:
        """True if even the smallest job is refused with "no suitable queues".

        That happens where the site's directives or defaults request a measured value.
        """
        if _CAN_NEVER_RUN not in str(error):
            return False
        reply = self.run("qsub", "-w", "v", stdin=_empty_script(job), check=False)
        return bool(reply.status) and _CAN_NEVER_RUN in reply.complaint

    def submitted_id(self, reply: Reply) -> str | None:
        matches = re.findall(
            r"^(?:Your job )?(\d+)(?:\.[\d:-]+)?(?: \(.*)?\s*$", reply.stdout, re.M
        )
        return matches[-1] if matches else None

    def dry_run(self, job: BatchJob) -> None:
        options = self._options(replace(job, min_megabytes=None))
        try:
            self.run("qsub", "-w", "v", *options, stdin=_empty_script(job))
        except Refused as error:
            if not self._is_false_refusal(job, error):
                raise

    def _options(self, job: BatchJob) -> list[str]:
        resources = {
            "h_rt": job.wall_seconds and units.clock(job.wall_seconds),
            "h_cpu": job.cpu_seconds and units.clock(job.cpu_seconds + _CPU_MARGIN_SECONDS),
            "mem_free": job.min_megabytes and f"{job.min_megabytes}M",
            "h_vmem": job.max_megabytes and f"{job.max_megabytes}M",
            **self._consumables(job),
        }
        options = {
            "-S": "/bin/sh",
            "-r": "y" if job.requeue else "n",
            "-o": "/dev/null",
            "-e": "/dev/null",
            "-wd": "/",
            "-N": _name(job.name) or job.tag,
            "-ac": f"gramway={job.tag}",
            "-q": job.queue,
            "-P": job.project,
            "-ar": job.reservation,
            "-p": job.priority,
            "-a": job.start_time and f"{job.start_time:%Y%m%d%H%M.%S}",
            "-m": units.letters(job.email_on, _MAIL),
            "-M": job.email_address,
            "-t": job._is_native_array and f"1-{job._packs}",
            "-tc": job._is_native_array and job._packs_at_once,
            "-hold_jid": ",".join(job._after),
            "-l": ",".join(f"{name}={value}" for name, value in resources.items() if value),
        }
        is_parallel = job.count > 1 or _ENVIRONMENT in job.attributes
        parallel = ["-pe", self._parallel_environment(job), str(job.count)] if is_parallel else []
        variables = ["-V"] if job._keeps_environment else []
        passed = [*job._passed_words, "-hard"] if job._passed_options else []
        return [*passed, *variables, *units.flags(options), *parallel]

    def _consumables(self, job: BatchJob) -> dict[str, str]:
        """Return the GPUs and licences to request, divided where Grid Engine multiplies them."""
        hosts = job.host_count or 1
        totals = {**({"gpu": job.gpus * hosts} if job.gpus else {}), **job.licenses}
        kinds = self._consumable_kinds() if totals and job.count > 1 else {}
        shares = {}
        for name, total in totals.items():
            default = hosts if name == "gpu" else 1
            parts = {"YES": job.count, "HOST": hosts}.get(kinds.get(name, ""), default)
            shares[name] = units.share(total, parts)
        return shares

    def _consumable_kinds(self) -> dict[str, str]:
        """Map each resource's name and short name to YES (for each slot), JOB, HOST or NO."""
        with suppress(NotInstalled):  # `gramway adapter show` must work without Grid Engine
            rows = map(str.split, self.run("qconf", "-sc").stdout.splitlines())
            return {name: row[5].upper() for row in rows if len(row) > 5 for name in row[:2]}
        return {}

    def _parallel_environment(self, job: BatchJob) -> str:
        """Choose a parallel environment. Only its allocation rule can set the number of hosts."""
        named = job.attributes.get(_ENVIRONMENT, ())[:1]
        if not job.host_count:
            return named[0] if named else "smp"
        per_host = f"{job.count / job.host_count:g}"
        rules = {per_host, "$pe_slots"} if job.host_count == 1 else {per_host}
        for name in named or self.run("qconf", "-spl").stdout.split():
            rule = _fields(self.run("qconf", "-sp", name).stdout).get("allocation_rule")
            if rule in rules and (named or self._is_offered(name, job)):
                return name
        raise Unsupported(
            "host_count",
            f"needs a parallel environment that puts {job.count} slots on {job.host_count} "
            "host(s), and no queue offers one; remove host_count",
        )

    def _is_offered(self, environment: str, job: BatchJob) -> bool:
        filters = units.flags({"-pe": environment, "-U": self.user, "-q": job.queue})
        reply = self.run("qselect", *filters, check=False)
        if reply.status and re.search(self.busy, reply.complaint):
            raise Unavailable(reply.complaint)
        return not reply.status and bool(reply.stdout.strip())

    def launcher(self, job: BatchJob) -> str:
        return _LAUNCHER + signals.WAIT_FOR_ALL

    def poll(self, ids: Collection[str]) -> Mapping[str, Sighting]:
        jobs = self._elements("job_list", "qstat", "-u", self.user, "-s", "prs")
        listed = ((job.findtext("JB_job_number", ""), job) for job in jobs)
        sightings = base.by_job((key, self._to_sighting(job)) for key, job in listed if key in ids)
        # Only a job's details have its reason, and its tag if it has a name of its own.
        untagged = {
            job_id
            for job_id, sighting in sightings.items()
            if not self._jobs_in_call[job_id].is_tagged_in(sighting.tag or "")
        }
        details = self._details({*untagged, *_unexplained(sightings)})
        for job_id in sightings.keys() & details.keys():
            reason = sightings[job_id].reason or _reason(details[job_id], sightings[job_id].phase)
            sightings[job_id] = replace(sightings[job_id], reason=reason, tag=details[job_id])
        gone = untagged - details.keys()
        return {job_id: sighting for job_id, sighting in sightings.items() if job_id not in gone}

    def _look_up_by_id(self, ids: Collection[str]) -> Mapping[str, Sighting]:
        """Return only the tags, since a job's details do not include its state."""
        details = self._details(ids)
        return {job_id: Sighting(Phase.UNCHANGED, tag=text) for job_id, text in details.items()}

    def _elements(self, tag: str, *words: str) -> list[ElementTree.Element]:
        text = self.run(*words, "-xml").stdout
        try:
            return list(ElementTree.fromstring(text[text.index("<?xml") :]).iter(tag))
        except (ValueError, ElementTree.ParseError):
            raise unparsable(words[0], text) from None

    def _to_sighting(self, job: ElementTree.Element) -> Sighting:
        state = job.findtext("state", "")
        letter = next((letter for letter in _PHASES if letter in state), state)
        sighting = self._sighting(_PHASES, letter, base.HELD if state.startswith("hq") else "")
        return replace(sighting, tag=job.findtext("JB_name", ""))

    def find(self, job: BatchJob) -> str | None:
        details = self._details([_name(job.name) or job.tag])
        is_tagged = re.compile(rf"gramway={job.tag}\b").search
        return next((job_id for job_id, text in details.items() if is_tagged(text)), None)

    def _details(self, ids_or_names: Collection[str]) -> dict[str, str]:
        records = []
        for batch in units.batches(sorted(ids_or_names)):
            reply = self.run("qstat", "-j", ",".join(batch), check=False)
            if reply.status and "do not exist" not in reply.stdout + reply.stderr:
                raise Unavailable(reply.complaint)
            records += _records(reply.stdout)
        return {_fields(record).get("job_number:", ""): record for record in records}

    def history(self, job_id: str) -> Sighting | None:
        """Read the job's accounting record.

        A record has the job's name but not its context, so a job with its own name has no tag
        there.
        """
        job, words = self._jobs_in_call[job_id], ["qacct", "-j", job_id]
        if name := _name(job.name):
            start = datetime.fromtimestamp(job.earliest_time, UTC)
            words += ["-o", self.user, "-b", f"{start:%Y%m%d%H%M}"]
        records = map(_fields, _records(self._run(Command(words, "", {"TZ": "UTC0"})).stdout))
        last = None
        for record in records:
            if record.get("jobname") == name or job.is_tagged_in(record.get("jobname", "")):
                last = record
        if last is None:
            return None
        peak = units.megabytes_in(last.get("ru_maxrss"))
        # ru_maxrss counts kilobytes, which Son of Grid Engine prints as though they were bytes.
        usage = units.usage_in(last.get("ru_wallclock"), last.get("cpu"), peak and peak * 1024)
        code, _, cause = map(str.strip, last.get("failed", "0").partition(":"))
        if code in ("0", "24", "25"):  # 24 and 25 belong to a run that was then requeued
            return Sighting(Phase.ENDED if code == "0" else Phase.UNCHANGED, usage=usage)
        return Sighting(Phase.FAILED, _FAILURES.get(code, f"failure {code} ({cause})"), usage)

    def describe(self) -> list[Queue]:
        """Return the queues. If there are several, an unnamed one for the cluster comes first.

        Jobs wait for the whole cluster, and a job that names no queue may run in any.
        """
        hosts = (
            {value.get("name"): value.text or "" for value in host}
            for host in self._elements("host", "qhost")
        )
        nodes = [
            ComputeNode(
                0, 0, units.megabytes_in(host["mem_total"]), host["arch_string"].partition("-")[2]
            )
            for host in hosts
            if host.get("load_avg", "-") != "-"
        ]
        waiting = len(self._elements("job_list", "qstat", "-u", "*", "-s", "p"))
        cluster = Queue._of(nodes, is_default=True, waiting_jobs=waiting)
        summaries = self._elements("cluster_queue_summary", "qstat", "-g", "c")
        queues = [self._describe_queue(summary, cluster) for summary in summaries]
        if len(queues) == 1:
            return queues
        total = sum(queue.total_slots or 0 for queue in queues)
        free = sum(queue.free_slots or 0 for queue in queues)
        return [replace(cluster, total_slots=total, free_slots=free), *queues]

    def _describe_queue(self, summary: ElementTree.Element, cluster: Queue) -> Queue:
        used, free, size = (
            int(summary.findtext(tag, "0")) for tag in ("used", "available", "total")
        )
        name = summary.findtext("name", "")
        limit = units.whole_minutes_in(_fields(self.run("qconf", "-sq", name).stdout).get("h_rt"))
        queue = replace(cluster, name=name, is_default=False, max_wall_time=limit)
        return replace(queue, total_slots=used + free, free_slots=free, max_count=size)

    def cancel(self, job_id: str) -> None:
        self.run("qdel", job_id)

    def suspend(self, job_id: str) -> None:
        if _fields(self._details([job_id]).get(job_id, "")).get("notify:", "").upper() == "TRUE":
            raise Refused("with -notify, qmod would first send SIGUSR1, which kills most programs")
        self.run("qmod", "-sj", job_id)


def _name(name: str | None) -> str | None:
    return f"_{name}" if name and name.lower() in _KEYWORDS else name


def _empty_script(job: BatchJob) -> str:
    return "\n".join([*job.directives, "true\n"])


def _unexplained(sightings: Mapping[str, Sighting]) -> list[str]:
    """Return the ids of the jobs for which to query why they wait, the stuck ones first."""
    return [
        job_id
        for phase in (Phase.STUCK, Phase.PENDING)
        for job_id, sighting in sightings.items()
        if sighting.phase is phase and not sighting.reason
    ][:_MAX_REASON_QUERIES]


def _reason(details: str, phase: Phase) -> str:
    match = re.search(r"^(?:error reason +\d+|scheduling info): +([^ (].*)", details, re.MULTILINE)
    return match[1].strip() if match and phase in (Phase.STUCK, Phase.PENDING) else ""


def _records(text: str) -> list[str]:
    return re.split(r"^={10,}\n", text, flags=re.MULTILINE)[1:]


def _fields(record: str) -> dict[str, str]:
    return {name: value.strip() for name, value in re.findall(r"^(\S+) +(.*)", record, re.M)}
