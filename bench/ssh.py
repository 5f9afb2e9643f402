"""A benchmark of an SSH site beside plain `ssh` and `rsync`, on a link with a delay.

    python -m bench.ssh [ROUND_TRIP_MILLISECONDS] [ROUNDS]

Both sides use one master connection, which has logged in before. The two take turns.
"""

import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from bench.table import HEAD, Row
from lab import login_node, schedulers
from lab.login_node import Laptop, LoginNode

FILES, FOLDERS = 5000, 50
SUBMIT_MARGIN_MILLISECONDS = 1500

_SCRIPT = "#!/bin/sh\n#SBATCH --time=1\ntrue\n"


def timed(laptop: Laptop, *command: str) -> float:
    start = time.perf_counter()
    subprocess.run(
        command,
        env=laptop.attended,
        cwd=laptop.home,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        check=True,
    )
    return 1000 * (time.perf_counter() - start)


def compare(
    laptop: Laptop, theirs: list[str], ours: list[str], rounds: int
) -> tuple[list[float], list[float]]:
    """Time two commands in turn. The first round is not counted, and no job overlaps the next."""
    pairs = []
    for number in range(rounds + 1):
        pairs.append((timed(laptop, *theirs), timed(laptop, *ours)))
        timed(laptop, "gramway", "wait", "--all")
        # The clean-up follows a job's end. Slurm starts jobs once a second, so the rounds are
        # spread evenly over that second.
        time.sleep(1.5 + number / rounds)
    return [pair[0] for pair in pairs[1:]], [pair[1] for pair in pairs[1:]]


def make_files(laptop: Laptop) -> None:
    for home in (laptop.home, laptop.remote_home):
        (home / "job.sbatch").write_text(_SCRIPT)
    for number in range(FILES):
        path = Path(laptop.home, "data", str(number % FOLDERS), f"{number}.dat")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(os.urandom(1000))
    with laptop.config.open("a") as config:
        config.write(
            f"  ControlMaster auto\n  ControlPath {laptop.home}/%n\n  ControlPersist yes\n"
        )


def main(milliseconds: int = 50, rounds: int = 9) -> None:
    if missing := login_node.missing():
        raise SystemExit(f"This benchmark {missing}.")
    os.umask(0o022)
    with ExitStack() as stack:
        slurm = stack.enter_context(schedulers.cluster("slurm"))
        node = LoginNode(stack, slurm.environment, milliseconds / 1000)
        # rsync cannot work through a start-up file that prints something.
        laptop = stack.enter_context(node.laptop(node.add_account()))
        (laptop.remote_home / ".bashrc").write_text("")
        make_files(laptop)
        sbatch = ["ssh", "hpc", f"SLURM_CONF={slurm.environment['SLURM_CONF']}", "sbatch"]
        run, submit = (["gramway", verb, "-r", "ssh://hpc"] for verb in ("run", "submit"))
        waits = compare(laptop, [*sbatch, "--wait", "job.sbatch"], [*run, "true"], rounds)
        submits = compare(laptop, [*sbatch, "job.sbatch"], [*submit, "job.sbatch"], rounds)
        rsync = ["rsync", "-a", "data", "hpc:"]
        folders = compare(laptop, rsync, [*submit, "--in", "data", "true"], rounds)
    limit = round(min(submits[0])) + SUBMIT_MARGIN_MILLISECONDS
    rows = [
        Row("`gramway run true`", *waits, target=1, peer="`ssh sbatch --wait`"),
        Row("`gramway submit job.sbatch`", *submits, limit=limit, peer="`ssh sbatch`"),
        Row(f"`submit --in` of {FILES:,} unchanged files", *folders, target=0.33, peer="`rsync`"),
    ]
    print(f"A round trip takes {milliseconds} ms.\n", HEAD, *rows, sep="\n")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
