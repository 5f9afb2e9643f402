"""The adapter for Torque, and the test of whether `qsub` belongs to Torque or to OpenPBS."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import ClassVar

from adapters.base import OVER_CPU_TIME, OVER_MEMORY, OVER_WALL_TIME, Adapter, BatchJob
from adapters.batch_systems.pbs import OpenPbs
from adapters.commands import Command
from adapters.errors import NotInstalled
from adapters.units import megabytes_in, shares
from gram.queues import ComputeNode


class Torque(OpenPbs):
    title = "Torque"
    honours = OpenPbs.honours - {"cpus"}
    busy = f"{OpenPbs.busy}|too busy|Please (retry|try again)"
    _reports_kills = False
    _max_array_size = 1  # Torque's arrays have other options, ids and dependencies.
    _pbsdsh_options = ""
    _gpus_field = "gpus"
    _history_flag = "-f"  # Torque's -x means XML, and -f lists the ended jobs that it still keeps
    _limits: ClassVar = {-11: OVER_WALL_TIME, -12: OVER_CPU_TIME, -10: OVER_MEMORY}

    def submit_command(self, job: BatchJob) -> Command:
        """Submit the script on standard input, since Torque does not accept a command."""
        return Command(["qsub", *self._options(job)], job.script, job._time_zone)

    def _directives_in_file(self, job: BatchJob) -> Sequence[str]:
        return job.directives

    def _can_never_fit(self, job: BatchJob, message: str) -> bool:
        """Return False, since Torque's only temporary refusal is at a limit on job numbers."""
        return False

    def _resources(self, job: BatchJob) -> dict[str, object]:
        hosts = 1 if job.count == 1 else self._hosts(job)
        gpus = f":gpus={job.gpus}" if job.gpus else ""
        nodes = (
            f"{number}:ppn={per_host}{gpus}" for number, per_host in shares(job.count, hosts or 1)
        )
        # pmem is a limit for each process, but one process may use the memory of all its slots.
        memory, slots = ("pmem", 1) if job.processes == job.count else ("mem", job.count)
        return {
            **({"nodes": "+".join(nodes)} if hosts else {"procs": job.count}),
            memory: job._megabytes and f"{job._megabytes * slots}mb",
            "software": ":".join(f"{name}+{count}" for name, count in job.licenses.items()),
            "advres": job.reservation,
        }

    def _reservation(self, job: BatchJob) -> dict[str, object]:
        return {}

    def _node(self, host: Mapping[str, str]) -> ComputeNode:
        """Parse a host, whose jobs are listed by slot, as in `0-3,6/71.head,7/72.head`."""
        spans = re.findall(r"(?:^|, ?)(\d+)(?:-(\d+))?(?=[,/])", host.get("jobs", ""))
        used = sum(int(last or first) - int(first) + 1 for first, last in spans)
        memory = re.search(r"physmem=(\w+)", host.get("status", ""))
        slots = int(host.get("np", 0))
        return ComputeNode(slots, slots - used, megabytes_in(memory[1]) if memory else None)


class Pbs(OpenPbs):
    """The adapter that becomes OpenPBS or Torque, whichever is installed."""

    def _dialect(self) -> type[Adapter]:
        with suppress(NotInstalled):  # `gramway adapter show` must work without PBS
            reply = self.run("qstat", "--version", check=False)
            if re.search("^version:", reply.stdout + reply.stderr, re.IGNORECASE | re.MULTILINE):
                return Torque
        return OpenPbs
