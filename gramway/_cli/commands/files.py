"""The `gramway` commands for a job's output and files, which also work while the job runs."""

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
from clients.jobs.handle import JobHandle, wait_for_end
from clients.jobs.requests import STREAMS
from clients.jobs.stdin_forwarder import forward_input, has_input
from gass.console import Console
from gass.files import CHUNK_BYTES
from gram.attempts import attempts_in, output_of
from gram.errors import Code, GramError
from gram.messages import OutputRequest
from gramway._cli.flags import JSON, flag, number_flag, switch
from gramway._cli.lookup import named_https_job, named_job, named_site
from gramway._cli.reporting import job_command, print_json, report_end, warn
from rsl.errors import printable

_MARKS = {"folder": "/", "link": "@"}

_Outcomes = queue.SimpleQueue[tuple[str, Exception | None]]  # each stream's name and error


@job_command(
    "-f",
    flag("[FILE]", "the file to show (default: stdout and stderr)", dest="path"),
    switch("-f --follow", "keep showing new output until the job ends"),
    number_flag("-n N", "show only the last N lines", dest="lines"),
    number_flag("--attempt N", "show only the output of the job's Nth attempt"),
)
def logs(args: Namespace) -> None:
    if args.attempt is not None:
        _show_attempt(args)
    elif args.path is None:
        for job in kept_output.writers(named_job(args)):
            _show_streams(args, job, _Outcomes(), follow=args.follow)
    else:
        request = OutputRequest("", lines=args.lines, follow=args.follow)
        print_output(named_https_job(args, "serve a job's files").read_file(args.path, request))


@job_command(
    "",
    number_flag("-n N", "start with the last N lines of output", dest="lines"),
    switch("--no-stdin", "only show the output, and send no input"),
)
def attach(args: Namespace) -> int:
    job = named_https_job(args, "attach a terminal to a job")
    outcomes = _Outcomes()
    if not job.status().state.is_final and not args.no_stdin and has_input(0):
        if job.fields["interactive"]:
            forward_input(0, job, lambda error: outcomes.put(("stdin", error)))
        else:
            warn("the job takes no input, so this only shows its output")
    try:
        _show_streams(args, job, outcomes, follow=True)
        return report_end(wait_for_end(job))
    except KeyboardInterrupt:
        warn("detached; the job keeps running")
        raise


def _show_attempt(args: Namespace) -> None:
    if args.path or args.follow or args.lines is not None:
        raise GramError(Code.UNSUPPORTED_VALUE, "--attempt takes no FILE, -f or -n; remove that")
    job = named_https_job(args, "list a job's attempts")
    job.status()
    if not 1 <= args.attempt <= len(attempts := attempts_in(job.fields)):
        message = f"the job has no attempt {args.attempt}; gramway status lists its attempts"
        raise GramError(Code.OUTPUT_NOT_KEPT, message)
    missing: list[str] = []
    for name, file in zip(STREAMS, (sys.stdout, sys.stderr), strict=True):
        try:
            file.buffer.writelines(job.peek_part(name, *output_of(attempts, args.attempt, name)))
            file.flush()
        except GramError as error:
            if error.code != Code.OUTPUT_NOT_KEPT or missing:  # The site need only have one.
                raise
            missing.append(name)


def _show_streams(args: Namespace, job: JobHandle, outcomes: _Outcomes, *, follow: bool) -> None:
    """Copy the job's stdout and stderr to this command's. The site need only have one of them."""

    def show(name: str, chunks: Iterator[bytes], descriptor: int) -> None:
        try:
            console = Console(descriptor, on_broken=lambda _: None)
            for data in chunks:
                console.show(data)
            outcomes.put((name, None))
        except (GramError, OSError) as error:
            outcomes.put((name, error))

    for name, file in zip(STREAMS, (sys.stdout, sys.stderr), strict=True):
        chunks = kept_output.read(job, named_site(args), OutputRequest(name, 0, args.lines, follow))
        threading.Thread(target=show, args=[name, chunks, file.fileno()], daemon=True).start()
    missing = {}
    for name, error in (outcomes.get() for _ in STREAMS):
        if isinstance(error, GramError) and error.code == Code.OUTPUT_NOT_KEPT:
            missing[name] = error
        elif error:
            raise error
    if len(missing) == len(STREAMS):
        raise missing["stdout"]


@job_command(
    "",
    JSON,
    flag("[PATH]", "the folder to list (default: the job's directory)", default="."),
    switch("-l", "also show sizes and modification times", dest="long"),
)
def ls(args: Namespace) -> None:
    entries = named_https_job(args, "list a job's files").list_folder(args.path)
    if args.json:
        print_json(entries)
        return
    for entry in entries:
        modified = datetime.fromisoformat(entry["modified"]).astimezone()
        details = f"{entry['size']:>13,}  {modified:%Y-%m-%d %H:%M}  " if args.long else ""
        print(f"{details}{printable(entry['name'])}{_MARKS.get(entry['kind'], '')}")


@job_command(
    "state.ckpt",
    flag("REMOTE", "the job's file, or a folder with / at its end"),
    flag("[LOCAL]", "where to save it (default: its own name); - is standard output"),
)
def get(args: Namespace) -> None:
    job = named_https_job(args, "serve a job's files")
    if args.local == "-":
        print_output(job.read_file(args.remote, OutputRequest("")))
    else:
        default = Path(args.remote).name if args.remote.endswith("/") else ""
        transfers.get(job, args.remote, args.local or default or ".")


@job_command(
    "stop.txt",
    flag("LOCAL", "the file to upload; - is standard input"),
    flag("[REMOTE]", "its path in the job's directory (default: its own name)", default="."),
)
def put(args: Namespace) -> None:
    if args.local == "-" and args.remote == ".":
        raise GramError(Code.STAGING_IN, "standard input has no name; give REMOTE after the -")
    job = named_https_job(args, "accept files for a running job")
    if args.local == "-":
        job.write_file(args.remote, iter(partial(os.read, 0, CHUNK_BYTES), b""))
    else:
        transfers.put(job, Path(args.local), args.remote)
