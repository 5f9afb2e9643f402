"""The evaluation of a job's Requirements and Rank against a site's description of a queue."""

from collections.abc import Mapping
from dataclasses import dataclass

from clients.broker.matcher import RuledOut
from clients.broker.site_query import QueueOffer
from clients.condor.classad.evaluation import evaluate
from clients.condor.classad.syntax import Constant, Expression, names_in
from clients.condor.classad.values import UNDEFINED, Special, Value, truth
from rsl.errors import printable

_ARCHITECTURES = {"x86_64": "X86_64", "i686": "INTEL", "i386": "INTEL"}
_MAX_SHOWN = 8


@dataclass(frozen=True)
class JobAd:
    """A job's ClassAd."""

    attributes: Mapping[str, Expression]  # by lower-case name; may have requirements and rank

    def rank(self, offer: QueueOffer) -> float:
        """Return the offer's Rank. Raises `RuledOut` unless Requirements is exactly true."""
        machine = machine_ad(offer)
        requirements = self.attributes.get("requirements", Constant(True))
        result = truth(evaluate(requirements, self.attributes, machine))
        if result is not True:
            mentioned = dict.fromkeys(names_in(requirements))
            names = [name for name in mentioned if name not in self.attributes]
            values = (
                f"{name} is {_format_value(machine.get(name, UNDEFINED))}"
                for name in names[:_MAX_SHOWN]
            )
            details = ", ".join(filter(None, [*values, offer.service_error]))
            where = f", where {details}" if details else ""
            raise RuledOut(printable(f"Requirements is {_format_value(result)}{where}"))
        rank = evaluate(self.attributes.get("rank", Constant(0)), self.attributes, machine)
        return float(rank) if isinstance(rank, int | float) and rank == rank else 0


def machine_ad(offer: QueueOffer) -> dict[str, Value]:
    """Return an offer as a machine ClassAd, with HTCondor's names and units."""
    facts, added = offer.facts, {name.lower(): value for name, value in offer.added_facts.items()}
    ad = {"name": offer.site, "machine": offer.contact.host, "queue": offer.queue.name}
    ad |= {"hasfiletransfer": True, **added, **facts}  # type: ignore[dict-item]
    changed: dict[str, Value] = {}
    if "arch" in facts:
        changed["arch"] = _ARCHITECTURES.get(str(facts["arch"]), str(facts["arch"]))
    if "opsys" in facts:
        changed["opsys"] = str(facts["opsys"]).upper()
    if "disk" in facts:
        changed["disk"] = facts["disk"] << 10
    if "cpus" in facts:  # HTCondor counts the CPUs of one host.
        changed["cpus"] = changed["totalcpus"] = facts["cpus"] // (facts.get("hosts") or 1)
    return {
        name: tuple(value) if isinstance(value, list) else value for name, value in ad.items()
    } | changed


def _format_value(value: Value) -> str:
    if isinstance(value, Special):
        return value.value
    return f'"{value}"' if isinstance(value, str) else str(value).lower()
