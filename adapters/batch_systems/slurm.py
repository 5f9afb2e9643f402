"""The adapter for Slurm. The states are those of squeue(1).

A job that was sent to a named cluster has an id such as `7;other`.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from shlex import quote
from typing import ClassVar

from adapters import base, signals
from adapters.base import BatchJob, BatchSystemAdapter, Phase, Sighting, unparsable
from adapters.batch_systems import launch_program, slurm_signals
from adapters.batch_systems.slurm_options import sbatch_options
from adapters.commands import Command, Reply, VariableFilter
from adapters.errors import Unavailable, Unsupported
from adapters.tags import SubmittedJob, has_tag
from adapters.units import megabytes_in, usage_in, whole_minutes_in
from gram.arrays import Indices
from gram.batch_script import BatchScriptTerms
from gram.queues import ComputeNode, Queue

_ENDED_BY_SLURM = {
    "TIMEOUT": base.OVER_WALL_TIME,
    "OUT_OF_MEMORY": base.OVER_MEMORY,
    "CANCELLED": "someone cancelled the job in Slurm",
    "PREEMPTED": "the job was preempted; add (requeue=yes) if it can start again",
    "NODE_FAIL": "a node failed; submit the job again",
    "BOOT_FAIL": "a node failed to boot; submit the job again",
    "DEADLINE": "the job could not finish by its deadline",
    "REVOKED": "another cluster has taken the job",
}
_WAITING = (
    "PENDING CONFIGURING EXPEDITING REQUEUED REQUEUE_FED REQUEUE_HOLD RESV_DEL_HOLD SPECIAL_EXIT"
)
_PHASES = {
    **dict.fromkeys(_WAITING.split(), Phase.PENDING),
    **dict.fromkeys(["RUNNING", "COMPLETING", "RESIZING", "SIGNALING", "STAGE_OUT"], Phase.RUNNING),
    **dict.fromkeys(["SUSPENDED", "STOPPED"], Phase.SUSPENDED),
    **dict.fromkeys(["COMPLETED", "FAILED"], Phase.ENDED),  # FAILED is any exit status but 0
    **dict.fromkeys(_ENDED_BY_SLURM, Phase.FAILED),
}
_OUT_OF_USE = re.compile(r"DOWN(?<!_DOWN)|DRAIN|FAIL|MAINT|FUTURE|NOT_RESPONDING|\*")
_DEFAULT_MAX_JOBS = 10_000
_LAST_SIGNAL = 31  # Slurm reports its own failure to start a job as the signal 53

# A site's filter may replace the name or the comment, but the script's name has the tag as well.
# ArrayJobID is the id that sbatch printed, for the elements of an array and for any other job.
_COLUMNS = "ArrayJobID", "State", "exit_code", "Reason", "Name", "Comment", "Command"
_SACCT_COLUMNS = "JobIDRaw,State,ExitCode,Elapsed,TotalCPU,MaxRSS,Submit,JobName,Comment"

_WITH_SLURM_ON_PATH = 'PATH="${GRAMWAY_LAUNCHER%/*}:$PATH"'  # The launcher is srun.
_CLUSTERS = re.compile(r"\s(?:--clusters?[= ]|-M) *['\"]?(\w[\w.,-]*)")
_OTHER_MEMORY = re.compile(r"\s--mem(?:-per-gpu)?[= ] *\S+")
_MEMORY_PER_UNIT = re.compile(r"\s--mem-per-[cg]pu[= ] *\S+")


class Slurm(BatchSystemAdapter):
    title = "Slurm"
    honours = base.COMMON | {"min_disk", "cpus", "host_memory", "gpu_type", "qos", "constraint"}
    directive_prefix = "#SBATCH"
    id_variable = "SLURM_JOB_ID"
    busy = "(Max|Grp)Submit|standby mode|Zero Bytes|[Pp]rotocol authentication error|Munge"
    _ceilings: ClassVar = {"priority": 0}
    _has_one_memory_figure = _chains_jobs = True
    _max_array_size = 1000
    _no_room = "Invalid job array specification|(Max|Grp)Submit|temporarily unable to accept"
    _pack_number = '"$SLURM_ARRAY_TASK_ID"'
    _requeue_command = f'{_WITH_SLURM_ON_PATH} scontrol requeue "$SLURM_JOB_ID"'
    _end_time_command = (
        f'{_WITH_SLURM_ON_PATH} SLURM_TIME_FORMAT=%s squeue -hj "$SLURM_JOB_ID" -o %e'
    )
    _batch_system, _submit_folder_variable = "slurm", "SLURM_SUBMIT_DIR"
    _users_defaults = ("SBATCH_ACCOUNT", "SBATCH_PARTITION", "SBATCH_QOS", "SLURM_ACCOUNT")
    # These variables set options and filters, or describe a job in which the site itself runs.
    _unwanted_variables = VariableFilter(
        ("SBATCH_", "SQUEUE_", "SACCT_", "SCANCEL_", "SLURM_"),
        exceptions=("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT", "SLURM_SACK_"),
    )

    def check(self, job: BatchJob) -> None:
        if job.priority > 0:
            raise Unsupported("priority", "can only be lowered on Slurm; give 0 or less")

    def submit_command(self, job: BatchJob) -> Command:
        return Command(["sbatch", "--parsable", *sbatch_options(job), job.script])

    def submitted_id(self, reply: Reply) -> str | None:
        """Return the id that sbatch printed. On another cluster, it has the form `7;other`."""
        pattern = r"^(?:Submitted batch job )?(\d+)(?:(?:;| on cluster )(\S+))?\s*$"
        matches = re.findall(pattern, reply.stdout, re.MULTILINE)
        return _join_id(*matches[-1]) if matches else None

    def _can_never_fit(self, job: BatchJob, message: str) -> bool:
        """True if the user's first job is over the limit on jobs, which must then be 0."""
        if not re.search("AssocMaxSubmitJobLimit|QOSMaxSubmitJobPerUserLimit", message):
            return False
        listed = self._queue(_clusters_of(job), "--me")
        return all(sighting.phase._is_over for _, sighting in listed)

    def _room_for_packs(self, queued: int) -> int:
        """Leave a tenth of MaxJobCount to other users. At that limit, sbatch blocks for minutes.

        The limit is for all users together, and counts each ended job for as long as it is listed.
        """
        cluster = _cluster_option(_clusters_in(self._site_directives).partition(",")[0])
        text = self.run("scontrol", *cluster, "show", "config", check=False).stdout
        limit = re.search(r"^MaxJobCount += (\d+)", text, re.MULTILINE)
        most = int(limit[1] if limit else _DEFAULT_MAX_JOBS)
        options = "--all", "--noheader", "--states=all", "--format=%K"
        listed = sum(map(_size_of, self.run("squeue", *cluster, *options).stdout.split()))
        # On a busy cluster, an array still gets half of what is free.
        return max(most * 9 // 10 - max(listed, queued), 0 if queued else (most - listed) // 2)

    def dry_run(self, job: BatchJob) -> None:
        script = "\n".join(["#!/bin/sh", *self._directives_in_file(job), "true\n"])
        self.run("sbatch", "--test-only", *sbatch_options(job), stdin=script)

    def _directives_in_file(self, job: BatchJob) -> Sequence[str]:
        lines = [slurm_signals.sent_to_script(line) for line in job.directives]
        # sbatch refuses two kinds of memory request, so the job's replaces the site's.
        rival = _OTHER_MEMORY if job._megabytes else _MEMORY_PER_UNIT
        has_own = job._megabytes or job.host_megabytes
        return [rival.sub("", line) for line in lines] if has_own else lines

    def _warning_signals(self) -> Collection[str]:
        name = slurm_signals.name_in(self._site_directives)
        return [*super()._warning_signals(), *([name] if name else [])]

    def launcher(self, job: BatchJob) -> str:
        srun = launch_program.word("srun")
        return f'{srun} --ntasks={job.count} --kill-on-bad-exit=0 --wait=0 "$@"'

    def _shell_word_for_id(self, job: BatchJob) -> str:
        number = "$SLURM_ARRAY_JOB_ID" if job._is_native_array else "$SLURM_JOB_ID"
        return f'"{number};$SLURM_CLUSTER_NAME"' if _clusters_of(job) else f'"{number}"'

    def _shell_test_for_failure(self, job_id: str) -> str:
        """A job can exit with 0 although one of its processes was killed for its memory."""
        jobs = quote(f"--jobs={job_id.partition(';')[0]}")
        state = f"squeue -h --states=all --format=%T {jobs} || sacct -nXP --format=State {jobs}"
        return job_id and f"{{ {state}; }} 2>/dev/null | command -p grep -q OUT_OF_ME"

    def _open_script_outputs(self, job: BatchJob, terms: BatchScriptTerms) -> str:
        """Slurm has opened the files, so that its own messages about the job are in them too."""
        return "exec 6>&1 7>&2"

    def _script_body(self, job: BatchJob, start: str, redirects: str) -> str:
        # Otherwise any srun in the job would inherit `--export`, and then find no program.
        lines = ["unset SLURM_EXPORT_ENV", launch_program.set_up(self, "srun", beside="sbatch")]
        body = super()._script_body(job, start, redirects)
        if name := slurm_signals.name_for_batch_shell(job._passed_words):
            folder = quote(str(job.folder))
            if job._packs:
                folder += f'/{job.tag}/"${{SLURM_ARRAY_TASK_ID:-1}}"{signals.WORK_SUFFIX}'
            body = slurm_signals.forwarding_to_program(name, f"{start} {redirects}", folder)
        elif name := slurm_signals.name_in(job.directives):
            body = slurm_signals.forwarding(name, f"{start} {redirects}", job.processes)
        return "\n".join([*lines, body])

    def poll(self, ids: Collection[str]) -> Mapping[str, Sighting]:
        """List all the account's jobs. A query by ids is slower, and a partition can change."""
        sightings: dict[str, Sighting] = {}
        for cluster, numbers in (_by_cluster(ids) or {"": {}}).items():
            sightings |= _select_jobs(numbers, self._queue(cluster, "--me"))
        return sightings

    def _look_up_by_id(self, ids: Collection[str]) -> Mapping[str, Sighting]:
        sightings: dict[str, Sighting] = {}
        for cluster, numbers in _by_cluster(ids).items():
            # Given one id that it does not know, squeue fails. Given two, it leaves them out.
            if len(numbers) > 1:
                listed = self._queue(cluster, f"--jobs={','.join(numbers)}")
                sightings |= _select_jobs(numbers, listed)
            missing = [number for number, job_id in numbers.items() if job_id not in sightings]
            # Only scontrol says explicitly that a job is unknown. If it knows the newest missing
            # job, then squeue cannot be trusted, and scontrol must list all jobs.
            shown = self._show_jobs(cluster, max(missing, key=int)) if missing else []
            if shown and len(missing) > 1:
                shown = self._show_jobs(cluster)
            sightings |= _select_jobs(numbers, shown)
        return sightings

    def _show_jobs(self, cluster: str, *number: str) -> list[tuple[str, Sighting]]:
        """Return the ids and sightings from `scontrol show job`, for one job or for all."""
        words = "scontrol", *_cluster_option(cluster), "--oneliner", "show", "job", *number
        reply = self.run(*words, check=False)
        if reply.status and "Invalid job id" in reply.complaint:
            return []
        if reply.status:
            raise Unavailable(reply.complaint)
        if not (lines := re.findall(r"(?m)^JobId=.* JobState=.*", reply.stdout)):
            raise unparsable("scontrol", reply.stdout)
        shown = []
        for line, job in zip(lines, map(_parse_fields, lines), strict=True):
            sighting = self._to_sighting(
                job["JobState"], job.get("ExitCode", ""), job.get("Reason", "")
            )
            shown.append((job.get("ArrayJobId", job["JobId"]), replace(sighting, tag=line)))
        return shown

    def _to_sighting(self, state: str, exit_code: str, reason: str) -> Sighting:
        if state in _ENDED_BY_SLURM:
            text = f"{_ENDED_BY_SLURM[state]} ({state})"
            return Sighting(Phase.FAILED, text, is_cancelled=state in ("CANCELLED", "REVOKED"))
        if state == "FAILED" and reason == "BadConstraints":
            return Sighting(Phase.FAILED, f"no node has what the job requests ({reason})")
        if state == "FAILED" and 0 < _signal_in(exit_code) <= _LAST_SIGNAL:
            return Sighting(Phase.FAILED, f"{base.KILLED_BY_SIGNAL} {_signal_in(exit_code)}")
        return self._sighting(_PHASES, state, "" if reason == "None" else reason)

    def find(self, job: BatchJob) -> str | None:
        """Find a job by its tag. FAILED ones are skipped, as sbatch lists some that it refused."""
        for job_id, (state, _, _, texts) in self._rows(_clusters_of(job), "--me"):
            if state != "FAILED" and re.search(rf"{job.tag}\b", texts):
                return job_id
        return None

    def _queue(self, clusters: str, selection: str) -> Iterator[tuple[str, Sighting]]:
        for job_id, (state, exit_code, reason, texts) in self._rows(clusters, selection):
            yield job_id, replace(self._to_sighting(state, exit_code, reason), tag=texts)

    def _rows(self, clusters: str, selection: str) -> Iterator[tuple[str, list[str]]]:
        """Yield each job's id and its other columns. The last three, of free text, stay joined."""
        layout = ",".join(f"{column}:|" for column in _COLUMNS)
        options = selection, "--all", "--states=all", f"--Format={layout}"
        text = self.run("squeue", *_cluster_option(clusters), *options).stdout
        if not re.search(r"^ARRAY_JOB_ID\|", text, re.MULTILINE):
            raise unparsable("squeue", text)
        cluster = ""
        for line in text.split("\n"):
            number, *others = line.split("|", 4)
            if line.startswith("CLUSTER: "):
                cluster = line.removeprefix("CLUSTER: ").strip()
            elif number.isdigit() and len(others) == 4:
                yield _join_id(number, cluster), others

    def history(self, job_id: str) -> Sighting | None:
        number, cluster = _split_id(job_id)
        words = "sacct", *cluster, "-nP", "--duplicates", "-j", number, "-o", _SACCT_COLUMNS
        text = self._run(Command(words, environment={"SLURM_TIME_FORMAT": "%s"})).stdout
        runs = map(_accounting_rows, re.split(rf"(?m)^(?={number}\|)", text)[1:])
        job = self._jobs_in_call[job_id]
        job_runs = [rows for rows in runs if rows and _is_record_of(job, rows[0])]
        if not job_runs:
            return None  # this also happens if the cluster keeps no accounting records
        _, state, exit_code, wall, cpu, *_ = job_runs[-1][0]
        peak = max(megabytes_in(step[5]) or 0 for step in job_runs[-1]) or None
        usage = usage_in(wall, cpu, peak)
        if state == "CANCELLED":  # a person's cancel is "CANCELLED by UID"
            return Sighting(Phase.FAILED, f"Slurm itself lost or removed the job ({state})", usage)
        record = self._to_sighting(state.partition(" ")[0], exit_code, "")
        # The record of a job that Slurm has lost can stay in the state RUNNING for ever.
        return replace(record if record.phase._is_over else Sighting(Phase.UNCHANGED), usage=usage)

    def describe(self) -> list[Queue]:
        """Return the partitions. If the directives name several clusters, use the first."""
        cluster = _cluster_option(_clusters_in(self._site_directives).partition(",")[0])
        nodes = defaultdict(list)
        for host in self._show(cluster, "node", "NodeName"):
            if not _OUT_OF_USE.search(host["State"]):
                slots = int(host.get("CPUEfctv") or host["CPUTot"])
                system = host.get("Arch", ""), host.get("OS", "")
                node = ComputeNode(
                    slots, slots - int(host["CPUAlloc"]), int(host["RealMemory"]), *system
                )
                for name in host.get("Partitions", "").split(","):
                    nodes[name].append(node)
        words = "squeue", *cluster, "--all", "--noheader", "--states=pending", "--format=%P"
        waiting = Counter(re.split(r"[,\s]", self.run(*words).stdout))
        return [
            Queue._of(
                nodes[partition["PartitionName"]],
                name=partition["PartitionName"],
                is_default=partition["Default"] == "YES",
                waiting_jobs=waiting[partition["PartitionName"]],
                max_count=int(partition["TotalCPUs"]),
                max_wall_time=whole_minutes_in(partition["MaxTime"]),
            )
            for partition in self._show(cluster, "partition", "PartitionName")
            if partition["State"] == "UP"
        ]

    def _show(self, cluster: list[str], kind: str, key: str) -> list[dict[str, str]]:
        lines = self.run("scontrol", *cluster, "--oneliner", "show", kind).stdout.splitlines()
        return [_parse_fields(line) for line in lines if line.startswith(key)]

    def cancel(self, job_id: str) -> None:
        self._order(job_id, "scancel")

    def hold(self, job_id: str) -> None:
        self._order(job_id, "scontrol", "uhold")

    def release(self, job_id: str) -> None:
        self._order(job_id, "scontrol", "release")

    # Only admins may use `scontrol suspend`. Signals also stop a job, but its wall time goes on.

    def suspend(self, job_id: str) -> None:
        self._signal(job_id, "STOP", Phase.RUNNING)

    def resume(self, job_id: str) -> None:
        self._signal(job_id, "CONT", Phase.SUSPENDED)

    def _signal(self, job_id: str, name: str, old_phase: Phase) -> None:
        """Signal the script and then the tasks of any srun, which `--full` does not reach."""
        reply = self._order(job_id, "scancel", "--full", f"--signal={name}")
        if "error" in reply.stderr:  # scancel exits with 0 even then
            self._fail(reply, "scancel")
        # This also waits until the node has answered the first signal.
        self._order(job_id, "scancel", f"--signal={name}")
        sighting = self._look_up_by_id([job_id]).get(job_id)
        if sighting and sighting.phase is old_phase:
            raise Unavailable(f"Slurm did not deliver SIG{name}, as happens while a job starts")

    def prioritize(self, job_id: str, priority: int) -> None:
        number, cluster = _split_id(job_id)
        self.run("scontrol", *cluster, "update", f"JobId={number}", f"Nice={-priority}")

    def _order(self, job_id: str, program: str, *words: str) -> Reply:
        number, cluster = _split_id(job_id)
        return self.run(program, *cluster, *words, number)


def _size_of(indices: str) -> int:
    """Return how many jobs a row of squeue stands for, by its column of array indices."""
    with suppress(ValueError):
        return len(Indices.parse(indices.partition("%")[0]))
    return 1


def _clusters_of(job: BatchJob) -> str:
    """Return the clusters that the job's batch script names, or else those of the site."""
    own = [option.value for option in job._passed_options if option.name == "--clusters"]
    return (own and own[-1]) or _clusters_in(job.directives)


def _clusters_in(directives: Sequence[str]) -> str:
    """Return the clusters that the directives name, with commas between them."""
    matches = _CLUSTERS.findall(" " + "\n ".join(directives))
    return matches[-1] if matches else ""


def _cluster_option(clusters: str) -> list[str]:
    return [f"--clusters={clusters}"] if clusters else []


def _join_id(number: str, cluster: str) -> str:
    return f"{number};{cluster}" if cluster else number


def _split_id(job_id: str) -> tuple[str, list[str]]:
    """Return a job's number, and the option that sends a command to its cluster."""
    number, _, cluster = job_id.partition(";")
    return number, _cluster_option(cluster)


def _by_cluster(ids: Collection[str]) -> dict[str, dict[str, str]]:
    """For each cluster, map its jobs' numbers to their ids."""
    clusters: dict[str, dict[str, str]] = defaultdict(dict)
    for job_id in ids:
        number, _, cluster = job_id.partition(";")
        clusters[cluster][number] = job_id
    return clusters


def _select_jobs(
    numbers: Mapping[str, str], listed: Iterable[tuple[str, Sighting]]
) -> dict[str, Sighting]:
    """Return the listed sightings whose job numbers are in `numbers`, by their full ids."""
    by_number = base.by_job((job_id.partition(";")[0], sighting) for job_id, sighting in listed)
    return {job_id: by_number[number] for number, job_id in numbers.items() if number in by_number}


def _parse_fields(line: str) -> dict[str, str]:
    """Parse a line of scontrol. If a name repeats, use the first: an admin's comments come last."""
    return dict(reversed(re.findall(r"(\w+)=(\S*)", line)))


def _signal_in(exit_code: str) -> int:
    """Return the signal in an exit code: `CODE:SIGNAL` from Slurm 23.02, a wait status before."""
    if not (match := re.fullmatch(r"(\d+:)?(\d+)", exit_code)):
        return 0
    return int(match[2]) if match[1] else int(match[2]) % 128


def _accounting_rows(text: str) -> list[list[str]]:
    """Split the record of one run into the job's row and the rows of its steps."""
    width = len(_SACCT_COLUMNS.split(","))
    rows = (line.split("|", width - 1) for line in text.splitlines())
    return [row for row in rows if len(row) == width]


def _is_record_of(job: SubmittedJob, row: list[str]) -> bool:
    """True if an accounting row belongs to the job.

    Most clusters do not store comments, so a job that has a name has no tag in their records.
    """
    *_, submitted, name, comment = row
    if job.is_tagged_in(f"{name} {comment}"):
        return True
    is_recent = submitted.isdigit() and int(submitted) >= job.earliest_time
    return name == job.name and is_recent and not has_tag(comment)
