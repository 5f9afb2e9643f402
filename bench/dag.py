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

SIZES, RUNS, MAX_RATIO = (1000, 10_000), 3, 10
WIDTH = 100


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float  # of the command alone
    megabytes: float  # the command's peak memory


def main() -> int:
    costs = {size: list[Cost]() for size in SIZES}
    for _ in range(RUNS):
        for size in SIZES:
            with gauges.new_site() as site:
                costs[size].append(_cost(site, size))
    small, large = ([*map(statistics.median, zip(*runs, strict=True))] for runs in costs.values())
    ratios = [after / before for before, after in zip(small, large, strict=True)]
    print(
        "| Nodes | Seconds | The command's CPU seconds | Its peak memory, MB |\n|---|---|---|---|"
    )
    for name, figures in zip((*SIZES, "Ratio"), (small, large, ratios), strict=True):
        print(f"| {name} | {' | '.join(f'{figure:.1f}' for figure in figures)} |")
    return int(max(ratios) > MAX_RATIO)


def _cost(site: OurSite, size: int) -> Cost:
    """Run a workflow. Each node has two parents in the layer above, and its output is fetched."""
    folder = site.folder.with_name("work")
    (folder / "out").mkdir(parents=True)
    (folder / "node.sub").write_text(
        "executable = /bin/echo\ntransfer_executable = false\narguments = $(JOB)\n"
        "output = out/$(JOB)\nqueue\n"
    )
    lines = [f"JOB n{number} node.sub" for number in range(size)]
    for number in range(WIDTH, size):
        neighbour = number - number % WIDTH + (number + 1) % WIDTH
        lines.append(f"PARENT n{number - WIDTH} n{neighbour - WIDTH} CHILD n{number}")
    (folder / "work.dag").write_text("\n".join(lines))
    start = time.monotonic()
    command = subprocess.Popen(
        ["gramway", "dag", "work.dag"],
        cwd=folder,
        env=site.environment(),
        stdout=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(command.pid, 0)
    seconds = time.monotonic() - start
    outputs = [
        file for file in Path(folder, "out").iterdir() if file.read_text() == f"{file.name}\n"
    ]
    if status or len(outputs) != size or gauges.count_jobs(site, "true") != size:
        raise SystemExit("The workflow failed, or some outputs are missing.")
    return Cost(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000)


if __name__ == "__main__":
    sys.exit(main())
