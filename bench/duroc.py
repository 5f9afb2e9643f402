"""A benchmark of how closely together subjobs start, and of how a request's time grows.

Two sites with default settings share the subjobs, each of which prints the time. A subjob that
ends at once is cleaned up while others have yet to start, so the spread is also measured with a
program that keeps running.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from lab.ours import OurSite

FEW, MANY, WARM_UPS, RUNS = 2, 16, 1, 15
MAX_SPREAD_MS, MAX_RATIO = 100, 3
ENDS, KEEPS_RUNNING = "ends at once", "keeps running for 1 s"
PROGRAMS = {
    ENDS: '(executable=/bin/date)(arguments="+%s%N")',
    KEEPS_RUNNING: '(executable=/bin/sh)(arguments=-c "date +%s%N; exec sleep 1")',
}

Runs = dict[tuple[str, int], list[tuple[float, float]]]


def main() -> int:
    runs: Runs = {(program, count): [] for program in PROGRAMS for count in (FEW, MANY)}
    with tempfile.TemporaryDirectory() as top:
        east, west = (OurSite(Path(top, name)) for name in ("east", "west"))
        west.let_in(east)
        with east, west:
            for _ in range(WARM_UPS + RUNS):
                for (program, count), measured in runs.items():
                    sites = [east, west] * (count // 2)
                    measured.append(_run(PROGRAMS[program], sites, east.environment()))
    return _report({case: measured[WARM_UPS:] for case, measured in runs.items()})


def _run(program: str, sites: list[OurSite], environment: dict[str, str]) -> tuple[float, float]:
    """Return the whole command's time and the spread of the start times, in milliseconds."""
    subjobs = "".join(f"(&(resourceManagerContact={site.address}))" for site in sites)
    start = time.perf_counter()
    output = subprocess.check_output(
        ["globusrun", "-o", f"&{program}(+{subjobs})"], env=environment
    )
    duration, starts = time.perf_counter() - start, list(map(int, output.split()))
    if len(starts) != len(sites):
        raise SystemExit(f"{len(starts)} of {len(sites)} subjobs ran.")
    return duration * 1000, (max(starts) - min(starts)) / 1e6


def _report(runs: Runs) -> int:
    print(f"globusrun -o at two sites: the median of {RUNS} runs, and the worst")
    duration, spread = {}, {}
    for case, measured in runs.items():
        times, spreads = zip(*measured, strict=True)
        duration[case], spread[case] = statistics.median(times), statistics.median(spreads)
        print(
            f"  {case[1]:2} subjobs whose program {case[0]}: {duration[case]:4.0f} ms "
            f"({max(times):.0f}); they start within {spread[case]:.0f} ms ({max(spreads):.0f})"
        )
    ratio = duration[ENDS, MANY] / duration[ENDS, FEW]
    print(f"  the ratio is {ratio:.1f}; the targets are under {MAX_RATIO}, and {MAX_SPREAD_MS} ms")
    return 0 if ratio < MAX_RATIO and max(spread.values()) < MAX_SPREAD_MS else 1


if __name__ == "__main__":
    sys.exit(main())
