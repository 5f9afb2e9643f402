"""The `gramway admin drain` and `reopen` commands."""

import os
from argparse import Namespace
from contextlib import nullcontext

from gatekeeper.admin.socket_client import settings_in_force
from gatekeeper.admin.state_access import as_gatekeeper, audit_action, records_of
from gatekeeper.config import drains
from gatekeeper.config.settings import Settings
from gatekeeper.store import schema
from gram.states import State
from gramway._cli.flags import flag, site_command

_SERVICES = flag("SERVICE", "a service's name (default: all)", dest="services", nargs="*")


@site_command(
    "fork --why 'back at noon'",
    flag("--why TEXT", "the reason, which users will see", default=""),
    _SERVICES,
)
def drain(args: Namespace) -> None:
    settings = settings_in_force(args.folder)
    names, counts = _services(settings, args.services), {}
    store = settings.state_folder / schema.FILE_NAME
    if not os.access(settings.folder, os.W_OK) or store.exists():
        with records_of(settings) as records:
            counts = records.counts()
    for name in names:
        with as_gatekeeper(settings) if settings.state_folder.exists() else nullcontext():
            drains.drain(settings, name, args.why or drains.drain_reason(settings, name) or "")
        audit_action(settings, f"drain {name}")
        unfinished = sum(counts.get((name, state), 0) for state in State if not state.is_final)
        print(f"{name} takes no new jobs; {unfinished} have yet to end")


@site_command("fork", _SERVICES)
def reopen(args: Namespace) -> None:
    settings = settings_in_force(args.folder)
    for name in _services(settings, args.services):
        with as_gatekeeper(settings):
            drains.reopen(settings, name)
        audit_action(settings, f"reopen {name}")
        print(f"{name} takes jobs")


def _services(settings: Settings, names: list[str]) -> list[str]:
    return [settings.service_by_short_name(name) for name in names] or list(settings.services)
