"""The fork adapter for a host that is reached by SSH. It uses that host's `ps` and `kill`."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from adapters.base import Adapter, BatchJob, Phase, Sighting, unparsable
from adapters.commands import Command
from gram.queues import Queue

_START = """\
start="echo \\$\\$; exec $2"' /bin/sh "$0" >/dev/null'
exec </dev/null 2>/dev/null
setsid -f /bin/sh -c "$start" "$1" || { /bin/sh -c "$start" "$1" & }"""

_CLEAN_ENVIRONMENT = "env -i PATH=/usr/local/bin:/usr/bin:/bin"
_TERMINATE = """\
tenths=$1 script=$2; shift 2
kill -s TERM -- "$@"; kill -s CONT -- "$@"
while [ "$tenths" -gt 0 ] && ps -o stat= -p "$script" | grep -qv Z; do
  sleep 0.1; tenths=$((tenths - 1))
done
kill -s KILL -- "$@"; true"""


class _PsRow(NamedTuple):
    pid: str
    parent: str
    group: str
    state: str
    command: str


class RemoteFork(Adapter):
    title = "the remote host"
    honours = ("queue", "project", "priority", "cpus")  # as on the local fork service
    id_variable = "$"

    def submit_command(self, job: BatchJob) -> Command:
        prefix = "" if job._keeps_environment else _CLEAN_ENVIRONMENT
        return Command(["/bin/sh", "-c", _START, "sh", job.script, prefix])

    def poll(self, ids: Collection[str]) -> Mapping[str, Sighting]:
        """List the job scripts. A pid may have been reused, so the command line is the tag."""
        return {
            pid: Sighting(
                Phase.SUSPENDED if row.state.startswith("T") else Phase.RUNNING, tag=row.command
            )
            for pid, row in self._processes().items()
            if pid in ids and not row.state.startswith("Z")
        }

    def describe(self) -> list[Queue]:
        script = "nproc || getconf _NPROCESSORS_ONLN; grep MemTotal /proc/meminfo"
        words = self.run("/bin/sh", "-c", script, check=False).stdout.split()
        cpus, kilobytes, *_ = *map(int, filter(str.isdigit, words)), 0, 0
        return [Queue(hosts=1, cpus=cpus or None, memory=kilobytes >> 10 or None)]

    def cancel(self, job_id: str) -> None:
        if targets := self._targets(job_id):
            tenths = f"{self._grace_seconds * 10:.0f}"
            self.run("/bin/sh", "-c", _TERMINATE, "sh", tenths, job_id, *targets)

    def suspend(self, job_id: str) -> None:
        self._signal(job_id, "STOP")

    def resume(self, job_id: str) -> None:
        self._signal(job_id, "CONT")

    def prioritize(self, job_id: str, priority: int) -> None:
        """Do nothing, since the job is already running."""

    def _signal(self, job_id: str, name: str) -> None:
        if targets := self._targets(job_id):
            self.run("/bin/sh", "-c", 'kill -s "$0" -- "$@"; true', name, *targets)

    def _targets(self, job_id: str) -> list[str]:
        """Return the script's process group, and the descendants that have left that group."""
        processes = self._processes()
        script = processes.get(job_id)
        if not (script and self._jobs_in_call[job_id].is_tagged_in(script.command)):
            return []
        tree = {script.pid}
        while children := {row.pid for row in processes.values() if row.parent in tree} - tree:
            tree |= children
        outside_group = [pid for pid in tree if processes[pid].group != script.group]
        return [f"-{script.group}", *outside_group]

    def _processes(self) -> dict[str, _PsRow]:
        text = self.run("ps", "-ww", "-U", self.user, "-o", "pid,ppid,pgid,stat,args").stdout
        heading, *rows = [line.split(maxsplit=4) for line in text.splitlines()] or [[]]
        if heading[:1] != ["PID"]:
            raise unparsable("ps", text)
        return {row[0]: _PsRow(*row) for row in rows if len(row) == len(_PsRow._fields)}
