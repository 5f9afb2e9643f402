"""The `gramway ls`, `get` and `put` commands, which also work while a job runs."""

import os
from argparse import Namespace
from datetime import datetime
from functools import partial
from pathlib import Path

from clients.globus.job_control import print_output
from clients.jobs import transfers
from gass.http import CHUNK_BYTES
from gram.messages import OutputRequest
from gramway._cli.flags import JSON, flag, switch
from gramway._cli.lookup import named_https_job
from gramway._cli.reporting import job_command, print_json
from rsl.errors import printable

_MARKS = {"folder": "/", "link": "@"}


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
    job = named_https_job(args, "accept files for a running job")
    if args.local == "-":
        job.write_file(args.remote, iter(partial(os.read, 0, CHUNK_BYTES), b""))
    else:
        transfers.put(job, Path(args.local), args.remote)
