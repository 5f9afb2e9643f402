"""The evaluation of a job's Requirements and Rank against a site's description of a queue."""

import re
from collections.abc import Mapping
from typing import Any

from clients.broker.matcher import RuledOut
from clients.broker.site_query import QueueOffer
from gram.classad.evaluation import evaluate
from gram.classad.syntax import Constant, Expression, names_in
from gram.classad.values import UNDEFINED, Special, Value, truth
from rsl.errors import printable

_ARCHITECTURES = {"x86_64": "X86_64", "i686": "INTEL", "i386": "INTEL"}
_SYSTEMS = {"rhel": "RedHat", "centos": "CentOS", "almalinux": "AlmaLinux", "scientific": "SL"}
_CONTAINER_ATTRIBUTES = (
    *("hascontainer", "hassingularity", "has_singularity", "hasdocker"),
    *("hassif", "hassandboximage", "hasdockerurl"),
)
_MAX_SHOWN = 8


def rank_of(job_ad: Mapping[str, Expression], offer: QueueOffer) -> float:
    """Return the offer's Rank. Raises `RuledOut` unless Requirements is exactly true.

    The job's ClassAd has its attributes by lower-case name, and may have requirements and rank.
    """
    machine = _machine_ad(offer)
    gpus = {name[4:]: value for name, value in machine.items() if name.startswith("gpus")}
    _check("Requirements", job_ad, machine, offer.service_error)
    _check("RequireGPUs", job_ad, gpus, "" if gpus else "as it has no facts about its GPUs")
    rank = evaluate(job_ad.get("rank", Constant(0)), job_ad, machine)
    return float(rank) if isinstance(rank, int | float) and rank == rank else 0


def _check(
    name: str, job_ad: Mapping[str, Expression], target: Mapping[str, Value], note: str
) -> None:
    condition = job_ad.get(name.lower(), Constant(True))
    if (result := truth(evaluate(condition, job_ad, target))) is not True:
        names = [name for name in dict.fromkeys(names_in(condition)) if name not in job_ad]
        values = (
            f"{name} is {_format_value(target.get(name, UNDEFINED))}" for name in names[:_MAX_SHOWN]
        )
        details = ", ".join(filter(None, [*values, note]))
        where = f", where {details}" if details else ""
        raise RuledOut(printable(f"{name} is {_format_value(result)}{where}"))


def _system_attributes(name: str, version: str) -> dict[str, Value]:
    """Return HTCondor's attributes for a system that has this ID and VERSION_ID in os-release."""
    short_name = _SYSTEMS.get(name.lower(), name.title())
    major, minor = (*map(int, re.findall(r"\d+", version)), 0, 0)[:2]
    ad: dict[str, Value] = {"opsysname": short_name, "opsysshortname": short_name}
    ad |= {"opsysmajorver": major, "opsysver": major * 100 + minor}
    return ad | {"opsysandver": f"{short_name}{major}"}


def _machine_ad(offer: QueueOffer) -> dict[str, Value]:
    """Return an offer as a machine ClassAd, with HTCondor's names and units."""
    facts, added = offer.facts, {name.lower(): value for name, value in offer.added_facts.items()}
    ad: dict[str, Any] = {"name": offer.site, "machine": offer.contact.host}
    if "osname" in facts and "osversion" in facts:
        ad |= _system_attributes(str(facts["osname"]), str(facts["osversion"]))
    if offer.accepts("containerimage"):
        ad |= dict.fromkeys(_CONTAINER_ATTRIBUTES, True)
    ad |= {"queue": offer.queue.name, "hasfiletransfer": True, **added, **facts}
    if "arch" in facts:
        ad["arch"] = _ARCHITECTURES.get(str(facts["arch"]), str(facts["arch"]))
    if "opsys" in facts:
        ad["opsys"] = ad["opsyslegacy"] = str(facts["opsys"]).upper()
    if "disk" in facts:
        ad["disk"] = facts["disk"] << 10
    if "cpus" in facts:  # HTCondor counts the CPUs of one host.
        ad["cpus"] = ad["totalcpus"] = facts["cpus"] // (facts.get("hosts") or 1)
    return {name: tuple(value) if isinstance(value, list) else value for name, value in ad.items()}


def _format_value(value: Value) -> str:
    if isinstance(value, Special):
        return value.value
    return f'"{value}"' if isinstance(value, str) else str(value).lower()
