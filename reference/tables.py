"""The lifecycle diagram, and the tables of errors, attributes and metrics."""

from types import SimpleNamespace
from typing import Any

from prometheus_client import Counter, Gauge, Histogram

from adapters import fork
from adapters.registry import BUILT_IN
from adapters.service import FORK
from gatekeeper.faces.monitor.metrics import Metrics
from gram.attributes import ATTRIBUTES, SCHEDULER_ATTRIBUTES
from gram.errors import Code
from jobmanager.model.lifecycle import INITIAL, TRANSITIONS
from reference.markdown import table


def lifecycle() -> str:
    arrows = (
        f"    {state.name} --> {next_state.name}: {event}\n"
        for (state, event), next_state in TRANSITIONS.items()
    )
    return f"```mermaid\nstateDiagram-v2\n    [*] --> {INITIAL.name}\n{''.join(arrows)}```\n"


def errors() -> str:
    rows = ([code.value, f"`{code.name}`", code.meaning] for code in Code)
    return table(["Code", "Name", "Meaning"], rows)


def attributes() -> str:
    honoured = {name: kind.honours for name, kind in BUILT_IN.items() if name != "pbs"}
    honoured[FORK] = fork.SUPPORTED
    rows = (
        [f"`{name}`", *("yes" if name in names else "" for names in honoured.values())]
        for name in ATTRIBUTES
        if name in SCHEDULER_ATTRIBUTES
    )
    return table(["Attribute", *honoured], rows)


def metrics() -> str:
    unused: Any = SimpleNamespace(services=())
    rows = (
        [
            f"`{metric._name}{'_total' if metric._type == 'counter' else ''}`",
            metric._type,
            ", ".join(metric._labelnames),
            metric._documentation,
        ]
        for metric in vars(Metrics(unused, unused, unused)).values()
        if isinstance(metric, Counter | Gauge | Histogram)
    )
    return table(["Metric", "Kind", "Labels", "Meaning"], rows)
