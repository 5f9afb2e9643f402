"""The evaluation of a job's Requirements and Rank against a site's description of a queue."""

from collections.abc import Mapping
from typing import Any

from clients.broker.matcher import RuledOut
from clients.broker.site_query import QueueOffer
from gram.classad.evaluation import evaluate
from gram.classad.syntax import Constant, Expression, names_in
from gram.classad.values import UNDEFINED, Special, Value, truth
from rsl.errors import printable

_ARCHITECTURES = {"x86_64": "X86_64", "i686": "INTEL", "i386": "INTEL"}
_MAX_SHOWN = 8


def rank_of(job_ad: Mapping[str, Expression], offer: QueueOffer) -> float:
    """Return the offer's Rank. Raises `RuledOut` unless Requirements is exactly true.

    The job's ClassAd has its attributes by lower-case name, and may have requirements and rank.
    """
    machine = _machine_ad(offer)
    requirements = job_ad.get("requirements", Constant(True))
    result = truth(evaluate(requirements, job_ad, machine))
    if result is not True:
        names = [name for name in dict.fromkeys(names_in(requirements)) if name not in job_ad]
        values = (
            f"{name} is {_format_value(machine.get(name, UNDEFINED))}"
            for name in names[:_MAX_SHOWN]
        )
        details = ", ".join(filter(None, [*values, offer.service_error]))
        where = f", where {details}" if details else ""
        raise RuledOut(printable(f"Requirements is {_format_value(result)}{where}"))
    rank = evaluate(job_ad.get("rank", Constant(0)), job_ad, machine)
    return float(rank) if isinstance(rank, int | float) and rank == rank else 0


def _machine_ad(offer: QueueOffer) -> dict[str, Value]:
    """Return an offer as a machine ClassAd, with HTCondor's names and units."""
    facts, added = offer.facts, {name.lower(): value for name, value in offer.added_facts.items()}
    ad: dict[str, Any] = {"name": offer.site, "machine": offer.contact.host}
    ad |= {"queue": offer.queue.name, "hasfiletransfer": True, **added, **facts}
    if "arch" in facts:
        ad["arch"] = _ARCHITECTURES.get(str(facts["arch"]), str(facts["arch"]))
    if "opsys" in facts:
        ad["opsys"] = str(facts["opsys"]).upper()
    if "disk" in facts:
        ad["disk"] = facts["disk"] << 10
    if "cpus" in facts:  # HTCondor counts the CPUs of one host.
        ad["cpus"] = ad["totalcpus"] = facts["cpus"] // (facts.get("hosts") or 1)
    return {name: tuple(value) if isinstance(value, list) else value for name, value in ad.items()}


def _format_value(value: Value) -> str:
    if isinstance(value, Special):
        return value.value
    return f'"{value}"' if isinstance(value, str) else str(value).lower()
