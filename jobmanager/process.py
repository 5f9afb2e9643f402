"""The job manager process, which runs as a job's account and does the gatekeeper's assignments.

Started by: the launcher, with a fork and no exec, when the gatekeeper asks.
Runs as:    the job's account.
Owns:       the job's folder, for as long as it holds the lock there.
If killed:  the job keeps running, and the gatekeeper asks for another manager.

When the job only has to wait, the manager returns it to the gatekeeper. If the job has left no
thread or open file, the manager then offers to do other work for the same owner, and so it does
after a frequent action. It exits when the gatekeeper's socket closes.
"""

import gc
import importlib
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from adapters.errors import Unavailable
from adapters.service import Service
from common import linux
from gram.attributes import Attributes
from gram.description import describe
from gram.errors import Code, GramError
from jobmanager.actions import (
    cache,
    folder_removal,
    kept_output,
    live_files,
    live_input,
    messages,
    progress,
    results,
    task_results,
    tasks,
)
from jobmanager.actions.scheduler_queries import describe_service, find_home, poll_scheduler
from jobmanager.link import ExitManager, Link, StartWaiting
from jobmanager.manager import Manager
from jobmanager.model.copying import replace
from jobmanager.model.protocol import FREQUENT_ACTIONS, Action, Outcome, Wait
from jobmanager.runners.scheduler import refusal_as_failure
from jobmanager.workspace.checks import check_dry_run
from jobmanager.workspace.file_watcher import FileWatcher
from jobmanager.workspace.layout import Workspace
from rsl.parser import parse

_SAMPLE_REQUEST = "&(executable=/bin/true)(stdout=https://localhost:1/dev/stdout)"
_YOUNG_OBJECTS = 3000  # With the launcher's threshold, old jobs' garbage would take 25 MB.


def preload(services: Iterable[Service]) -> None:
    """Do once, before any fork, what each manager would otherwise do for itself."""
    describe(Attributes(parse(_SAMPLE_REQUEST)), Path("/"), 0)  # This compiles many patterns.
    "localhost".encode("idna")
    if any(service.ssh for service in services):
        importlib.import_module("jobmanager.workspace.sftp_disk")


def main(connection: socket.socket) -> None:
    gc.set_threshold(_YOUNG_OBJECTS)
    with suppress(ExitManager):
        link = Link(connection)
        while _do_assignment(link):
            _await_next_job(link)
        if link.assignment.action is not Action.MANAGE:  # A job's lock lasts until the exit.
            link.await_hang_up()


def _do_assignment(link: Link) -> bool:
    """Do the present assignment, and return True if this manager can take another."""
    action = link.assignment.action
    if action is Action.MANAGE:
        try:
            Manager(link).run()
        except StartWaiting as waiting:
            wait, watched = waiting.wait, waiting.watched
        return _send_wait(link, wait, watched)
    if action in _POLLS:
        _POLLS[action](link, **link.assignment.options)
    elif not _run_action(link):
        return False
    return action in FREQUENT_ACTIONS and _send_wait(link, Wait(link.job.revision))


def _send_wait(link: Link, wait: Wait, watched: int | None = None) -> bool:
    """Tell the gatekeeper that the work is done. Return whether this manager is free."""
    is_free = _is_clean([link.fileno(), watched, FileWatcher.shared])
    link.send(replace(wait, is_free=is_free), watched)
    if watched is not None:
        os.close(watched)
    return is_free


def _await_next_job(link: Link) -> None:
    """Wait for an assignment. Meanwhile reap job scripts, whose exit status is not needed."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    link.await_assignment()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)


def _is_clean(in_use: list[object]) -> bool:
    """True if no thread or descriptor is left but those in use. A failed transfer may leave one."""
    # The other four are the standard streams and the log.
    expected = 4 + sum(item is not None for item in in_use)
    with suppress(OSError):
        return threading.active_count() == 1 and linux.count_descriptors() == expected
    return False


def _run_action(link: Link) -> bool:
    """Do an action, and return True if it has succeeded."""
    assignment = link.assignment
    try:
        if assignment.action is Action.CACHE:
            cache.list_or_clear_cache(link, **assignment.options)
        elif assignment.action is Action.DESCRIBE:
            describe_service(link)
        elif assignment.action is Action.HOME:
            find_home(link)
        else:
            workspace, options = Workspace(assignment), dict(assignment.options)
            if (task := options.pop("task", None)) is not None:
                workspace = workspace.for_task(task)
            _JOB_ACTIONS[assignment.action](link, workspace, **options)
    except GramError as error:
        link.refuse(error)
    except (Unavailable, OSError) as error:
        link.refuse(GramError(Code.NOT_NOW, f"the site is temporarily unable to do that: {error}"))
    else:
        return True
    return False


def _dry_run(link: Link, workspace: Workspace) -> None:
    check_dry_run(workspace)
    if link.job.is_batch:
        with refusal_as_failure(workspace.host.scheduler):
            workspace.host.scheduler.dry_run(workspace.batch_job)
    link.send(Outcome())


_POLLS: dict[Action, Callable[..., None]] = {
    Action.POLL: poll_scheduler,
    Action.PROGRESS: progress.poll_progress,
    Action.OUTPUT_SIZES: kept_output.measure,
    Action.REMOVE_FOLDERS: folder_removal.remove_folders,
}
_JOB_ACTIONS: dict[Action, Callable[..., None]] = {
    Action.CHECK: _dry_run,
    Action.OUTPUT: live_files.send_output,
    Action.READ: live_files.read_file,
    Action.LIST: live_files.list_folder,
    Action.RESULTS: results.send_results,
    Action.TASKS: tasks.list_tasks,
    Action.TASK_STATUS: tasks.send_status,
    Action.TASK_OUTPUT: tasks.send_output,
    Action.CANCEL_TASK: tasks.cancel_task,
    Action.TASK_RESULTS: task_results.send_task_results,
    Action.COLLECT_TASKS: task_results.collect_tasks,
    Action.WRITE: live_files.write_file,
    Action.INPUT: live_input.add_input,
    Action.COLLECT: messages.collect,
    Action.DELIVER: messages.deliver,
}
