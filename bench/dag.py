"""A workflow of 1,000 nodes and one of 10,000, each at a new site with default settings."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from bench import gauges
from lab.ours import OurSite

SIZES, RUNS, MOST_RATIO = (1000, 10_000), 3, 10
WIDTH = 100


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float  # this and the next are the command's own
    megabytes: float


def main() -> int:
    costs = {size: list[Cost]() for size in SIZES}
    for _ in range(RUNS):
        for size in SIZES:
            with gauges.new_site() as site:
                costs[size].append(_cost(site, size))
    small, large = ([*map(statistics.median, zip(*each, strict=True))] for each in costs.values())
    ratios = [after / before for before, after in zip(small, large, strict=True)]
    print(
        "| Nodes | Seconds | The command's CPU seconds | Its peak memory, MB |\n|---|---|---|---|"
    )
    for name, figures in zip((*SIZES, "Ratio"), (small, large, ratios), strict=True):
        print(f"| {name} | {' | '.join(f'{each:.1f}' for each in figures)} |")
    return int(max(ratios) > MOST_RATIO)


def _cost(site: OurSite, size: int) -> Cost:
    """Each node has two parents in the layer above, and its output comes home."""
    folder = site.folder.with_name("work")
    (folder / "out").mkdir(parents=True)
    (folder / "node.sub").write_text(
        "executable = /bin/echo\ntransfer_executable = false\narguments = $(JOB)\n"
        "output = out/$(JOB)\nqueue\n"
    )
    lines = [f"JOB n{number} node.sub" for number in range(size)]
    for number in range(WIDTH, size):
        beside = number - number % WIDTH + (number + 1) % WIDTH
        lines.append(f"PARENT n{number - WIDTH} n{beside - WIDTH} CHILD n{number}")
    (folder / "work.dag").write_text("\n".join(lines))
    start = time.monotonic()
    command = subprocess.Popen(
        ["gramway", "dag", "work.dag"],
        cwd=folder,
        env=site.environment(),
        stdout=subprocess.DEVNULL,
    )
    _, status, used = os.wait4(command.pid, 0)
    seconds = time.monotonic() - start
    outputs = [
        each for each in Path(folder, "out").iterdir() if each.read_text() == f"{each.name}\n"
    ]
    if status or len(outputs) != size or gauges.count_jobs(site, "true") != size:
        raise SystemExit("The workflow went wrong.")
    return Cost(seconds, used.ru_utime + used.ru_stime, used.ru_maxrss / 1000)


if __name__ == "__main__":
    sys.exit(main())
