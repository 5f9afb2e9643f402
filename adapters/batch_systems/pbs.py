"""The adapter for OpenPBS and PBS Pro.

It reads the text output of `qstat -f`, because any job's variables can break the JSON output.
"""

import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import ClassVar

from adapters import base, signals, units
from adapters.base import BatchJob, BatchSystemAdapter, Phase, Sighting
from adapters.batch_systems import launch_program
from adapters.batch_systems.pbs_files import copies_in, copy_flags
from adapters.batch_systems.pbs_limits import limit_in
from adapters.commands import Command, Reply, VariableFilter
from adapters.errors import NotInstalled, Refused, Unsupported
from gram.queues import ComputeNode, Queue
from gram.resources import PBS_FILES
from rsl.errors import quoted

_PHASES = {
    **dict.fromkeys("QHWT", Phase.PENDING),
    **dict.fromkeys("REB", Phase.RUNNING),
    **dict.fromkeys("SU", Phase.SUSPENDED),
    **dict.fromkeys("FXC", Phase.ENDED),
    "M": Phase.UNCHANGED,  # moved to another server
}
_WAIT_REASONS = {"H": base.HELD, "W": "the job waits for its start time, or for files to be staged"}
_MAIL = {"abort": "a", "execution": "b", "termination": "e"}
_USED = "walltime", "cput", "mem"
_DELETED, _FINISHED = "91", "92"  # substates
_LAYOUTS = "-l select", "-l nodes"  # A batch script may have these in a form with no attributes.
_DISCARD = "localhost:/dev/null"  # without a host, PBS would send the stream here with scp

_NO_HISTORY = "not configured to maintain job history"
_HAS_LEFT = re.compile("Unknown Job Id|Job has finished")
_RECORD = re.compile(r"^Job Id: *(\S+)\n((?:[ \t].*\n?)*)", re.MULTILINE)

# pbsdsh passes on no variables, and sends what its tasks print to the job's own output. So each
# task writes to files in the job's folder, where they can be found even if the job is killed.
# At SIGTERM, pbsdsh exits at once, though its tasks may still be saving their work.
_LAUNCHER = """\
if [ "$(sort -u "$PBS_NODEFILE" | wc -l)" -eq 1 ]; then
  while read -r _; do "$@" & done <"$PBS_NODEFILE"
  {wait}
else
  task='name=$PBS_NODENUM.$$; exec "$@" >>"$0/stdout.$name" 2>>"$0/stderr.$name"'
  (
    trap '' USR1 USR2 XCPU
    exec {pbsdsh} /usr/bin/env PATH="$PATH" LD_LIBRARY_PATH="$LD_LIBRARY_PATH" \\
      /bin/sh -c "$task" "${{PWD%/*}}" "$@" >&2
  ) || {{
    tries=0
    while [ $((tries += 1)) -le 60 ] && [ "$(grep -sL ^status status.*)" ]; do sleep 1; done
  }}
  for part in ../stdout.[0-9]*; do cat "$part" && rm "$part"; done
  for part in ../stderr.[0-9]*; do cat "$part" >&2 && rm "$part"; done
fi"""
_DELETED_BY_SOMEONE = "someone deleted the job in PBS"


class OpenPbs(BatchSystemAdapter):
    title = "PBS"
    honours = base.COMMON.union(PBS_FILES, {"cpus"})
    default_options: ClassVar[Mapping[str, str]] = {"project_flag": "-A"}
    _option_choices: ClassVar = {"project_flag": ("-A", "-P")}
    directive_prefix = "#PBS"
    id_variable = "PBS_JOBID"
    busy = "would exceed|Maximum number of jobs|[Pp]remature end of message|End of File"
    _ceilings: ClassVar = {"priority": 1023}
    _has_one_memory_figure = True
    _unwanted_variables = VariableFilter(("PBS_DPREFIX",))
    _licenses_are_resources = True
    _chains_jobs: ClassVar[bool] = True
    _max_array_size: ClassVar[int] = 10_000
    _no_room = "exceeds server or queue size limit|would exceed|Maximum number of jobs"
    _pack_number = '"$PBS_ARRAY_INDEX"'
    _batch_system, _submit_folder_variable = "pbs", "PBS_O_WORKDIR"
    _order_commands: ClassVar = {
        "hold": "qhold",
        "release": "qrls",
        "suspend": "qsig -s suspend",
        "resume": "qsig -s resume",
        "prioritize": "qalter -p",
    }

    _pbsdsh_options = "--"
    _gpus_field = "resources_available.ngpus"
    _history_flag: ClassVar[str] = "-xf"
    _limits: ClassVar[Mapping[int, str]] = {
        -29: base.OVER_WALL_TIME,
        -28: base.OVER_CPU_TIME,
        -27: base.OVER_MEMORY,
        -26: base.OVER_MEMORY,
    }

    def check(self, job: BatchJob) -> None:
        if job.queue and not set(job.queue).isdisjoint("@,"):
            raise Unsupported("queue", "must be the name of one queue at this server")
        if not -1024 <= job.priority <= 1023:
            raise Unsupported("priority", "must be from -1024 to 1023 on PBS")
        if job._passes(*_LAYOUTS) and (job.slots > 1 or job.gpus or job._megabytes):
            detail = "describe the hosts, so they exclude a count, CPUs, GPUs and memory"
            raise Unsupported("scheduler_options", f"{detail}; change the script instead")
        copy_flags(job)

    def submit_command(self, job: BatchJob) -> Command:
        """Submit a command instead of a script, with the site's directives as options.

        A script would be the child of a login shell. Any signal kills that shell, and PBS then
        kills the job at once, so the job's program could never save its work.
        """
        from_site = [word for line in job.directives for word in _words_of(line)]
        words = "qsub", *from_site, *self._options(job), "--", "/bin/sh", "-l", str(job.script)
        return Command(words, environment=job._time_zone)

    def _directives_in_file(self, job: BatchJob) -> Sequence[str]:
        return ()

    def _options(self, job: BatchJob) -> list[str]:
        options = {
            "-S": "/bin/sh",
            # PBS refuses an array that it may not rerun. The job script then runs no task again.
            "-r": "y" if job.requeue or job._is_native_array else "n",
            "-J": job._is_native_array and job._pack_range,
            "-o": _DISCARD,
            "-e": _DISCARD,
            "-N": job.name or job.tag,
            "-v": job.name and f"GRAMWAY_TAG={job.tag}",
            "-q": job.queue,
            self.options["project_flag"]: job.project,
            "-p": job.priority,
            "-a": job.start_time and f"{job.start_time:%Y%m%d%H%M.%S}",
            "-m": units.letters(job.email_on, _MAIL),
            "-M": job.email_address,
            "-W": job._after and f"depend=afterany:{':'.join(job._after)}",
        }
        resources = {
            "walltime": job.wall_seconds and units.clock(job.wall_seconds),
            "pcput": job.cpu_seconds and units.clock(job.cpu_seconds),
            "cput": job.cpu_seconds and units.clock(job.cpu_seconds * job.count),
            **(job.licenses if job._passes(*_LAYOUTS) else self._resources(job)),
        }
        words = [*job._passed_words, *units.flags(options | self._reservation(job))]
        for name, value in resources.items():
            if name == "place" and job._passes("-l place"):
                continue
            words += units.flags({"-l": value and f"{name}={value}"})
        for flag, value in copy_flags(job):
            if flag in words and flag != "-W":
                words[words.index(flag) + 1] = value
            else:
                words += [flag, value]
        return words

    def _resources(self, job: BatchJob) -> dict[str, object]:
        hosts = self._hosts(job)
        chunks = (
            f"{number}:ncpus={slots * (job.cpus or 1)}:mpiprocs={slots}"
            + (f":ompthreads={job.cpus}" if job.cpus else "")
            + (f":mem={job._megabytes * slots}mb" if job._megabytes else "")
            + (f":ngpus={job.gpus}" if job.gpus else "")
            for number, slots in units.shares(job.count, hosts or job.count)
        )
        has_chunks = job._script and job.count_per_host  # A script's chunks may share a host.
        place = "scatter" if hosts and hosts > 1 and not has_chunks else None
        return {"select": "+".join(chunks), "place": place, **job.licenses}

    def _hosts(self, job: BatchJob) -> int | None:
        """Return the number of hosts. A job with `gpus` needs one, as GPUs are per host."""
        if job.host_count or not job.gpus:
            return job.host_count
        with suppress(NotInstalled):  # `gramway adapter show` must work without PBS
            hosts = self._read_records("", "pbsnodes", "-a").values() if job.count > 1 else ()
            sizes = (
                self._node(host).slots
                for host in hosts
                if int(host.get(self._gpus_field, 0)) >= job.gpus
            )
            return units.fewest_hosts(job.count, (size // (job.cpus or 1) for size in sizes))
        return 1

    def _can_never_fit(self, job: BatchJob, message: str) -> bool:
        if not (limit := limit_in(message)):
            return False
        queue = [limit.queue] if limit.queue else []
        title, words = ("Queue: ", ["-Qf", *queue]) if queue else ("Server: ", ["-Bf"])
        records = self._read_records(title, "qstat", *words).values()
        if any(limit.is_exceeded_by(job, record) for record in records):
            return True
        # The cluster's defaults may put the job over the limit. That is so if no other job exists.
        # A user may not see the jobs of others, so this works only for a user's own limit.
        own_jobs = "qselect", *units.flags({"-q": limit.queue, "-u": self.user})
        return limit.entity.startswith("u:") and not self.run(*own_jobs).stdout.strip()

    def _reservation(self, job: BatchJob) -> dict[str, object]:
        """Return the option for a reservation: a queue that is named by its id, up to the dot."""
        if job.reservation and job.queue:
            raise Unsupported("reservation", "is a queue of its own on PBS; leave out queue")
        return {"-q": job.reservation.partition(".")[0]} if job.reservation else {}

    def _script_body(self, job: BatchJob, start: str, redirects: str) -> str:
        copies = [
            f"cat {shlex.quote(str(job.folder / name))}{redirect}"
            for name, redirect in [("stdout", ""), ("stderr", " >&2")]
            if f"pbs_{name}" in job.attributes
        ]
        lines = signals.SURVIVE_ALL, f"{start} {redirects}", "status=$?", *copies, "exit $status"
        body = "\n".join(lines) if copies else super()._script_body(job, start, redirects)
        return launch_program.set_up(self, "pbsdsh", beside="qsub") + body

    def submitted_id(self, reply: Reply) -> str | None:
        matches = re.findall(r"^\s*(\d+(?:\[\])?(?:\.\w[\w.-]*)?)\s*$", reply.stdout, re.M)
        return matches[-1] if matches else None

    def _shell_word_for_id(self, job: BatchJob) -> str:
        return '"$PBS_ARRAY_ID"' if job._is_native_array else super()._shell_word_for_id(job)

    def dry_run(self, job: BatchJob) -> None:
        """Check that the queue exists, since qsub has no way to test a job."""
        queue = self._reservation(job).get("-q") or job.queue
        self.run("qstat", "-Qf", *([str(queue)] if queue else []))

    def launcher(self, job: BatchJob) -> str:
        pbsdsh = f"{launch_program.word('pbsdsh')} {self._pbsdsh_options}"
        return _LAUNCHER.format(pbsdsh=pbsdsh, wait=signals.WAIT_FOR_ALL)

    def poll(self, ids: Collection[str]) -> Mapping[str, Sighting]:
        records = {_number(job_id): record for job_id, record in self._records(ids).items()}
        listed = {job_id: records[_number(job_id)] for job_id in ids if _number(job_id) in records}
        return {
            job_id: replace(self._to_sighting(record), tag=" ".join(record.values()))
            for job_id, record in listed.items()
        }

    def _records(self, ids: Collection[str]) -> dict[str, dict[str, str]]:
        """Return the fields of `qstat -f` for each of these jobs that PBS still has."""
        records, flag = {}, self._history_flag
        for batch in units.batches(list(ids)):
            reply = self.run("qstat", flag, *batch, check=False)
            if _NO_HISTORY in reply.stderr:  # qstat then lists nothing, and exits with 0
                flag = "-f"
                reply = self.run("qstat", flag, *batch, check=False)
            listed = {job_id: _fields(text) for job_id, text in _RECORD.findall(reply.stdout)}
            error_lines = filter(_HAS_LEFT.search, reply.stderr.splitlines())
            gone = {number for line in error_lines for number in re.findall(r"(?<= )\d+", line)}
            # Each job must be accounted for, because the server can go down during the listing.
            if set(map(_number, batch)) - gone - set(map(_number, listed)):
                raise base.failed_query("qstat", reply)
            records.update(listed)
        return records

    def _to_sighting(self, record: Mapping[str, str]) -> Sighting:
        state, comment = record.get("job_state", ""), record.get("comment", "")
        if (state, record.get("substate")) == ("M", _FINISHED):
            return Sighting(Phase.GONE)  # the job ended at another server, with an unknown result
        sighting = self._sighting(_PHASES, state, comment or _WAIT_REASONS.get(state, ""))
        if sighting.phase is not Phase.ENDED:
            return sighting if sighting.phase is Phase.PENDING else Sighting(sighting.phase)
        wall, cpu, peak = (record.get(f"resources_used.{name}") for name in _USED)
        reason, usage = self._failure(record), units.usage_in(wall, cpu, units.megabytes_in(peak))
        if not reason:
            return replace(sighting, usage=usage)
        return Sighting(Phase.FAILED, reason, usage, is_cancelled=reason == _DELETED_BY_SOMEONE)

    def _failure(self, record: Mapping[str, str]) -> str | None:
        """Return why PBS stopped a finished job, or None if its script exited by itself."""
        comment = f" ({record['comment']})" if "comment" in record else ""
        if not re.fullmatch(r"-?\d+", record.get("exit_status", "")):
            return f"the job was deleted before it ran{comment}"
        status = int(record["exit_status"])
        if status < 0:
            return self._limits.get(status, f"the job could not run, with status {status}{comment}")
        if record.get("substate") == _DELETED:
            return _DELETED_BY_SOMEONE
        if status > 128:  # the job script never exits with such a status
            return f"{base.KILLED_BY_SIGNAL} {status % 128}"
        copies = " or ".join(copies_in(record)) if record.get("stageout_status") == "0" else ""
        return f"PBS could not copy {copies}; check the host and the path" if copies else None

    def find(self, job: BatchJob) -> str | None:
        ids = self.run("qselect", "-u", self.user, "-N", job.name or job.tag).stdout.split()
        if job.name:
            tag, records = re.compile(rf"GRAMWAY_TAG={job.tag}\b"), self._records(ids)
            ids = [job_id for job_id in records if tag.search(records[job_id]["variable_list"])]
        return ids[0] if ids else None

    def describe(self) -> list[Queue]:
        """Return the queues. Each has the hosts that name it, or else those that name no queue."""
        nodes = defaultdict(list)
        for host in self._read_records("", "pbsnodes", "-a").values():
            if not re.search("down|offline|unknown|stale", host.get("state", "")):
                nodes[host.get("queue")].append(self._node(host))
        server = next(iter(self._read_records("Server: ", "qstat", "-Bf").values()), {})
        return [
            Queue._of(
                nodes.get(name) or nodes[None],
                name=name,
                is_default=name == server.get("default_queue"),
                waiting_jobs=sum(
                    map(int, re.findall(r"Queued:(\d+)", queue.get("state_count", "")))
                ),
                max_count=queue.get("resources_max.ncpus") or queue.get("resources_max.procct"),
                max_wall_time=units.whole_minutes_in(queue.get("resources_max.walltime")),
            )
            for name, queue in self._read_records("Queue: ", "qstat", "-Qf").items()
            if queue.get("enabled", "").lower() == "true"
            and queue.get("from_route_only", "").lower() != "true"
        ]

    def _read_records(self, title: str, *words: str) -> dict[str, dict[str, str]]:
        """Run a command, and parse each record whose first line is `title` and a name."""
        records = re.findall(rf"(?m)^{title}(\S+) *\n((?:[ \t].*\n?)*)", self.run(*words).stdout)
        return {name: _fields(text) for name, text in records}

    def _node(self, host: Mapping[str, str]) -> ComputeNode:
        slots = int(host.get("resources_available.ncpus", 0))
        free = slots - int(host.get("resources_assigned.ncpus", 0))
        return ComputeNode(slots, free, units.megabytes_in(host.get("resources_available.mem")))

    def cancel(self, job_id: str) -> None:
        reply = self.run("qdel", job_id, check=False)
        if reply.status and not _HAS_LEFT.search(reply.stderr):
            self._fail(reply, "qdel")


def _words_of(directive: str) -> list[str]:
    try:
        return shlex.split(directive.removeprefix("#PBS"), comments=True)
    except ValueError:
        message = f"the directive {quoted(directive)} has an unclosed quote; tell the site's admin"
        raise Refused(message) from None


def _number(job_id: str) -> str:
    """Return an id without the server's name, which some commands print in shortened form."""
    return job_id.partition(".")[0].removesuffix("[]")


def _fields(text: str) -> dict[str, str]:
    pairs = re.findall(r"^ +(\S+) = (.*)", text.replace("\n\t", ""), re.MULTILINE)
    # If a name repeats, use the first. A user's variable with a line break can imitate a field.
    return {"variable_list": ""} | {name.lower(): value.strip() for name, value in reversed(pairs)}
