"""The `gramway admin` commands that change a site or its jobs."""

import os
from argparse import Namespace
from contextlib import nullcontext

from adapters.units import batches
from clients.terminal.command import complain
from gass.files import whole_file
from gatekeeper.admin.socket_client import await_gatekeeper, call, settings_in_force
from gatekeeper.admin.state_access import (
    as_gatekeeper,
    audit_action,
    records_of,
    service_to_filter_by,
)
from gatekeeper.config.settings import Settings
from gatekeeper.errors import SiteError
from gatekeeper.scheduling import drains
from gatekeeper.store import schema
from gatekeeper.store.records import Filter
from gram.states import State
from gsi import gridmap
from gsi.names import fields
from rsl.errors import is_plain_text, printable, quoted

_CANCELS_AT_ONCE = 100
_UNFINISHED = [state for state in State if not state.is_final]


def admin_cancel(given: Namespace) -> int:
    if bool(given.jobs) == bool(given.identity or given.service):
        raise SiteError("name jobs, or else give --identity or --service")
    identity, site = given.identity and _identity(given), await_gatekeeper(given.folder)
    with records_of(site) as records:
        service = service_to_filter_by(site, records, given.service)
        jobs = list({each.id: each for each in map(records.job, given.jobs)}.values()) or [
            each
            for each in records.jobs(Filter(states=_UNFINISHED, service=service), None)
            if not identity or fields(each.spec.identity) == fields(identity)
        ]
        troubles: dict[int, str] = {}
        for some in batches(
            [each.id for each in jobs if not each.state.is_final], _CANCELS_AT_ONCE
        ):
            answers = call(site, "cancel", jobs=list(some), why=given.why, abandons=given.abandon)
            troubles |= dict(zip(some, answers, strict=True))
    audit_action(site, "abandon" if given.abandon else "cancel", troubles)
    for job_id, trouble in (each for each in troubles.items() if each[1]):
        complain(printable(f"gramway: job {job_id}: {trouble}"))
    ended = len(jobs) - len(troubles)
    print(
        f"Cancelled {sum(not each for each in troubles.values())} job(s)"
        + f"; {ended} had ended already" * bool(ended)
    )
    return int(any(troubles.values()))


def _services(site: Settings, names: list[str]) -> list[str]:
    return [site.service_meant(each) for each in names] or list(site.services)


def admin_drain(given: Namespace) -> int:
    site = settings_in_force(given.folder)
    names, counts = _services(site, given.services), {}
    if not os.access(site.folder, os.W_OK) or (site.state_folder / schema.FILE_NAME).exists():
        with records_of(site) as records:
            counts = records.counts()
    for name in names:
        with as_gatekeeper(site) if site.state_folder.exists() else nullcontext():
            drains.drain(site, name, given.why or drains.drained_because(site, name) or "")
        audit_action(site, f"drain {name}")
        left = sum(counts.get((name, state), 0) for state in _UNFINISHED)
        print(f"{name} takes no new jobs; {left} have yet to end")
    return 0


def admin_reopen(given: Namespace) -> int:
    site = settings_in_force(given.folder)
    for name in _services(site, given.services):
        with as_gatekeeper(site):
            drains.reopen(site, name)
        audit_action(site, f"reopen {name}")
        print(f"{name} takes jobs")
    return 0


def admin_ban(given: Namespace) -> int:
    site, identity = settings_in_force(given.folder), _identity(given)
    if identity not in gridmap.BanList(site.ban_list):
        site.ban_list.touch(0o644)
        gridmap.append(site.ban_list, identity, "")
    audit_action(site, f"ban {identity}")
    if not gridmap.GridMap(site.grid_mapfile).accounts(identity):
        complain("Warning: that identity is not in the grid-mapfile; check its spelling.")
    print(f"{identity} is banned. Its jobs run on; `gramway admin cancel --identity` ends them.")
    return 0


def admin_unban(given: Namespace) -> int:
    site, identity = settings_in_force(given.folder), _identity(given)
    if identity not in (bans := gridmap.BanList(site.ban_list)):
        raise SiteError(f"{quoted(identity)} is not in {site.ban_list}; check its spelling")
    text = bans.without(identity)
    with whole_file(site.ban_list, "admin") as file:
        file.write(text.encode())
    if identity in gridmap.BanList(site.ban_list):
        raise SiteError(
            f"a line of {site.ban_list} may mean it or a longer name, and so bans both; "
            "put that line's name in quotes, and try again"
        )
    audit_action(site, f"unban {identity}")
    print(f"{identity} is no longer banned.")
    return 0


def _identity(given: Namespace) -> str:
    identity = str(given.identity).strip()
    if not (is_plain_text(identity) and gridmap.is_writable(identity)):
        raise SiteError(f'{quoted(identity)} is no identity; write it as "/O=Example/CN=Full Name"')
    return identity


def admin_reload(given: Namespace) -> int:
    from gatekeeper.admin.reload import reload

    print(f"{reload(given.folder).contact} has its new settings.")
    return 0
