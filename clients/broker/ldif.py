"""Sites' descriptions as LDIF (RFC 2849), in the LDAP rendering of GLUE 2.0."""

import base64
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from urllib.parse import quote

from clients.broker.site_query import QueueOffer, SiteReport
from gram.contacts import host_and_port

_BASE = "GLUE2GroupID=resource,o=glue"
_PLATFORMS = {"x86_64": "amd64", "i686": "i386"}


def as_ldif(reports: Iterable[SiteReport]) -> str:
    return "\n".join(entry for report in reports if report.info for entry in _site(report))


def _site(report: SiteReport) -> Iterator[str]:
    contact = report.listing.contact
    key = f"urn:gramway:{quote(host_and_port(contact.host, contact.port), ':')}"
    service = {
        "ID": key,
        "Type": "org.globus.gram",
        "QualityLevel": "production",
        "AdminDomainForeignKey": contact.host,
        "Capability": "executionmanagement.jobexecution",
    }
    parent_dn = f"GLUE2ServiceID={key},{_BASE}"
    entity = {"Name": report.listing.name}
    yield _entry(parent_dn, Entity=entity, Service=service, ComputingService={})
    for name, offers in groupby(
        report.offers, lambda offer: offer.contact.service.partition("@")[0]
    ):
        yield from _service(parent_dn, key, f"{key}:{quote(name)}", list(offers), report)


def _service(
    parent_dn: str, site: str, key: str, offers: list[QueueOffer], report: SiteReport
) -> Iterator[str]:
    """Yield the entries of a service: its endpoint, manager, applications and queues."""
    first = offers[0]
    state = "closed" if first.closed else "production"
    added = [
        f"{name}={value}" for name, fact in first.added_facts.items() for value in _as_list(fact)
    ]
    yield _entry(
        f"GLUE2EndpointID={key},{parent_dn}",
        Entity={"OtherInfo": added},
        Endpoint={
            "ID": key,
            "URL": f"https://{first.contact}",
            "InterfaceName": "org.globus.gram",
            "ImplementationName": "gramway",
            "ImplementationVersion": (report.info or {}).get("version"),
            "QualityLevel": "production",
            "HealthState": "warning" if first.service_error else "ok",
            "HealthStateInfo": first.service_error,
            "ServingState": state,
            "ServiceForeignKey": site,
        },
        ComputingEndpoint={"JobDescription": "globus:rsl"},
    )
    manager = f"{key}:manager"
    values = {"ID": manager, "ProductName": first.scheduler, "ServiceForeignKey": site}
    yield _entry(f"GLUE2ManagerID={manager},{parent_dn}", Manager=values, ComputingManager={})
    for name in first.applications:
        app_id = f"{key}:application:{quote(name)}"
        values = {"ID": app_id, "AppName": name, "ComputingManagerForeignKey": manager}
        yield _entry(
            f"GLUE2ApplicationEnvironmentID={app_id},{parent_dn}", ApplicationEnvironment=values
        )
    for offer in offers:
        share = f"{key}:queue:{quote(offer.queue.name, '')}"
        facts, limits = offer.facts, offer.limits
        has_slots = facts.keys() >= {"totalslots", "freeslots"}
        has_hosts = facts.keys() >= {"arch", "opsys", "memory"}
        yield _entry(
            f"GLUE2ShareID={share},{parent_dn}",
            Share={
                "ID": share,
                "ServiceForeignKey": site,
                "EndpointForeignKey": key,
                "ResourceForeignKey": f"{share}:hosts" if has_hosts else None,
            },
            ComputingShare={
                "ServingState": state,
                "MappingQueue": offer.queue.name,
                "FreeSlots": offer.queue.free_slots,
                "UsedSlots": facts["totalslots"] - facts["freeslots"] if has_slots else None,
                "WaitingJobs": offer.queue.waiting_jobs,
                "MaxSlotsPerJob": int(limits["count"]) if "count" in limits else None,
                "MaxWallTime": int(limits["maxwalltime"] * 60) if "maxwalltime" in limits else None,
            },
        )
        if has_hosts:
            yield _entry(
                f"GLUE2ResourceID={share}:hosts,{parent_dn}",
                Resource={"ID": f"{share}:hosts", "ManagerForeignKey": manager},
                ExecutionEnvironment={
                    "Platform": _PLATFORMS.get(str(facts["arch"]), facts["arch"]),
                    "OSFamily": facts["opsys"],
                    "MainMemorySize": facts["memory"],
                    "TotalInstances": facts.get("hosts"),
                    "ConnectivityIn": "UNDEFINED",
                    "ConnectivityOut": "UNDEFINED",
                },
            )


def _entry(name: str, **classes: Mapping[str, object]) -> str:
    """Return one LDIF entry. An attribute's name starts with the name of its class."""
    pairs = [("dn", name), *(("objectClass", f"GLUE2{kind}") for kind in classes)]
    pairs += [
        (f"GLUE2{kind}{key}", str(item))
        for kind, values in classes.items()
        for key, value in values.items()
        for item in _as_list(value)
        if item not in (None, "")
    ]
    return "".join(f"{_line(*pair)}\n" for pair in dict.fromkeys(pairs))


def _as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _line(name: str, text: str) -> str:
    if text.isascii() and text.isprintable() and text[0] not in " :<" and text[-1] != " ":
        return f"{name}: {text}"
    return f"{name}:: {base64.b64encode(text.encode(errors='replace')).decode()}"
