"""The mapping of a site's description to the entities of GLUE 2.0.

GLUE calls a site a service, a service an endpoint, a scheduler a manager, and a queue a share.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from urllib.parse import quote

from gram.contacts import ServiceContact, host_and_port, is_ssh
from gram.job_json import Json
from gram.queues import Queue, queue_facts, read_queues, typed_facts
from rsl.errors import printable

_PLATFORMS = {"x86_64": "amd64", "i686": "i386"}


class EntityId(str):
    """The URN of an entity. A value of this type is a link, and any other text is only text."""


@dataclass(frozen=True)
class GlueEntity:
    """One entity, with its attributes under the names that they have in GLUE's LDAP schema."""

    classes: Mapping[str, Mapping[str, object]]  # the attributes by class, the most general first
    extensions: Mapping[str, object] = field(default_factory=dict)  # what GLUE has no term for
    facts: Mapping[str, object] = field(default_factory=dict)  # the admin's `facts` setting

    @property
    def base_class(self) -> str:
        """The class that has the entity's ID."""
        return next(kind for kind, values in self.classes.items() if "ID" in values)

    @property
    def id(self) -> str:
        return str(self.classes[self.base_class]["ID"])

    def attributes(self) -> Iterator[tuple[str, str, object]]:
        """Yield the class, the name and the value for each known value of a GLUE attribute."""
        for kind, values in self.classes.items():
            for name, value in values.items():
                yield from ((kind, name, one) for one in as_list(value) if one not in (None, ""))


def site_entities(name: str, contact: ServiceContact, info: Json) -> list[GlueEntity]:
    """Return the entities for a site's reply to /v1/info. The first is the site itself."""
    site = EntityId(f"urn:gramway:{quote(host_and_port(contact.host, contact.port), ':')}")
    values = {
        "ID": site,
        "Type": "org.globus.gram",
        "QualityLevel": "production",
        "AdminDomainForeignKey": contact.host,
        "Capability": "executionmanagement.jobexecution",
    }
    entities = [GlueEntity({"Entity": {"Name": name}, "Service": values, "ComputingService": {}})]
    for service in info["services"]:
        entities += _ServiceMapper(site, contact, info, service).entities()
    return entities


class _ServiceMapper:
    """The builder of one service's entities: its endpoint, manager, applications and queues."""

    def __init__(self, site: EntityId, contact: ServiceContact, info: Json, service: Json) -> None:
        self._site, self._info, self._service = site, info, service
        self._name = str(service["name"])
        self._contact = contact.with_service(self._name)
        self._id = EntityId(f"{site}:{quote(self._name)}")
        self._manager = EntityId(f"{self._id}:manager")
        self._facts = typed_facts(service["facts"])
        self._state = "closed" if service["closed"] else "production"

    def entities(self) -> Iterator[GlueEntity]:
        yield self._endpoint()
        manager = {
            "ID": self._manager,
            "ProductName": str(self._service["scheduler"]),
            "ServiceForeignKey": self._site,
        }
        yield GlueEntity({"Manager": manager, "ComputingManager": {}})
        for application in self._info["applications"]:
            if application["service"] == self._name:
                yield self._application(str(application["name"]))
        for queue, limits in read_queues(self._service):
            yield from self._queue(queue, limits)

    def _endpoint(self) -> GlueEntity:
        contact, error = str(self._contact), printable(self._service["trouble"] or "")
        added = [f"{name}={one}" for name, fact in self._facts.items() for one in as_list(fact)]
        classes: dict[str, Json] = {
            "Entity": {"OtherInfo": added},
            "Endpoint": {
                "ID": self._id,
                "URL": contact if is_ssh(contact) else f"https://{contact}",
                "InterfaceName": "org.globus.gram",
                "ImplementationName": "gramway",
                "ImplementationVersion": self._info.get("version"),
                "QualityLevel": "production",
                "HealthState": "warning" if error else "ok",
                "HealthStateInfo": error,
                "ServingState": self._state,
                "ServiceForeignKey": self._site,
            },
            "ComputingEndpoint": {"JobDescription": "globus:rsl"},
        }
        extensions = {
            "contact": contact,
            "isDefault": bool(self._service.get("is_default")),
            "manager": self._manager,
            "attribute": list(self._service["attributes"]),
            "image": list(self._service.get("images", ())),
        }
        return GlueEntity(classes, extensions, self._facts)

    def _application(self, name: str) -> GlueEntity:
        values = {
            "ID": EntityId(f"{self._id}:application:{quote(name)}"),
            "AppName": name,
            "ComputingManagerForeignKey": self._manager,
        }
        return GlueEntity({"ApplicationEnvironment": values})

    def _queue(self, queue: Queue, limits: Mapping[str, float]) -> Iterator[GlueEntity]:
        """Yield a queue's share, and its hosts if all that GLUE requires of them is known."""
        share = EntityId(f"{self._id}:queue:{quote(queue.name, '')}")
        hosts, facts = EntityId(f"{share}:hosts"), queue_facts(queue, self._facts)
        # An admin's fact of the same name may be a text.
        has_slots = all(isinstance(facts.get(n), int | float) for n in ("totalslots", "freeslots"))
        has_hosts = facts.keys() >= {"arch", "opsys", "memory"}
        classes: dict[str, Json] = {
            "Share": {
                "ID": share,
                "ServiceForeignKey": self._site,
                "EndpointForeignKey": self._id,
                "ResourceForeignKey": hosts if has_hosts else None,
            },
            "ComputingShare": {
                "ServingState": self._state,
                "MappingQueue": queue.name,
                "FreeSlots": queue.free_slots,
                "UsedSlots": facts["totalslots"] - facts["freeslots"] if has_slots else None,
                "WaitingJobs": queue.waiting_jobs,
                "MaxSlotsPerJob": int(limits["count"]) if "count" in limits else None,
                "MaxWallTime": int(limits["maxwalltime"] * 60) if "maxwalltime" in limits else None,
            },
        }
        extensions = {
            "isDefault": queue.is_default,
            "totalSlots": facts.get("totalslots"),
            "cpus": facts.get("cpus"),
            "disk": facts.get("disk"),
        }
        yield GlueEntity(classes, extensions)
        if has_hosts:
            environment = {
                "Platform": _PLATFORMS.get(str(facts["arch"]), facts["arch"]),
                "OSFamily": facts["opsys"],
                "OSName": facts.get("osname"),
                "OSVersion": facts.get("osversion"),
                "MainMemorySize": facts["memory"],
                "TotalInstances": facts.get("hosts"),
                "ConnectivityIn": "UNDEFINED",
                "ConnectivityOut": "UNDEFINED",
            }
            resource = {"ID": hosts, "ManagerForeignKey": self._manager}
            yield GlueEntity({"Resource": resource, "ExecutionEnvironment": environment})


def as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]
