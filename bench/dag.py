"""Workflows of 1,000 and 10,000 nodes, and the larger one's jobs by the library, at new sites.

python -m bench.dag [RUNS]
"""

import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import gramway
from bench import gauges
from bench.rig import connect
from lab.ours import OurSite

SIZES, MAX_RATIO = (1000, 10_000), 10
MAX_RATIO_TO_LIBRARY = 1.5
WIDTH = 100


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float  # of the command alone
    megabytes: float  # the command's peak memory


def main(runs: int = 3) -> int:
    costs = {size: list[Cost]() for size in SIZES}
    by_library = {"The same requests": list[float](), "Plain requests": list[float]()}
    for _ in range(runs):
        for size in SIZES:
            with gauges.new_site() as site:
                costs[size].append(_cost(site, size))
                requests = gauges.stored_requests(site)
        plain = [f"&(executable=/bin/echo)(arguments=n{number})" for number in range(SIZES[-1])]
        for seconds, texts in zip(by_library.values(), (requests, plain), strict=True):
            with gauges.new_site() as site:
                seconds.append(_library_seconds(site, texts))
    small, large = ([*map(statistics.median, zip(*each, strict=True))] for each in costs.values())
    ratios = [after / before for before, after in zip(small, large, strict=True)]
    print(
        "| Nodes | Seconds | The command's CPU seconds | Its peak memory, MB |\n|---|---|---|---|"
    )
    for name, figures in zip((*SIZES, "Ratio"), (small, large, ratios), strict=True):
        print(f"| {name} | {' | '.join(f'{figure:.1f}' for figure in figures)} |")
    print("\n| The jobs by the library | Seconds | The workflow's time, relative |\n|---|---|---|")
    medians = {name: statistics.median(seconds) for name, seconds in by_library.items()}
    for name, median in medians.items():
        print(f"| {name} | {median:.1f} | {large[0] / median:.2f} |")
    is_slow = large[0] / medians["The same requests"] > MAX_RATIO_TO_LIBRARY
    return int(max(ratios) > MAX_RATIO or is_slow)


def _library_seconds(site: OurSite, requests: list[str]) -> float:
    """Submit all jobs at once, and write the output of each to a file as soon as it has ended."""
    (folder := site.folder.with_name("out")).mkdir()

    def save(job: gramway.Job) -> None:
        (folder / job.id).write_bytes(job.output())

    start = time.monotonic()
    with connect(site) as client, ThreadPoolExecutor(4) as threads:
        list(threads.map(save, gramway.as_finished(client.submit_many(requests))))
    seconds = time.monotonic() - start
    if {file.read_text() for file in folder.iterdir()} != {f"n{n}\n" for n in range(len(requests))}:
        raise SystemExit("Some outputs are missing.")
    return seconds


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
    sys.exit(main(*map(int, sys.argv[1:])))
