"""The `gramway admin` commands that explain mappings, and that list and end the leases of pools."""

from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from gatekeeper.admin import lease_end
from gatekeeper.admin.socket_client import await_gatekeeper, call, settings_in_force
from gatekeeper.admin.state_access import audit_action, checked_identity, leases_of, records_of
from gatekeeper.auth.key_sets import current_keys
from gatekeeper.auth.rights import Right, rights_of_token
from gatekeeper.auth.token_check import UnverifiedToken
from gatekeeper.auth.voms_check import caller_with_proxy
from gatekeeper.config.mapping import Caller
from gatekeeper.config.settings import Settings
from gatekeeper.errors import SiteError
from gatekeeper.launcher.accounts import check_account
from gatekeeper.launcher.pool_accounts import accounts_in
from gram.job_json import Json, format_iso_time
from gram.steps import Steps
from gramway._cli import display
from gramway._cli.checklist import Checklist
from gramway._cli.flags import JSON, flag, one_of, repeatable, site_command, switch
from gramway._cli.reporting import print_json
from gsi.credential import read_public
from gsi.gridmap import GridMap
from gsi.names import plain_fqan
from gsi.pem import read_chain
from gsi.tokens import read_token
from gsi.trust import TrustFolder
from rsl.errors import printable


@site_command(
    "--token ada.jwt",
    one_of(
        flag("--token FILE", "verify the token in FILE; - is standard input"),
        flag("--proxy FILE", "verify the proxy or certificate in FILE, with its VOMS attributes"),
        flag("--identity IDENTITY", "a certificate's subject, or ISSUER,SUBJECT for a token"),
    ),
    repeatable("--group GROUP", "with --identity, assume this group or FQAN; may be repeated"),
    repeatable("--scope SCOPE", "with --identity, assume this scope; may be repeated"),
)
def explain(args: Namespace) -> int:
    if not (args.token or args.proxy or args.identity):
        raise SiteError("give --token, --proxy or --identity")
    checklist = Checklist()
    return checklist.run(_Explanation(settings_in_force(args.folder), args, checklist).steps())


class _Explanation:
    """The steps that a site takes with a login. Each returns its result, or raises an error."""

    def __init__(self, settings: Settings, args: Namespace, checklist: Checklist) -> None:
        self._settings, self._args, self._checklist = settings, args, checklist
        self._gridmap = GridMap(settings.grid_mapfile)

    def steps(self) -> Steps:
        yield "login", self._login
        yield "ban", self._ban
        yield "mapping", self._mapping
        yield "account", self._account

    def _login(self) -> str:
        caller = self._caller = self._verified() or self._assumed()
        for name in ("groups", "scopes", "fqans"):
            if values := getattr(caller, name):
                self._checklist.trace(f"{name}: {' '.join(values)}")
        if caller.voms_error:
            self._checklist.warn(caller.voms_error)
        if self._args.token:
            rights = rights_of_token(caller)
            if not rights:
                raise SiteError("the token has no compute scope and so no right; get another")
            for right in (right for right in Right if right not in rights):
                self._checklist.warn(f"the token needs the scope {right.scope} to {right.words}")
        return caller.identity

    def _verified(self) -> Caller | None:
        settings, args = self._settings, self._args
        if args.token:
            text = read_token(Path("/dev/stdin" if args.token == "-" else args.token))
            token = UnverifiedToken.parse(text, settings.issuers.values())
            return token.verify(current_keys(settings, token.issuer))
        if not args.proxy:
            return None
        try:
            chain = read_chain(read_public(Path(args.proxy)))
        except ValueError:
            raise SiteError(f"{args.proxy} holds no certificate; name a proxy's file") from None
        trust = TrustFolder(settings.trust_folder, require_crls=settings.require_crls)
        return caller_with_proxy(trust.verify(chain), settings, trust)

    def _assumed(self) -> Caller:
        identity, args = checked_identity(self._settings, self._args.identity), self._args
        if identity.startswith("/"):
            return Caller(identity, fqans=tuple(map(plain_fqan, args.group)))
        return Caller(identity, groups=tuple(args.group), scopes=tuple(args.scope))

    def _ban(self) -> str:
        if self._caller.identity in self._settings.bans():
            raise SiteError(f"{self._settings.ban_list} bans the identity; see gramway admin unban")
        return "the identity is not banned"

    def _mapping(self) -> str:
        if targets := self._gridmap.accounts(self._caller.identity):
            self._target = targets[0]
            return f"{self._settings.grid_mapfile} maps it to {', '.join(targets)}"
        for number, entry in enumerate(self._settings.map, start=1):
            if not (mismatch := entry.mismatch(self._caller)):
                self._target = entry.target
                return f"entry {number} ({entry}) is the first that matches"
            self._checklist.trace(f"entry {number} ({entry}) does not match: {mismatch}")
        raise SiteError("neither the grid-mapfile nor a [[map]] entry matches; add one")

    def _account(self) -> str:
        settings, name, origin = self._settings, self._target, ""
        identity, leases = self._caller.identity, leases_of(settings)
        if name.startswith("."):
            pool = name[1:]
            targets = settings.targets_with(self._gridmap)
            if not (held := leases.accounts_of(identity, pool, targets)):
                if not (free := len(set(accounts_in(pool, targets)) - leases.all.keys())):
                    raise SiteError(
                        f"the pool {pool} has no free account; see gramway admin leases"
                    )
                return f"its first job would lease one of the {free} free account(s) of {pool}"
            name, origin = held[0], f", which it has leased from the pool {pool}"
        try:
            leases.check_open_to(identity, name)
            check_account(name, settings.lowest_uid, shared=settings.shared)
        except ValueError as error:
            raise SiteError(f"it is mapped to {name}, but {error}; correct that") from None
        allowed = settings.confinement_of(self._caller.identity)
        confinement = "" if allowed is None else f", confined to {', '.join(allowed) or 'nothing'}"
        return f"its jobs run as {name}{origin}{confinement}"


@site_command("", JSON)
def leases(args: Namespace) -> None:
    rows = list(_pool_accounts(settings_in_force(args.folder)))
    if args.json:
        print_json(rows)
        return
    keys = "account", "state", "since", "unfinished_jobs", "jobs_with_results", "identity"
    if taken := [[str(row[key]) for key in keys] for row in rows if row["state"] != "free"]:
        head = ["ACCOUNT", "STATE", "SINCE", "JOBS", "RESULTS", "IDENTITY"]
        print(display.columns([head, *taken], is_cut=False))
    free = Counter(row["pool"] for row in rows if row["state"] == "free")
    for pool, count in Counter(row["pool"] for row in rows if row["pool"]).items():
        print(f"The pool {pool} has {count} account(s), of which {free[pool]} have no lease.")
    if not rows:
        print("The site has no pool with any account.")


def _pool_accounts(settings: Settings) -> Iterator[Json]:
    """Yield each account of each pool, and each leased one that has since left its pool."""
    targets, held = settings.targets_with(GridMap(settings.grid_mapfile)), leases_of(settings).all
    counts: dict[str, tuple[int, int]] = {}
    with suppress(SiteError), records_of(settings) as records:  # There may be no store yet.
        counts = records.counts_by_account()
    members = (name for pool in sorted(targets.pools) for name in accounts_in(pool, targets))
    for name in dict.fromkeys([*members, *held]):
        lease, (unfinished, with_results) = held.get(name), counts.get(name, (0, 0))
        yield {
            "account": name,
            "pool": targets.pool_of(name) or None,
            "state": "free" if not lease else "leased" if lease.identity else "ending",
            "identity": lease and lease.identity,
            "since": lease and format_iso_time(lease.since),
            "unfinished_jobs": unfinished,
            "jobs_with_results": with_results,
        }


@site_command(
    "cms007 iam,4c1f",
    flag("ACCOUNT", "the pool's account, which keeps its files"),
    flag("IDENTITY", "a certificate's subject, or ISSUER,SUBJECT for a token"),
)
def lease(args: Namespace) -> None:
    settings, name = await_gatekeeper(args.folder), args.account.strip()
    identity = checked_identity(settings, args.identity)
    lease_end.pool_account(settings, name)
    call(settings, "lease", account=name, identity=identity)
    audit_action(settings, f"lease {name} to {identity}")
    print(f"{identity} now holds {name}, with any files in it.")


@site_command(
    "cms007 --also /scratch",
    flag("ACCOUNT", "the pool's account, all of whose files and processes are removed"),
    repeatable(
        "--also FOLDER",
        "delete the account's files in this folder too, besides its home, /tmp, /var/tmp and "
        "/dev/shm; may be repeated",
        type=Path,
    ),
    switch("--discard-results", "go on even if the holder has results that they have not fetched"),
    switch("--emptied-remotely", "confirm that you have emptied the account on each SSH host"),
)
def end_lease(args: Namespace) -> None:
    settings, name = await_gatekeeper(args.folder), args.account.strip()
    hosts = {service.ssh.host for service in settings.services.values() if service.ssh}
    if hosts and not args.emptied_remotely:
        hint = "empty it there, and add --emptied-remotely"
        raise SiteError(f"the account may have files on {', '.join(sorted(hosts))}; {hint}")
    for folder in (folder for folder in args.also if not folder.is_dir()):
        raise SiteError(f"folder not found: {folder}; correct --also")
    folders = [folder.absolute() for folder in args.also]
    holder = lease_end.end_lease(settings, name, folders, discards=args.discard_results)
    audit_action(settings, f"end-lease {name}")
    print(printable(f"{name} is empty and free" + (f"; {holder} held it." if holder else ".")))
