"""Migration from GRAM5: a new site with the same settings, and a list of what was left out."""

import os
import pwd
import re
import shlex
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from adapters import registry
from adapters.service import FORK
from common.text import read_text
from gatekeeper.admin.globus_settings import (
    LOCATION_HINT,
    Installation,
    flags_in,
    variables_in,
    words_of,
)
from gatekeeper.admin.gridmapdir import leases_in
from gatekeeper.admin.site_folder import PATH, command_environment_for, make_folder, toml_value
from gatekeeper.auth.account_leases import AccountLeases
from gatekeeper.config import settings_file
from gatekeeper.config.mapping import Targets
from gatekeeper.config.policy import ServicePolicy, read_rules
from gatekeeper.config.settings import FILE_NAME, FORMAT, Settings
from gatekeeper.config.source import rvf_text
from gatekeeper.errors import SiteError
from gatekeeper.launcher.accounts import (
    GATEKEEPER_ACCOUNT,
    SystemAccountError,
    acting_as_owner_of,
    check_account,
)
from gatekeeper.launcher.permissions import make_state_folder
from gatekeeper.launcher.pool_accounts import accounts_in
from gatekeeper.logs import warnings_to
from gram.contacts import DEFAULT_PORT, DEFAULT_SERVICE, HOST, SERVICE_NAME
from gsi.gridmap import GridMap
from gsi.hostname import host_names
from gsi.listener import port_range
from gsi.pem import read_chain

# For each setting, the GRAM5 variables that can give it. The first that is set is used.
_SECURITY_VARIABLES = {
    "trust_folder": ("CERT_DIR", "X509_CERT_DIR"),
    "host_certificate": ("CERT_FILE", "X509_USER_CERT"),
    "host_key": ("KEY_FILE", "X509_USER_KEY"),
    "grid_mapfile": ("GRIDMAP",),
}
_UNSUPPORTED_FILES = {
    "gsi-authz.conf": "there are no callouts, such as LCMAPS; write its rules as [[map]] entries",
    "ban-mapfile": "these bans are NOT APPLIED; repeat them with `gramway admin ban`",
    "ban_users.db": "these bans are NOT APPLIED; repeat them with `gramway admin ban`",
    "voms-mapfile": "write a [[map]] entry with an fqan for each VOMS attribute",
}
_LEFTOVER = re.compile(r".*(\.(dpkg-\w+|ucf-\w+|rpm(new|save|orig)|bak|old|orig|swp)|~)")
_VOMS_LINE = re.compile(r'(?m)^\s*"?/[^"\n=]*/(Role=|\*)|^\s*"/[^"\n=]*"')
_PER_ACCOUNT = re.compile(r"(~/|/.*\{account})[^$]*")
_LOG_REASON = "gramway logs to stderr, and has an audit log"
_UNSUPPORTED_REASONS = {
    **dict.fromkeys(
        ["LOG", "LOG_FACILITY", "-log-pattern", "-log-levels", "-stdio-log", "-enable-syslog"],
        _LOG_REASON,
    ),
    **dict.fromkeys(
        ["-audit-directory", "-acctfile"], "`gramway admin usage` gives the accounting data"
    ),
    **dict.fromkeys(["KERBEROS_ENABLED", "KMAP", "-k", "-globuskmap"], "gramway has no Kerberos"),
    "-cache-location": "set cache_folder, to a path that differs for each account",
    "-x509-cert-dir": "jobs get the gatekeeper's trust_folder",
    "NICE_LEVEL": "set Nice= in the systemd unit",
    "-scratch-dir-base": "a relative scratch_dir starts at the account's home",
    "-enable-callout": "only the grid-mapfile, [[map]] and the ban list decide who has access",
    "LSF_PROFILE": "put the variables that it sets into command_environment",
    "CPU_PER_NODE": "count and host_count are passed on as they are",
}
# These only configure GRAM5's internals, so they are left out without a report.
_IGNORED = frozenset(
    {"PIDFILE", "GRID_SERVICES", "-type", "-conf", "-home", "-state-file-dir", "-seg-module"}
    | {"-globus-toolkit-version", "-usagestats-targets", "-disable-usagestats"}
    | {"LOG_PATH", "LOG_FILE", "SLURM_PATH", "CLUSTER", "VALIDATE_PES", "VALIDATE_QUEUES", "-inetd"}
)
_COMMANDS = frozenset(
    {"QSUB", "QSTAT", "QDEL", "QCONF", "SBATCH", "SRUN", "SALLOC", "SCANCEL", "SCONTROL", "BSUB"}
    | {"BJOBS", "BKILL", "BHIST", "CONDOR_SUBMIT", "CONDOR_RM"}
)
_VARIABLES = frozenset(
    {"SGE_ROOT", "SGE_CELL", "SGE_QMASTER_PORT", "SGE_EXECD_PORT", "PBS_DEFAULT", "CONDOR_CONFIG"}
)


@dataclass
class Migration:
    """One migration from GRAM5. Its methods raise `SiteError`.

    The installation is not changed, and the new site uses its certificates where they are.
    """

    source: Installation
    shared: bool
    not_migrated: list[str] = field(default_factory=list)
    _general: dict[str, object] = field(default_factory=dict)  # the settings above all sections
    _environment: dict[str, object] = field(default_factory=dict)
    _services: dict[str, dict[str, object]] = field(default_factory=dict)
    _files_to_copy: dict[str, Path] = field(default_factory=dict)
    _leases: list[tuple[str, str]] = field(default_factory=list)  # accounts and their identities

    def write(self, folder: Path, port: int | None) -> Settings:
        """Create the new site in a folder, and return its settings."""
        gatekeeper = self.source.gatekeeper_settings(self.not_migrated.append)
        self._general |= {"format": FORMAT, "shared": self.shared, "listen": "0.0.0.0"}
        old_port = gatekeeper.pop("PORT", str(DEFAULT_PORT))
        if not port and not (old_port.isdigit() and 0 < int(old_port) < 65536):
            message = f"has the invalid port {old_port}; name a port with --port"
            raise SiteError(f"{self.source.settings_file} {message}")
        self._general["port"] = port or int(old_port)
        self._read_security(gatekeeper)
        ports = gatekeeper.get("GLOBUS_TCP_PORT_RANGE", "")
        if _is_port_range(ports):
            self._general["job_ports"] = self._environment["GLOBUS_TCP_PORT_RANGE"] = ports
            del gatekeeper["GLOBUS_TCP_PORT_RANGE"]
        self._read_services(gatekeeper)
        # With `default_service` set, the site has no service that GRAM5 lacked.
        if self._services:
            self._general["default_service"] = min(self._services, key=self._rank_as_default)
        for name, value in gatekeeper.items():
            self._skip(self.source.settings_file, name, value)
        for path in self.source.taken_from_host:
            self.not_migrated.append(f"{path}: the copy lacks it, so this host's is used; check it")
        make_folder(folder, shared=self.shared)
        try:
            for name, original in self._files_to_copy.items():
                (folder / name).write_bytes(original.read_bytes())
            (folder / FILE_NAME).write_text(self._settings_text())
            settings = settings_file.load(folder)
        except (SiteError, OSError) as error:
            for file in list(folder.iterdir()):
                file.unlink()
            raise SiteError(
                f"GRAM5's settings make no usable site ({error}); correct them in a copy of "
                "its etc, and name the folder above that"
            ) from None
        if self.shared and self._leases:
            make_state_folder(settings, pwd.getpwnam(GATEKEEPER_ACCOUNT))
            with acting_as_owner_of(settings.state_folder):
                AccountLeases(settings.state_folder).grant(self._leases)
        self.not_migrated = [*dict.fromkeys(self.not_migrated), "GRAM5's jobs: let them end first"]
        return settings

    def _rank_as_default(self, name: str) -> tuple[bool, bool]:
        """Return a sort key that puts GRAM5's own default service first, and then schedulers."""
        return name != DEFAULT_SERVICE, self._services[name]["adapter"] == FORK

    def _skip(self, file: Path | None, name: str, value: str, reason: str = "") -> None:
        """List a setting as not carried over, unless it is ignored or was turned off."""
        if name not in _IGNORED and value.lower() not in ("no", "false", "undefined"):
            reason = reason or _UNSUPPORTED_REASONS.get(name, "gramway has no such setting")
            self.not_migrated.append(f"{file}: {f'{name} {value}'.strip()}: {reason}")

    def _read_security(self, gatekeeper: dict[str, str]) -> None:
        """Take the paths of the certificates and the grid-mapfile, and the host's name."""
        source = self.source
        folder = source.first_existing("etc/grid-security", "grid-security") or source.root
        for key, variables in _SECURITY_VARIABLES.items():
            paths = [gatekeeper.pop(variable) for variable in variables if variable in gatekeeper]
            name = settings_file.GRID_SECURITY_PATHS[key]
            path = source.resolve(paths[0]) if paths else source.follow_links(folder / name)
            if not path.exists():
                raise SiteError(f"there is no {path}; {LOCATION_HINT}")
            self._general[key] = str(path)
        try:
            certificate = read_chain(Path(str(self._general["host_certificate"])).read_bytes())[0]
        except ValueError:
            raise SiteError(
                f"{self._general['host_certificate']} is not a certificate; restore it"
            ) from None
        self._general["host"] = next(
            (name for name in host_names(certificate) if "*" not in name), os.uname().nodename
        )
        for name, reason in _UNSUPPORTED_FILES.items():
            if (folder / name).exists() and _has_entries(folder / name):
                self.not_migrated.append(f"{folder / name}: {reason}")
        self._read_accounts(Path(str(self._general["grid_mapfile"])))
        if (vomsdir := source.follow_links(folder / "vomsdir")).is_dir():
            self._general["vomsdir"] = str(vomsdir)
        named = gatekeeper.pop("GRIDMAPDIR", None)
        gridmapdir = source.resolve(named) if named else source.follow_links(folder / "gridmapdir")
        try:
            self._leases = list(leases_in(gridmapdir)) if named or gridmapdir.exists() else []
        except OSError as error:
            message = f"cannot read the leases in {gridmapdir}: {error.strerror}"
            raise SiteError(f"{message}; correct that, or run this as root") from None

    def _read_accounts(self, mapfile: Path) -> None:
        """Report the entries of the grid-mapfile that the new site cannot use."""
        with warnings_to(self.not_migrated.append):
            accounts = GridMap(mapfile).all_accounts()
        for name in accounts:
            try:
                if not name.startswith("."):
                    check_account(name, Settings.lowest_uid, shared=self.shared)
                elif not self.shared:
                    raise ValueError("only a shared site can use a pool")
                elif not accounts_in(name[1:], Targets.of(accounts)):
                    raise ValueError(f"the pool has no account such as {name[1:]}001")
            except ValueError as error:
                hint = "; or see lowest_uid" if isinstance(error, SystemAccountError) else ""
                self._skip(mapfile, "the account", name, f"{error}{hint}")
        if _VOMS_LINE.search(read_text(mapfile, "surrogateescape")):
            self._skip(mapfile, "its VOMS lines", "", _UNSUPPORTED_FILES["voms-mapfile"])

    def _read_services(self, gatekeeper: dict[str, str]) -> None:
        """Read each file in GRAM5's grid-services folder."""
        if configured := gatekeeper.get("GRID_SERVICES"):
            folder: Path | None = self.source.resolve(configured)
        else:
            folder = self.source.first_existing("etc/grid-services", "grid-services", "services")
        if not folder or not folder.is_dir():
            raise SiteError(
                f"there is no {folder or self.source.root / 'etc/grid-services'}; {LOCATION_HINT}"
            )
        for file in sorted(folder.iterdir()):
            target = self.source.follow_links(file)
            if target.is_dir():
                continue
            if _LEFTOVER.fullmatch(file.name) or not target.exists():
                reason = "it looks like a leftover" if target.exists() else "it is a broken link"
                self._skip(file, "this service", "", reason)
                continue
            words = words_of(target)
            is_manager = len(words) >= 3 and "job" in Path(words[2]).name
            if not is_manager or not re.fullmatch(SERVICE_NAME, file.name):
                self._skip(file, "this service", "", "it is not a job manager")
            elif words[1] != "-":
                self._skip(file, "this service", "", f"it ran every job as {words[1]}")
            else:
                self._read_service(file, words[3:])

    def _read_service(self, file: Path, words: list[str]) -> None:
        """Add the service for one job manager, given the words of its command line."""
        flags = [(file, *pair) for pair in flags_in(words)]
        for path in [self.source.resolve(value) for _, flag, value in flags if flag == "-conf"]:
            flags[:0] = [(path, *pair) for pair in flags_in(words_of(path))]
        kind = ([FORK] + [value.lower() for _, flag, value in flags if flag == "-type"])[-1]
        if not re.fullmatch(r"\w+", kind, re.ASCII):
            return self._skip(file, "this service", "", "its -type is not a valid name")
        for origin, flag, value in flags:
            self._read_flag(origin, flag, value)
        adapter = f"perl:{kind}"
        with suppress(ValueError):
            adapter = registry.resolve(kind, Path(os.devnull))
        service = self._services[file.name.lower()] = {"adapter": adapter}
        if not adapter.startswith("perl:"):
            self._read_scheduler(kind, service)
        elif self.source.root != Path("/"):
            self.not_migrated.append(f"{kind}.pm and {kind}.rvf: install them on this host")
        self._read_rvf(kind, service)

    def _read_flag(self, origin: Path, flag: str, value: str) -> None:
        """Turn a flag of a job manager into a setting, or report it as not carried over."""
        per_account = value.replace("$(HOME)", "~").replace("$(LOGNAME)", "{account}")
        if flag == "-globus-gatekeeper-host" and not re.fullmatch(HOST, value):
            self._skip(origin, flag, value, "the host name is invalid; see the setting host")
        elif flag == "-globus-gatekeeper-host":
            self._general["host"] = value
        elif flag == "-globus-tcp-port-range" and _is_port_range(value):
            self._general["job_ports"] = self._environment["GLOBUS_TCP_PORT_RANGE"] = value
        elif flag == "-extra-envvars":
            for name, equals, text in (entry.partition("=") for entry in value.split(",")):
                if name in settings_file.SCALARS or not (name.isascii() and name.isidentifier()):
                    self._skip(origin, flag, name, "no variable can have this name; rename it")
                elif equals:
                    self._environment[name] = text
                else:
                    self._skip(origin, flag, name, "give its value under [environment]")
        elif flag == "-cache-location" and self.shared and _PER_ACCOUNT.fullmatch(per_account):
            self._general["cache_folder"] = per_account
        elif flag == "-globus-job-dir" and self.shared and value.startswith("/"):
            self._skip(origin, flag, value, "jobs' folders are in ~/.gramway; see jobs_folder")
        else:
            self._skip(origin, flag, value)

    def _read_scheduler(self, kind: str, service: dict[str, object]) -> None:
        """Add the settings in globus-KIND.conf to a service that has a built-in adapter."""
        file = self.source.first_existing(f"etc/globus/globus-{kind}.conf")
        conf = variables_in(file, self.not_migrated.append) if file else {}
        included = conf.pop("SGE_CONFIG", None)
        if included and self.source.resolve(included).exists():
            known = {name: value for name, value in conf.items() if value != "undefined"}
            inherited = variables_in(self.source.resolve(included), self.not_migrated.append)
            conf = {name: inherited[name] for name in inherited.keys() & _VARIABLES} | known
        variables = command_environment_for(str(service["adapter"]))
        for name, value in conf.items():
            if name in _COMMANDS and os.path.isabs(value):
                folders = variables.get("PATH", ":".join(PATH)).split(":")
                if os.path.dirname(value) not in folders:
                    variables["PATH"] = ":".join([os.path.dirname(value), *folders])
            elif name in _VARIABLES and value != "undefined":
                variables[name] = value
            elif name == "MPIEXEC" and os.path.isabs(value):
                service["mpi_launcher"] = f"{shlex.quote(value)} -n {{count}}"
            elif name == "MPIRUN" and os.path.isabs(value):
                service.setdefault("mpi_launcher", f"{shlex.quote(value)} -np {{count}}")
            elif (name, value) != ("CPU_PER_NODE", "1"):
                self._skip(file, name, value)
        service |= {"command_environment": variables} if variables else {}
        self.not_migrated.append(
            f'your changes to {kind}.pm, if any: adapter = "perl:{kind}" runs that module'
        )

    def _read_rvf(self, kind: str, service: dict[str, object]) -> None:
        """Add the RVF files that a service needs. A Perl module's are read where they are."""
        is_perl = str(service["adapter"]).startswith("perl:")
        names, usable = ["job-manager"] if is_perl else ["job-manager", kind], []
        paths = (self.source.first_existing(f"etc/globus/gram/{name}.rvf") for name in names)
        for path in filter(None, paths):
            try:
                added = ServicePolicy(read_rules([(path, rvf_text(path))])).added
            except SiteError as error:
                self.not_migrated.append(f"{error} (the whole file is left out)")
                continue
            usable.append(path.name)
            self._files_to_copy[path.name] = path
            for name in added:
                reason = f"use it in a directive, or as $RSL_{name.upper()} in a prologue"
                self._skip(path, "the effect of", name, reason)
        service |= {"rvf": usable} if usable else {}

    def _settings_text(self) -> str:
        sections = {"": self._general, "[environment]": self._environment}
        sections |= {
            f"[services.{toml_value(name)}]": keys for name, keys in self._services.items()
        }
        blocks = (
            "\n".join([title, *(f"{key} = {toml_value(value)}" for key, value in values.items())])
            for title, values in sections.items()
            if values
        )
        heading = "# Made from a GRAM5 installation. gramway's docs/settings.md has every setting."
        return heading + "\n\n".join(blocks) + "\n"


def _has_entries(path: Path) -> bool:
    """True if a folder is not empty, or if a file has a line that is not a comment."""
    if path.is_dir():
        return any(path.iterdir())
    return bool(re.search(r"(?m)^\s*[^#\s]", read_text(path, "surrogateescape")))


def _is_port_range(text: str) -> bool:
    with suppress(ValueError):
        return bool(port_range(text))
    return False
