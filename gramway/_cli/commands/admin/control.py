"""The `gramway admin` commands that control a site's jobs, services and users."""

import os
from argparse import Namespace
from contextlib import nullcontext

from adapters.units import batches
from clients.terminal.command import print_error
from gass.files import atomic_write
from gatekeeper.admin.reload import reload as reload_settings
from gatekeeper.admin.socket_client import await_gatekeeper, call, settings_in_force
from gatekeeper.admin.state_access import (
    as_gatekeeper,
    audit_action,
    checked_identity,
    records_of,
    service_to_filter_by,
)
from gatekeeper.config import drains
from gatekeeper.config.settings import Settings
from gatekeeper.errors import SiteError
from gatekeeper.store import schema
from gatekeeper.store.records import Filter
from gram.states import State
from gramway._cli.flags import JOBS, flag, site_command, switch
from gsi import gridmap
from gsi.names import fields
from rsl.errors import printable, quoted

_CANCELS_AT_ONCE = 100
_UNFINISHED = [state for state in State if not state.is_final]
_SERVICES = flag("SERVICE", "a service's name (default: all)", dest="services", nargs="*")
_identity_command = site_command(
    "'/O=Example/CN=Full Name'",
    flag("IDENTITY", "a certificate's subject, or ISSUER,SUBJECT for a token"),
)


@site_command(
    "7319 --why 'it fills the disk'",
    JOBS,
    flag("--identity IDENTITY", "cancel all jobs of exactly this identity", default=""),
    flag("--service SERVICE", "cancel all jobs of this service", default=""),
    switch("--abandon", "mark a job as failed even if it cannot be reached"),
    flag("--why TEXT", "the reason, which the jobs' owners will see", default=""),
)
def cancel(args: Namespace) -> int:
    if bool(args.jobs) == bool(args.identity or args.service):
        raise SiteError("name jobs, or else give --identity or --service")
    settings = await_gatekeeper(args.folder)
    identity = args.identity and checked_identity(settings, args.identity)
    with records_of(settings) as records:
        service = service_to_filter_by(settings, records, args.service)
        named = list({job.id: job for job in map(records.job, args.jobs)}.values())
        jobs = named or records.jobs(Filter(states=_UNFINISHED, service=service), None)
        jobs = [
            job for job in jobs if not identity or fields(job.spec.identity) == fields(identity)
        ]
        errors: dict[int, str] = {}
        for batch in batches([job.id for job in jobs if not job.state.is_final], _CANCELS_AT_ONCE):
            replies = call(
                settings, "cancel", jobs=list(batch), why=args.why, abandons=args.abandon
            )
            errors |= dict(zip(batch, replies, strict=True))
    audit_action(settings, "abandon" if args.abandon else "cancel", errors)
    for job_id, error in (pair for pair in errors.items() if pair[1]):
        print_error(printable(f"gramway: job {job_id}: {error}"))
    ended = len(jobs) - len(errors)
    print(
        f"Cancelled {sum(not error for error in errors.values())} job(s)"
        + (f"; {ended} had ended already" if ended else "")
    )
    return int(any(errors.values()))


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
        print(f"{name} takes no new jobs; {unfinished} job(s) have not ended")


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


@_identity_command
def ban(args: Namespace) -> None:
    settings = settings_in_force(args.folder)
    identity = checked_identity(settings, args.identity)
    if identity not in settings.bans():
        settings.ban_list.touch(0o644)
        gridmap.append(settings.ban_list, identity, "")
    audit_action(settings, f"ban {identity}")
    if not identity.startswith("/"):
        if identity.partition(",")[0] not in (issuer.url for issuer in settings.issuers.values()):
            print_error("Warning: no issuer of the site has exactly that url; check its spelling.")
    elif not gridmap.GridMap(settings.grid_mapfile).accounts(identity):
        print_error("Warning: that identity is not in the grid-mapfile; check its spelling.")
    print(
        f"{identity} is banned. Its jobs keep running; "
        "`gramway admin cancel --identity` cancels them."
    )


@_identity_command
def unban(args: Namespace) -> None:
    settings = settings_in_force(args.folder)
    identity = checked_identity(settings, args.identity)
    bans = settings.bans()
    if identity not in bans:
        raise SiteError(f"{quoted(identity)} is not in {settings.ban_list}; check its spelling")
    text = bans.without(identity)
    with atomic_write(settings.ban_list, "admin") as file:
        file.write(text.encode())
    if identity in settings.bans():
        raise SiteError(
            f"a line of {settings.ban_list} may mean this identity or a longer name, "
            "and so bans both; put that line's name in quotes, and try again"
        )
    audit_action(settings, f"unban {identity}")
    print(f"{identity} is no longer banned.")


@site_command("")
def reload(args: Namespace) -> None:
    print(f"{reload_settings(args.folder).contact} has its new settings.")
