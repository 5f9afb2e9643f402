"""The lifecycle, the errors, the attributes and the metrics."""

from types import SimpleNamespace
from typing import Any

from prometheus_client import Counter, Gauge, Histogram

from adapters import fork
from adapters.registry import BUILT_IN
from adapters.service import FORK
from gatekeeper.faces.monitor.metrics import Metrics
from gram.attributes import ATTRIBUTES, OF_SCHEDULERS
from gram.errors import Code
from jobmanager.model.lifecycle import INITIAL, TRANSITIONS
from reference.markdown import table


def lifecycle() -> str:
    arrows = (
        f"    {state.name} --> {following.name}: {event}\n"
        for (state, event), following in TRANSITIONS.items()
    )
    return f"```mermaid\nstateDiagram-v2\n    [*] --> {INITIAL.name}\n{''.join(arrows)}```\n"


def errors() -> str:
    rows = ([code.value, f"`{code.name}`", code.meaning] for code in Code)
    return table(["Code", "Name", "Meaning"], rows)


def attributes() -> str:
    honoured = {name: kind.honours for name, kind in BUILT_IN.items() if name != "pbs"}
    honoured[FORK] = fork.HONOURED
    rows = (
        [f"`{name}`", *("yes" * (name in each) for each in honoured.values())]
        for name in ATTRIBUTES
        if name in OF_SCHEDULERS
    )
    return table(["Attribute", *honoured], rows)


def metrics() -> str:
    unused: Any = SimpleNamespace(services=())
    rows = (
        [
            f"`{each._name}{'_total' * (each._type == 'counter')}`",
            each._type,
            ", ".join(each._labelnames),
            each._documentation,
        ]
        for each in vars(Metrics(unused, unused, unused)).values()
        if isinstance(each, Counter | Gauge | Histogram)
    )
    return table(["Metric", "Kind", "Labels", "Meaning"], rows)
