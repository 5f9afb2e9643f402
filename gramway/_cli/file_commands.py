"""The `gramway` commands for a job's files and streams, which work while it runs."""

import os
import queue
import sys
import threading
from argparse import Namespace
from collections.abc import Iterator
from datetime import datetime
from functools import partial
from pathlib import Path

from clients.globus.job_control import print_output
from clients.jobs import kept_output, transfers
from clients.jobs.https_job import AnyJob
from clients.jobs.requests import STREAMS
from clients.jobs.stdin_forwarder import forward_input, has_input
from clients.jobs.watch import wait_for_end
from clients.terminal.command import complain
from gass.console import Console
from gass.http import CHUNK_BYTES
from gram.errors import Code, GramError
from gram.messages import OutputRequest
from gramway._cli.naming import exits_with_gram_code, live_job, named_job, named_site, print_json
from gramway._cli.submit_commands import conclude
from rsl.errors import printable

_MARKS = {"folder": "/", "link": "@"}


@exits_with_gram_code
def ls(given: Namespace) -> int:
    entries = live_job(given, "list a job's files").list_folder(given.path)
    if given.json:
        print_json(entries)
        return 0
    for each in entries:
        modified = datetime.fromisoformat(each["modified"]).astimezone()
        details = f"{each['size']:>13,}  {modified:%Y-%m-%d %H:%M}  " * given.long
        print(f"{details}{printable(each['name'])}{_MARKS.get(each['kind'], '')}")
    return 0


@exits_with_gram_code
def get(given: Namespace) -> int:
    job = live_job(given, "give out a job's files")
    if given.local == "-":
        print_output(job.read_file(given.remote, OutputRequest("")))
    else:
        usual = Path(given.remote).name if given.remote.endswith("/") else ""
        transfers.get(job, given.remote, given.local or usual or ".")
    return 0


@exits_with_gram_code
def put(given: Namespace) -> int:
    job = live_job(given, "take files for a running job")
    if given.local == "-":
        job.write_file(given.remote, iter(partial(os.read, 0, CHUNK_BYTES), b""))
    else:
        transfers.put(job, Path(given.local), given.remote)
    return 0


@exits_with_gram_code
def logs(given: Namespace) -> int:
    if given.path is None:
        for job in kept_output.writers(named_job(given)):
            _show_streams(given, job, follow=given.follow)
    else:
        wanted = OutputRequest("", lines=given.lines, follow=given.follow)
        print_output(live_job(given, "give out a job's files").read_file(given.path, wanted))
    return 0


@exits_with_gram_code
def attach(given: Namespace) -> int:
    job = live_job(given, "let a console join a job")
    if not job.status().state.is_final and not given.no_stdin and has_input(0):
        if job.facts["interactive"]:
            forward_input(0, job)
        else:
            complain("gramway: the job takes no input, so this only watches")
    try:
        _show_streams(given, job, follow=True)
        return conclude(wait_for_end(job))
    except KeyboardInterrupt:
        complain("gramway: detached; the job runs on")
        raise


def _show_streams(given: Namespace, job: AnyJob, *, follow: bool) -> None:
    """Each on our own stream of that name. It is enough that the site has one of them."""
    ends: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()

    def show(pieces: Iterator[bytes], descriptor: int) -> None:
        try:
            console = Console(descriptor, on_broken=lambda _: None)
            for data in pieces:
                console.show(data)
            ends.put(None)
        except (GramError, OSError) as error:
            ends.put(error)

    for name, file in zip(STREAMS, (sys.stdout, sys.stderr), strict=True):
        pieces = kept_output.read(
            job, named_site(given), OutputRequest(name, 0, given.lines, follow)
        )
        threading.Thread(target=show, args=[pieces, file.fileno()], daemon=True).start()
    missing = []
    for error in filter(None, (ends.get() for _ in STREAMS)):
        if not isinstance(error, GramError) or error.code != Code.OUTPUT_NOT_KEPT:
            raise error
        missing.append(error)
    if len(missing) == len(STREAMS):
        raise max(missing, key=str)  # that of stdout
