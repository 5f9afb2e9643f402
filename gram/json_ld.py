"""Sites' descriptions as JSON-LD, with a context that needs nothing to be fetched."""

from collections import defaultdict
from collections.abc import Iterable
from urllib.parse import quote

from gram.contacts import ServiceContact, host_and_port, is_ssh
from gram.glue import EntityId, GlueEntity, as_list, site_entities
from gram.job_json import Json

JSON_LD = "application/ld+json"

_CONTEXT = {
    # This is the namespace of GLUE's XML schema, with a "#" to separate it from the terms.
    "glue": "http://schemas.ogf.org/glue/2009/03/spec_2.0_r1#",
    "gramway": "urn:gramway:term:",
    "fact": "urn:gramway:fact:",
}

# These attributes have other names in the XML schema than in the LDAP schema.
_XML_NAMES = {
    "ServiceForeignKey": "ServiceID",
    "EndpointForeignKey": "EndpointID",
    "ResourceForeignKey": "ResourceID",
    "ManagerForeignKey": "ManagerID",
    "ComputingManagerForeignKey": "ManagerID",
    "AdminDomainForeignKey": None,  # The XML schema gives a service no such link.
    "ID": None,  # This is the node's own IRI.
}


def as_json_ld(sites: Iterable[tuple[ServiceContact, Json]]) -> Json:
    """Return one document for these sites, each given as its contact and its reply to /v1/info."""
    nodes = [_node(entity) for contact, info in sites for entity in _entities(contact, info)]
    return {"@context": _CONTEXT, "@graph": nodes}


def _entities(contact: ServiceContact, info: Json) -> list[GlueEntity]:
    """Name a site by its address alone, since the site does not know a client's name for it."""
    host = contact.host if is_ssh(contact.host) else contact.host.lower()
    address = host_and_port(host, contact.port)
    return site_entities(address, ServiceContact(host, contact.port), info)


def _node(entity: GlueEntity) -> Json:
    values = defaultdict(list)
    for _, name, value in entity.attributes():
        if term := _XML_NAMES.get(name, name):
            values[f"glue:{term}"].append(_value(value))
    extensions = {name: value for name, value in entity.extensions.items() if value is not None}
    return {
        "@id": entity.id,
        "@type": f"glue:{[*entity.classes][-1]}",
        **{term: items if len(items) > 1 else items[0] for term, items in values.items()},
        **{f"gramway:{name}": _value(value) for name, value in extensions.items()},
        **{f"fact:{quote(name, '')}": fact for name, fact in entity.facts.items()},
    }


def _value(value: object) -> object:
    if isinstance(value, EntityId):
        return {"@id": value}
    # An object from a site could hold a context, which a reader would then fetch.
    return value if isinstance(value, str | int | float) else list(map(str, as_list(value)))
