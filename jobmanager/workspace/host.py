"""The host where a service's commands run and its jobs' files are: this one, or one by SSH."""

import os
from functools import cached_property
from pathlib import Path

from adapters.commands import LocalShell
from adapters.errors import Unavailable
from adapters.scheduler import Scheduler
from adapters.service import Service
from adapters.ssh import SshShell
from jobmanager.model.protocol import Assignment, Task
from jobmanager.workspace.disk import Disk, LocalDisk


class Host:
    """Nothing is connected to until it is needed."""

    def __init__(self, assignment: Assignment) -> None:
        self._assignment, self._job = assignment, assignment.job

    @property
    def service(self) -> Service:
        if (service := self._assignment.service) is None:
            job = self._job
            raise Unavailable(
                f"{job.spec.service} no longer leads to {job.spec.adapter}; tell the admin"
            )
        return service

    @cached_property
    def scheduler(self) -> Scheduler:
        shell = self._ssh or LocalShell()
        return Scheduler(
            self.service, shell, self._job.spec.account, self._assignment.grace_seconds
        )

    @cached_property
    def disk(self) -> Disk:
        # Errands may write side by side. A job's managers take turns, and clear up for each other.
        writer = self._job.id if self._assignment.task is Task.MANAGE else os.getpid()
        if not self._job.spec.remote_folder or not self._ssh:
            return LocalDisk(writer)
        from jobmanager.workspace.sftp_disk import SftpDisk

        return SftpDisk(self._ssh, writer)

    def reserve(self, streams: int = 1) -> str:
        """Before keeping files there open until the job ends. Gives the refusal, if any."""
        return self._ssh.reserve(streams) if self._job.spec.remote_folder and self._ssh else ""

    @cached_property
    def _ssh(self) -> SshShell | None:
        if not (ssh := self.service.ssh):
            return None
        jobs_folder = Path(self._job.spec.folder).parent
        return SshShell(ssh, self._job.spec.account, jobs_folder, self.service.command_seconds)
