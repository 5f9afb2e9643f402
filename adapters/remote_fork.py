"""Fork on a host that we reach by SSH, with that host's own `ps` and `kill`."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from adapters.base import Adapter, BatchJob, Phase, Sighting, rubbish
from adapters.commands import Command
from gram.queues import Queue

_START = """\
start='echo $$; exec env -i PATH=/usr/local/bin:/usr/bin:/bin /bin/sh "$0" >/dev/null'
exec </dev/null 2>/dev/null
setsid -f /bin/sh -c "$start" "$1" || { /bin/sh -c "$start" "$1" & }"""

_END = """\
tenths=$1 script=$2; shift 2
kill -s TERM -- "$@"; kill -s CONT -- "$@"
while [ "$tenths" -gt 0 ] && ps -o stat= -p "$script" | grep -qv Z; do
  sleep 0.1; tenths=$((tenths - 1))
done
kill -s KILL -- "$@"; true"""


class _Process(NamedTuple):
    pid: str
    parent: str
    group: str
    state: str
    command: str


class RemoteFork(Adapter):
    title = "the remote host"
    honours = ("queue", "project", "priority")  # as on fork
    id_variable = "$"

    def submit_command(self, job: BatchJob) -> Command:
        return Command(["/bin/sh", "-c", _START, "sh", job.script])

    def poll(self, ids: Collection[str]) -> Mapping[str, Sighting]:
        """A pid may be another process's by now. A job script has its tag in its command."""
        return {
            pid: Sighting(
                Phase.SUSPENDED if each.state.startswith("T") else Phase.RUNNING, tag=each.command
            )
            for pid, each in self._processes().items()
            if pid in ids and not each.state.startswith("Z")
        }

    def describe(self) -> list[Queue]:
        script = "nproc || getconf _NPROCESSORS_ONLN; grep MemTotal /proc/meminfo"
        words = self.run("/bin/sh", "-c", script, check=False).stdout.split()
        cpus, kilobytes, *_ = *map(int, filter(str.isdigit, words)), 0, 0
        return [Queue(hosts=1, cpus=cpus or None, memory=kilobytes >> 10 or None)]

    def cancel(self, job_id: str) -> None:
        if targets := self._targets(job_id):
            self.run(
                "/bin/sh", "-c", _END, "sh", f"{self._grace_seconds * 10:.0f}", job_id, *targets
            )

    def suspend(self, job_id: str) -> None:
        self._signal(job_id, "STOP")

    def resume(self, job_id: str) -> None:
        self._signal(job_id, "CONT")

    def prioritize(self, job_id: str, priority: int) -> None:
        """It has its slot already."""

    def _signal(self, job_id: str, name: str) -> None:
        if targets := self._targets(job_id):
            self.run("/bin/sh", "-c", 'kill -s "$0" -- "$@"; true', name, *targets)

    def _targets(self, job_id: str) -> list[str]:
        """The script's process group, and its descendants that have left that."""
        processes = self._processes()
        script = processes.get(job_id)
        if not (script and self._jobs_in_call[job_id].is_tagged_in(script.command)):
            return []
        family = {script.pid}
        while born := {each.pid for each in processes.values() if each.parent in family} - family:
            family |= born
        return [
            f"-{script.group}",
            *(pid for pid in family if processes[pid].group != script.group),
        ]

    def _processes(self) -> dict[str, _Process]:
        text = self.run("ps", "-ww", "-U", self.user, "-o", "pid,ppid,pgid,stat,args").stdout
        heading, *rows = [line.split(maxsplit=4) for line in text.splitlines()] or [[]]
        if heading[:1] != ["PID"]:
            raise rubbish("ps", text)
        return {row[0]: _Process(*row) for row in rows if len(row) == len(_Process._fields)}
