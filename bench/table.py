"""Benchmark results, as a Markdown table and as a plot."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

RATE = "/s"
HEAD = "| Work | Peer | Peer's figure | gramway | Ratio | Target |\n|---|---|---|---|---|---|"


@dataclass(frozen=True)
class Row:
    """One kind of work, measured for a peer and for gramway."""

    work: str
    theirs: Sequence[float]
    ours: Sequence[float]
    target: float | None = None  # the lowest acceptable ratio
    limit: float | None = None  # the limit on gramway's worst figure
    unit: str = " ms"
    peer: str = "GRAM5"

    @property
    def ratio(self) -> float:
        """The ratio of the medians. Above 1, gramway is faster."""
        ratio = statistics.median(self.theirs) / statistics.median(self.ours)
        return 1 / ratio if self.unit == RATE else ratio

    @property
    def is_met(self) -> bool:
        return self.ratio >= (self.target or 0) and max(self.ours) <= (self.limit or float("inf"))

    def __str__(self) -> str:
        target = f"{self.limit:g}{self.unit}" if self.limit else f"{self.target or 0:g}"
        target = "" if target == "0" else target if self.is_met else f"**{target}: missed**"
        figures = (with_spread(values, self.unit) for values in (self.theirs, self.ours))
        return f"| {' | '.join([self.work, self.peer, *figures, rounded(self.ratio), target])} |"


def rounded(value: float) -> str:
    digits = 0 if value >= 100 or isinstance(value, int) else 1 if value >= 2 else 2
    return f"{value:,.{digits}f}"


def with_spread(values: Sequence[float], unit: str) -> str:
    spread = f" ({rounded(min(values))} to {rounded(max(values))})" if len(values) > 1 else ""
    return f"{rounded(statistics.median(values))}{unit}{spread}"


def plot(rows: Sequence[Row], path: Path) -> None:
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    rows = [row for row in rows if row.target]
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "gramway", "font.size": 9})
    axes = (figure := Figure((9, 0.3 * len(rows) + 1), layout="constrained")).subplots()
    names = [f"{row.work}, against {row.peer}".replace("`", "") for row in rows]
    colours = ["#3a76af" if row.is_met else "#d9822b" for row in rows]
    axes.barh(names, [row.ratio - 1 for row in rows], left=1, color=colours)
    axes.scatter([row.target or 0 for row in rows], names, marker="|", s=250, color="black")
    for name, row in zip(names, rows, strict=True):
        end = max(row.ratio, row.target or 0)
        axes.annotate(rounded(row.ratio), (end, name), (5, -3), textcoords="offset points")
    axes.set(xscale="log", xlabel="Times as fast. A black mark is the target; orange misses it.")
    axes.set_xticks(
        [0.5, 1, 2, 5, 10, 20, 50, 100], ["0.5", "1", "2", "5", "10", "20", "50", "100"]
    )
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})
