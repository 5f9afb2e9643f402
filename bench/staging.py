"""A benchmark of how staging's memory grows with file size, and its time with the file count.

`gramway run` sends files to a site with default settings, and fetches them back.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from lab.ours import OurSite

SMALL, LARGE = 64 << 20, 2 << 30
FEW, MANY, RUNS = 200, 2000, 5
RESULTS = 500
MAX_MEMORY_RATIO, MAX_TIME_RATIO = 1.1, MANY / FEW


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        top = Path(name)
        is_flat = _report_memory(top)
        with OurSite(top / "many") as ours:
            is_linear = _report_time(ours, top)
            _report_submit_file(ours, top)
    return 0 if is_flat and is_linear else 1


def _round_trip(site: OurSite, folder: Path) -> subprocess.Popen[bytes]:
    arguments = ["gramway", "run", "--in", "in", "--out", "out/", "/bin/mv", "in", "out"]
    return subprocess.Popen(arguments, env=site.environment(), cwd=folder, stdin=subprocess.DEVNULL)


def _check(process: subprocess.Popen[bytes], folder: Path) -> None:
    if process.wait() or subprocess.call(["diff", "-rq", folder / "in", folder / "out"]):
        raise SystemExit("The files did not come back as they were.")
    subprocess.check_call(["rm", "-r", folder / "out"])


def _report_memory(top: Path) -> bool:
    print("One file, in and out: peak memory in MiB")
    peaks = {}
    for size in (SMALL, LARGE):
        (folder := top / str(size) / "in").mkdir(parents=True)
        with (folder / "file").open("wb") as file:
            file.writelines(os.urandom(1 << 20) for _ in range(size >> 20))
        with OurSite(top / f"site-{size}") as site:  # a new site, since a peak cannot be reset
            start, command = time.perf_counter(), _round_trip(site, folder.parent)
            peaks[size] = _peaks(site, command)
            seconds = time.perf_counter() - start
        _check(command, folder.parent)
        (folder / "file").unlink()
        figures = ", ".join(f"{name} {peak:.0f}" for name, peak in peaks[size].items())
        print(f"  {size >> 20:5} MiB: {figures}; {2 * size / seconds / (1 << 20):.0f} MiB/s")
    ratio = max(peaks[LARGE][name] / peak for name, peak in peaks[SMALL].items())
    print(f"  the worst ratio is {ratio:.2f}; the target is {MAX_MEMORY_RATIO}")
    return ratio <= MAX_MEMORY_RATIO


def _peaks(site: OurSite, command: subprocess.Popen[bytes]) -> dict[str, float]:
    """Return each process's peak memory, read from the kernel for as long as it runs."""
    peaks = dict.fromkeys(["command", "gatekeeper", "manager"], 0.0)
    (waiter := threading.Thread(target=command.wait)).start()
    while waiter.is_alive():
        pids = [("command", command.pid), ("gatekeeper", site.gatekeeper().pid)]
        for name, pid in pids + [("manager", manager.pid) for manager in site.managers()]:
            with suppress(OSError, IndexError, psutil.Error):
                status = Path(f"/proc/{pid}/status").read_text()
                peaks[name] = max(peaks[name], int(status.split("VmHWM:")[1].split()[0]) / 1024)
        waiter.join(0.02)
    return peaks


def _report_time(ours: OurSite, top: Path) -> bool:
    times: dict[int, list[float]] = {FEW: [], MANY: []}
    for count in times:
        (folder := top / str(count) / "in").mkdir(parents=True)
        for number in range(count):
            (folder / str(number)).write_bytes(os.urandom(1024))
    for _ in range(RUNS):
        for count, measured in times.items():
            start, command = time.perf_counter(), _round_trip(ours, top / str(count))
            command.wait()
            measured.append(time.perf_counter() - start)
            _check(command, top / str(count))
    few, many = (statistics.median(times[count]) for count in (FEW, MANY))
    print(f"Files of 1 KiB, in and out: the median of {RUNS} runs")
    print(f"  {FEW}: {few:.2f} s; {MANY}: {many:.2f} s")
    print(f"  the ratio is {many / few:.1f}; the target is at most {MAX_TIME_RATIO:g}")
    return many / few <= MAX_TIME_RATIO


def _report_submit_file(ours: OurSite, top: Path) -> None:
    """Compare a submit file with `--out`, for one job that makes many small files."""
    (program := top / "make").write_text(
        f"#!/bin/sh\nfor n in $(seq {RESULTS}); do echo $n >r$n; done"
    )
    program.chmod(0o755)
    (top / "job.sub").write_text(f"executable = {program}\nqueue\n")
    methods = {"--out": ["--out", "r*", "../make"], "a submit file": ["-f", "../job.sub"]}
    times: dict[str, list[float]] = {method: [] for method in methods}
    for _ in range(RUNS):
        for method, arguments in methods.items():
            folder, start = tempfile.mkdtemp(dir=top), time.perf_counter()
            command = ["gramway", "run", "--no-stdin", *arguments]
            subprocess.run(command, env=ours.environment(), cwd=folder, check=True)
            times[method].append(time.perf_counter() - start)
            if len(os.listdir(folder)) != RESULTS:
                raise SystemExit("Some results did not arrive.")
    named, listed = map(statistics.median, times.values())
    print(f"A job with {RESULTS} results: the median of {RUNS} runs")
    print(f"  --out: {named:.2f} s; a submit file: {listed:.2f} s; a ratio of {listed / named:.2f}")


if __name__ == "__main__":
    sys.exit(main())
