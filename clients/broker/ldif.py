"""Sites' descriptions as LDIF (RFC 2849), in the LDAP rendering of GLUE 2.0."""

import base64
from collections.abc import Iterable, Iterator

from clients.broker.site_query import SiteReport
from gram.glue import GlueEntity, site_entities

_BASE = "GLUE2GroupID=resource,o=glue"


def as_ldif(reports: Iterable[SiteReport]) -> str:
    return "\n".join(entry for report in reports for entry in _site(report))


def _site(report: SiteReport) -> Iterator[str]:
    if report.info:
        site, *parts = site_entities(report.listing.name, report.listing.contact, report.info)
        site_dn = _dn(site, _BASE)
        yield _entry(site_dn, site)
        yield from (_entry(_dn(part, site_dn), part) for part in parts)


def _dn(entity: GlueEntity, parent_dn: str) -> str:
    return f"GLUE2{entity.base_class}ID={entity.id},{parent_dn}"


def _entry(dn: str, entity: GlueEntity) -> str:
    """Return one LDIF entry. An attribute's name starts with the name of its class."""
    pairs = [("dn", dn), *(("objectClass", f"GLUE2{kind}") for kind in entity.classes)]
    pairs += [(f"GLUE2{kind}{name}", str(value)) for kind, name, value in entity.attributes()]
    return "".join(f"{_line(*pair)}\n" for pair in dict.fromkeys(pairs))


def _line(name: str, text: str) -> str:
    if text.isascii() and text.isprintable() and text[0] not in " :<" and text[-1] != " ":
        return f"{name}: {text}"
    return f"{name}:: {base64.b64encode(text.encode(errors='replace')).decode()}"
