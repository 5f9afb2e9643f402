"""The host where a service's commands run and its jobs' files are: this one, or one by SSH."""

import os
from functools import cached_property
from pathlib import Path

from adapters.commands import LocalShell
from adapters.errors import Unavailable
from adapters.scheduler import Scheduler
from adapters.service import Service
from adapters.ssh.shell import SshShell
from jobmanager.model.protocol import Action, Assignment
from jobmanager.workspace.disk import Disk, LocalDisk


class JobHost:
    """The scheduler and the disk of a job's service. Each connects only when it is first used."""

    def __init__(self, assignment: Assignment) -> None:
        self._assignment, self._job = assignment, assignment.job

    @property
    def service(self) -> Service:
        if self._assignment.service is None:
            spec = self._job.spec
            raise Unavailable(f"{spec.service} no longer uses {spec.adapter}; tell the admin")
        return self._assignment.service

    @property
    def user(self) -> str:
        """The name of the job's account on this host."""
        service, account = self._assignment.service, self._job.spec.account
        return service.ssh.user_for(account) if service and service.ssh else account

    @cached_property
    def scheduler(self) -> Scheduler:
        shell, account = self.ssh or LocalShell(), self._job.spec.account
        return Scheduler(self.service, shell, account, self._assignment.grace_seconds)

    @cached_property
    def disk(self) -> Disk:
        # Actions may write at the same time, so each names its partial files differently. A job's
        # managers run one after another, and each removes the partial files of the one before.
        writer = self._job.id if self._assignment.action is Action.MANAGE else os.getpid()
        if not self._job.spec.remote_folder or not self.ssh:
            return LocalDisk(writer)
        from jobmanager.workspace.sftp_disk import SftpDisk

        return SftpDisk(self.ssh, writer)

    @cached_property
    def ssh(self) -> SshShell | None:
        if not (ssh := self.service.ssh):
            return None
        jobs_folder = Path(self._job.spec.folder).parent
        return SshShell(ssh, self._job.spec.account, jobs_folder, self.service.command_seconds)
