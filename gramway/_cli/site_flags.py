"""The default flags that the user's settings file has for a site."""

from argparse import ArgumentParser, Namespace
from typing import NoReturn

from clients import settings
from clients.transport.index import entry_named
from gram.contacts import ServiceContact
from gram.errors import GramError
from gramway._cli.job_flags import JOB_FLAGS
from gramway._cli.reporting import warn


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        settings.refuse(f"the flags of {self.prog} are invalid: {message}")


def default_flags(site: ServiceContact | None) -> Namespace | None:
    """Return the flags for a site, if it has any. Those for its service override the others."""
    sections = []
    for name, section in settings.user_settings().sites.items() if site else ():
        try:
            entry = entry_named(name)
        except GramError as error:
            settings.refuse(str(error))
        if site and site.host == f"ssh://{name}" != entry.contact.host:
            warn(
                f'the settings for {name} do not apply to {site.host}; write [sites."{site.host}"]'
            )
        if (
            site
            and section.flags
            and (entry.contact.host, entry.contact.port) == (site.host, site.port)
        ):
            is_for_service = "/" in name.partition("//")[2 if "//" in name else 0].rstrip("/")
            if not is_for_service or entry.contact.service == site.service:
                sections.append((is_for_service, section.flags))
    if not sections:
        return None
    parser = _Parser(str(site), add_help=False, allow_abbrev=False)
    for add_flag in JOB_FLAGS:
        add_flag(parser)
    return parser.parse_args([word for _, flags in sorted(sections) for word in flags])
