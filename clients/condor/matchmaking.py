"""A job's Requirements and Rank, held against what a site says of a queue."""

from collections.abc import Mapping
from dataclasses import dataclass

from clients.broker.matcher import RuledOut
from clients.broker.site_query import Offer
from clients.condor.classad.evaluation import evaluate
from clients.condor.classad.syntax import Constant, Expression, names_in
from clients.condor.classad.values import UNDEFINED, Special, Value, truth
from rsl.errors import printable

_ARCHITECTURES = {"x86_64": "X86_64", "i686": "INTEL", "i386": "INTEL"}
_MOST_SHOWN = 8


@dataclass(frozen=True)
class JobAd:
    attributes: Mapping[str, Expression]  # in lower case, and maybe with requirements and rank

    def rank(self, offer: Offer) -> float:
        """Raises `RuledOut`. Only a requirement that is true is met."""
        machine = machine_ad(offer)
        requirements = self.attributes.get("requirements", Constant(True))
        if (verdict := truth(evaluate(requirements, self.attributes, machine))) is not True:
            names = [
                each
                for each in dict.fromkeys(names_in(requirements))
                if each not in self.attributes
            ]
            values = (
                f"{name} is {_shown(machine.get(name, UNDEFINED))}" for name in names[:_MOST_SHOWN]
            )
            grounds = ", ".join(filter(None, [*values, offer.trouble]))
            raise RuledOut(
                printable(f"Requirements is {_shown(verdict)}{grounds and ', where '}{grounds}")
            )
        rank = evaluate(self.attributes.get("rank", Constant(0)), self.attributes, machine)
        return float(rank) if isinstance(rank, int | float) and rank == rank else 0


def machine_ad(offer: Offer) -> dict[str, Value]:
    facts, added = offer.facts, {name.lower(): each for name, each in offer.added_facts.items()}
    ad = {"name": offer.site, "machine": offer.contact.host, "queue": offer.queue.name}
    ad |= {"hasfiletransfer": True, **added, **facts}  # type: ignore[dict-item]
    changed: dict[str, Value] = {}
    if "arch" in facts:
        changed["arch"] = _ARCHITECTURES.get(str(facts["arch"]), str(facts["arch"]))
    if "opsys" in facts:
        changed["opsys"] = str(facts["opsys"]).upper()
    if "disk" in facts:
        changed["disk"] = facts["disk"] << 10
    if "cpus" in facts:  # of one host, as in HTCondor
        changed["cpus"] = changed["totalcpus"] = facts["cpus"] // (facts.get("hosts") or 1)
    return {
        name: tuple(each) if isinstance(each, list) else each for name, each in ad.items()
    } | changed


def _shown(value: Value) -> str:
    if isinstance(value, Special):
        return value.value
    return f'"{value}"' if isinstance(value, str) else str(value).lower()
