"""How long Debian's `globus-job-run SITE /bin/true` takes at a stock site and at ours.

Both sites share one network namespace, with the tuning that suits stock best. Ours has its
default settings. Runs alternate, so that drift in the machine's speed hits both alike.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from lab import stock
from lab.ours import OurSite

WARM_UPS, RUNS = 2, 30
TARGET = 3.0


def main() -> int:
    if missing := stock.missing_for_site():
        print(f"This benchmark {missing}.", file=sys.stderr)
        return 2
    with (
        stock.StockSite() as theirs,
        tempfile.TemporaryDirectory() as top,
        OurSite(Path(top), enter=theirs.enter) as ours,
    ):
        sites = {
            "stock GRAM5": (stock.ADDRESS, theirs.environment()),
            "gramway": (ours.address, ours.environment(stock=True)),
        }
        times: dict[str, list[float]] = {name: [] for name in sites}
        for _ in range(WARM_UPS + RUNS):
            for name, (address, environment) in sites.items():
                command = [*theirs.enter, "globus-job-run", address, "/bin/true"]
                times[name].append(_milliseconds(command, environment))
    return _report({name: measured[WARM_UPS:] for name, measured in times.items()})


def _milliseconds(command: list[str], environment: dict[str, str]) -> float:
    start = time.perf_counter()
    subprocess.run(command, env=environment, check=True)
    return (time.perf_counter() - start) * 1000


def _report(times: dict[str, list[float]]) -> int:
    print(f"stock globus-job-run /bin/true, {RUNS} runs each, {os.cpu_count()} cores")
    medians = {name: statistics.median(measured) for name, measured in times.items()}
    for name, measured in times.items():
        print(f"  {name:12} {medians[name]:6.0f} ms  ({min(measured):.0f} to {max(measured):.0f})")
    ratio = medians["stock GRAM5"] / medians["gramway"]
    print(f"  gramway is {ratio:.1f} times as fast; the target is {TARGET:g}")
    return 0 if ratio >= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
