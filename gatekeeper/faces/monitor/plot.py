"""A plot of counts over time, as stacked bars in SVG."""

import time
from collections.abc import Iterator

from twisted.web.template import Tag, tags

from gatekeeper.faces.monitor.markup import badge, style_of

_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM = 520, 150, 48, 8, 20


def plot(title: str, series: dict[str, list[int]], end: float, seconds: float) -> Tag:
    """Return a figure of the series, which cover the `seconds` before the time `end`."""
    columns = list(zip(*series.values(), strict=True))
    top = _round_up(max(map(sum, columns)))
    width, baseline = (_WIDTH - _LEFT) / len(columns), _HEIGHT - _BOTTOM
    scale = (baseline - _TOP) / top

    def bars() -> Iterator[Tag]:
        for index, column in enumerate(columns):
            x, y = _LEFT + index * width, float(baseline)
            for name, count in (pair for pair in zip(series, column, strict=True) if pair[1] > 0):
                y -= count * scale
                box = {"x": x, "y": y, "width": width - 1, "height": count * scale}
                yield _shape("rect", style_of(name), **box)(Tag("title")(f"{count:,} {name}"))

    def axes() -> Iterator[Tag]:
        for count in (0, top // 2, top):
            y = baseline - count * scale
            yield _shape("line", "rule", x1=_LEFT, x2=_WIDTH, y1=y, y2=y)
            yield _shape("text", "end", x=_LEFT - 6, y=y + 4)(f"{count:,}")
        for fraction, anchor in [(0, "start"), (0.5, "middle"), (1, "end")]:
            label = time.strftime("%a %H:%M UTC", time.gmtime(end - seconds * (1 - fraction)))
            x = _LEFT + fraction * (_WIDTH - _LEFT)
            yield _shape("text", anchor, x=x, y=_HEIGHT - 4)(label)

    drawing = Tag("svg")(
        *axes(), *bars(), viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", **{"aria-label": title}
    )
    legend = ([badge(name), " "] for name in series)
    return Tag("figure")(Tag("figcaption")(title), drawing, tags.p(*legend))


def _shape(name: str, kind: str, **coordinates: float) -> Tag:
    return Tag(name)(class_=kind, **{key: f"{value:.1f}" for key, value in coordinates.items()})


def _round_up(count: int) -> int:
    """Round up to 2, 4, 6 or 10 times a power of ten, for the top of an axis."""
    tops = (step * 10**power for power in range(20) for step in (2, 4, 6, 10))
    return int(next(top for top in tops if top >= count))
