"""The site that does what a GRAM5 installation did, and a list of what it cannot do."""

import os
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from adapters import registry
from adapters.service import FORK
from common.text import read_text
from gatekeeper.admin.globus_settings import (
    WHERE_IT_IS,
    Installation,
    flags_in,
    variables_in,
    words_of,
)
from gatekeeper.admin.site_folder import PATH, command_environment_for, make_folder, toml_value
from gatekeeper.config import settings_file
from gatekeeper.config.settings import FILE_NAME, FORMAT, Settings
from gatekeeper.config.policy import Policy, read_rules
from gatekeeper.config.text import rvf_text
from gatekeeper.errors import SiteError
from gatekeeper.launcher.accounts import check_account
from gatekeeper.logs import warnings_to
from gram.contacts import DEFAULT_PORT, DEFAULT_SERVICE, HOST, SERVICE_NAME
from gsi.gridmap import GridMap
from gsi.hostname import host_names
from gsi.listener import port_range
from gsi.pem import read_chain

_SECURITY = {  # each setting, and the variables that give it, of which the first counts
    "trust_folder": ("CERT_DIR", "X509_CERT_DIR"),
    "host_certificate": ("CERT_FILE", "X509_USER_CERT"),
    "host_key": ("KEY_FILE", "X509_USER_KEY"),
    "grid_mapfile": ("GRIDMAP",),
}
_BESIDE_THE_CERTIFICATES = {
    "gsi-authz.conf": "there are no callouts, such as LCMAPS; ONLY the grid-mapfile maps users",
    "ban-mapfile": "these bans DO NOT COUNT; repeat them with `gramway admin ban`",
    "ban_users.db": "these bans DO NOT COUNT; repeat them with `gramway admin ban`",
    "gridmapdir": "there are no pool accounts; map each identity",
    **dict.fromkeys(["vomsdir", "voms-mapfile"], "VOMS attributes are not read; map each identity"),
}
_LEFTOVER = re.compile(r".*(\.(dpkg-\w+|ucf-\w+|rpm(new|save|orig)|bak|old|orig|swp)|~)")
_LOGS = "gramway logs to stderr, and has an audit log"
_WHY_NOT = {
    **dict.fromkeys(
        ["LOG", "LOG_FACILITY", "-log-pattern", "-log-levels", "-stdio-log", "-enable-syslog"],
        _LOGS,
    ),
    **dict.fromkeys(["-audit-directory", "-acctfile"], "`gramway admin usage` gives the accounts"),
    **dict.fromkeys(["KERBEROS_ENABLED", "KMAP", "-k", "-globuskmap"], "gramway has no Kerberos"),
    "-cache-location": "set cache_folder, to a path that differs for each account",
    "-x509-cert-dir": "jobs get the gatekeeper's trust_folder",
    "NICE_LEVEL": "set Nice= in the systemd unit",
    "-scratch-dir-base": "a relative scratch_dir starts at the account's home",
    "-enable-callout": "only the grid-mapfile and the ban list decide who may come in",
    "LSF_PROFILE": "put the variables that it sets into command_environment",
    "CPU_PER_NODE": "count and host_count are passed on as they are",
}
# These serve GRAM5's own machinery, which has no counterpart to set.
_MOOT = frozenset(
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
    """Raises `SiteError`. The installation is left as it is, and its certificates stay in use."""

    source: Installation
    shared: bool
    left_behind: list[str] = field(default_factory=list)
    _top: dict[str, object] = field(default_factory=dict)
    _environment: dict[str, str] = field(default_factory=dict)
    _services: dict[str, dict[str, object]] = field(default_factory=dict)
    _copies: dict[str, Path] = field(default_factory=dict)

    def write(self, folder: Path, port: int | None) -> Settings:
        gatekeeper = self.source.gatekeeper(self.left_behind.append)
        self._top |= {"format": FORMAT, "shared": self.shared, "listen": "0.0.0.0"}
        self._top["port"] = port or self._port(gatekeeper.pop("PORT", str(DEFAULT_PORT)))
        gatekeeper.pop("PORT", None)
        self._read_security(gatekeeper)
        if _is_range(ports := gatekeeper.get("GLOBUS_TCP_PORT_RANGE", "")):
            self._top["job_ports"] = self._environment["GLOBUS_TCP_PORT_RANGE"] = ports
            del gatekeeper["GLOBUS_TCP_PORT_RANGE"]
        self._read_services(gatekeeper)
        if self._services:  # with this setting, the site has no service that GRAM5 lacked
            self._top["default_service"] = min(self._services, key=self._rank_as_default)
        for name, value in gatekeeper.items():
            self._leave(self.source.settings_file, name, value)
        for path in self.source.borrowed:
            self.left_behind.append(f"{path}: the copy lacks it, so this host's is used; check it")
        make_folder(folder, shared=self.shared)
        try:
            for name, original in self._copies.items():
                (folder / name).write_bytes(original.read_bytes())
            (folder / FILE_NAME).write_text(self._text())
            settings = settings_file.load(folder)
        except (SiteError, OSError) as error:
            for each in list(folder.iterdir()):
                each.unlink()
            raise SiteError(
                f"GRAM5's settings make no usable site ({error}); correct them in a copy of "
                "its etc, and name the folder above that"
            ) from None
        self.left_behind = [*dict.fromkeys(self.left_behind), "GRAM5's jobs: let them end first"]
        return settings

    def _rank_as_default(self, name: str) -> tuple[bool, bool]:
        """GRAM5's own default comes first, and then a scheduler."""
        return name != DEFAULT_SERVICE, self._services[name]["adapter"] == FORK

    def _port(self, text: str) -> int:
        if not (text.isdigit() and 0 < int(text) < 65536):
            raise SiteError(
                f"{self.source.settings_file} has the port {text}; name one with --port"
            )
        return int(text)

    def _leave(self, file: Path | None, name: str, value: str, why: str = "") -> None:
        if name not in _MOOT and value.lower() not in ("no", "false", "undefined"):
            why = why or _WHY_NOT.get(name, "gramway has no such setting")
            self.left_behind.append(f"{file}: {f'{name} {value}'.strip()}: {why}")

    def _read_security(self, gatekeeper: dict[str, str]) -> None:
        usual = self.source.first("etc/grid-security", "grid-security") or self.source.root
        for key, variables in _SECURITY.items():
            named = [gatekeeper.pop(each) for each in variables if each in gatekeeper]
            name = settings_file.GRID_SECURITY_PATHS[key]
            path = self.source.place(named[0]) if named else self.source.followed(usual / name)
            if not path.exists():
                raise SiteError(f"there is no {path}; {WHERE_IT_IS}")
            self._top[key] = str(path)
        try:
            certificate = read_chain(Path(str(self._top["host_certificate"])).read_bytes())[0]
        except ValueError:
            raise SiteError(
                f"{self._top['host_certificate']} is no certificate; restore it"
            ) from None
        self._top["host"] = next(
            (each for each in host_names(certificate) if "*" not in each), os.uname().nodename
        )
        for name, why in _BESIDE_THE_CERTIFICATES.items():
            path = usual / name
            if path.exists() and (
                any(path.iterdir())
                if path.is_dir()
                else re.search(r"(?m)^\s*[^#\s]", read_text(path, "surrogateescape"))
            ):
                self.left_behind.append(f"{path}: {why}")
        self._read_accounts(Path(str(self._top["grid_mapfile"])))

    def _read_accounts(self, mapfile: Path) -> None:
        with warnings_to(self.left_behind.append):
            accounts = GridMap(mapfile).all_accounts()
        for name in accounts:
            try:
                if name[0] == ".":
                    raise ValueError(_BESIDE_THE_CERTIFICATES["gridmapdir"])
                check_account(name, Settings.lowest_uid, shared=self.shared)
            except ValueError as error:
                hint = "; or see lowest_uid" * ("system" in str(error))
                self._leave(mapfile, "the account", name, f"{error}{hint}")
        if re.search(
            r'(?m)^\s*"?/[^"\n=]*/(Role=|\*)|^\s*"/[^"\n=]*"', read_text(mapfile, "surrogateescape")
        ):
            self._leave(mapfile, "its VOMS lines", "", _BESIDE_THE_CERTIFICATES["vomsdir"])

    def _read_services(self, gatekeeper: dict[str, str]) -> None:
        named = gatekeeper.get("GRID_SERVICES")
        folder = (
            self.source.place(named)
            if named
            else self.source.first("etc/grid-services", "grid-services", "services")
        )
        if not folder or not folder.is_dir():
            raise SiteError(
                f"there is no {folder or self.source.root / 'etc/grid-services'}; {WHERE_IT_IS}"
            )
        for file in sorted(folder.iterdir()):
            if (target := self.source.followed(file)).is_dir():
                continue
            if _LEFTOVER.fullmatch(file.name) or not target.exists():
                why = "it looks like a leftover" if target.exists() else "its link leads nowhere"
                self._leave(file, "this service", "", why)
            elif (
                len(words := words_of(target)) < 3
                or "job" not in Path(words[2]).name
                or not re.fullmatch(SERVICE_NAME, file.name)
            ):
                self._leave(file, "this service", "", "it is no job manager")
            elif words[1] != "-":
                self._leave(file, "this service", "", f"it ran every job as {words[1]}")
            else:
                self._read_service(file, words[3:])

    def _read_service(self, file: Path, words: list[str]) -> None:
        flags = [(file, *each) for each in flags_in(words)]
        for path in [self.source.place(value) for _, flag, value in flags if flag == "-conf"]:
            flags[:0] = [(path, *each) for each in flags_in(words_of(path))]
        kind = ([FORK] + [value.lower() for _, flag, value in flags if flag == "-type"])[-1]
        if not re.fullmatch(r"\w+", kind, re.ASCII):
            return self._leave(file, "this service", "", "its -type is no name")
        for origin, flag, value in flags:
            self._read_flag(origin, flag, value)
        adapter = f"perl:{kind}"
        with suppress(ValueError):
            adapter = registry.resolve(kind, Path(os.devnull))
        service = self._services[file.name.lower()] = {"adapter": adapter}
        if not adapter.startswith("perl:"):
            self._read_scheduler(kind, service)
        elif self.source.root != Path("/"):
            self.left_behind.append(f"{kind}.pm and {kind}.rvf: install them on this host")
        self._read_rvf(kind, service)

    def _read_flag(self, origin: Path, flag: str, value: str) -> None:
        per_account = value.replace("$(HOME)", "~").replace("$(LOGNAME)", "{account}")
        if flag == "-globus-gatekeeper-host" and not re.fullmatch(HOST, value):
            self._leave(origin, flag, value, "that is no host's name; see the setting host")
        elif flag == "-globus-gatekeeper-host":
            self._top["host"] = value
        elif flag == "-globus-tcp-port-range" and _is_range(value):
            self._top["job_ports"] = self._environment["GLOBUS_TCP_PORT_RANGE"] = value
        elif flag == "-extra-envvars":
            for name, equals, text in (each.partition("=") for each in value.split(",")):
                if name in settings_file.SCALARS or not re.fullmatch(
                    r"[A-Za-z_]\w*", name, re.ASCII
                ):
                    self._leave(
                        origin, flag, name, "no variable can have that name here; rename it"
                    )
                elif equals:
                    self._environment[name] = text
                else:
                    self._leave(origin, flag, name, "give its value under [environment]")
        elif (
            flag == "-cache-location"
            and self.shared
            and re.fullmatch(r"(~/|/.*\{account})[^$]*", per_account)
        ):
            self._top["cache_folder"] = per_account
        elif flag == "-globus-job-dir" and self.shared and value.startswith("/"):
            self._leave(origin, flag, value, "jobs' folders are in ~/.gramway; see jobs_folder")
        else:
            self._leave(origin, flag, value)

    def _read_scheduler(self, kind: str, service: dict[str, object]) -> None:
        file = self.source.first(f"etc/globus/globus-{kind}.conf")
        given = variables_in(file, self.left_behind.append) if file else {}
        if (more := given.pop("SGE_CONFIG", None)) and self.source.place(more).exists():
            known = {name: each for name, each in given.items() if each != "undefined"}
            inherited = variables_in(self.source.place(more), self.left_behind.append)
            given = {name: inherited[name] for name in inherited.keys() & _VARIABLES} | known
        variables = command_environment_for(str(service["adapter"]))
        for name, value in given.items():
            if name in _COMMANDS and os.path.isabs(value):
                folders = variables.get("PATH", ":".join(PATH)).split(":")
                if os.path.dirname(value) not in folders:
                    variables["PATH"] = ":".join([os.path.dirname(value), *folders])
            elif name in _VARIABLES and value != "undefined":
                variables[name] = value
            elif name in ("MPIEXEC", "MPIRUN") and os.path.isabs(value):
                launcher = f"{shlex.quote(value)} {'-n' if name == 'MPIEXEC' else '-np'} {{count}}"
                service["mpi_launcher"] = (
                    launcher if name == "MPIEXEC" else service.get("mpi_launcher", launcher)
                )
            elif (name, value) != ("CPU_PER_NODE", "1"):
                self._leave(file, name, value)
        service |= {"command_environment": variables} if variables else {}
        self.left_behind.append(
            f'your changes to {kind}.pm, if any: adapter = "perl:{kind}" runs that module'
        )

    def _read_rvf(self, kind: str, service: dict[str, object]) -> None:
        """Those of a Perl module are read where they are."""
        names = [
            "job-manager.rvf",
            *[f"{kind}.rvf"] * (not str(service["adapter"]).startswith("perl:")),
        ]
        usable = []
        for path in filter(None, (self.source.first(f"etc/globus/gram/{name}") for name in names)):
            try:
                added = Policy(read_rules([(path, rvf_text(path))])).added
            except SiteError as error:
                self.left_behind.append(f"{error} (the whole file is left out)")
                continue
            usable.append(path.name)
            self._copies[path.name] = path
            for name in added:
                why = f"use it in a directive, or as $RSL_{name.upper()} in a prologue"
                self._leave(path, "the effect of", name, why)
        service |= {"rvf": usable} if usable else {}

    def _text(self) -> str:
        sections: dict[str, Mapping[str, object]] = {
            "": self._top,
            "[environment]": self._environment,
        }
        sections |= {
            f"[services.{toml_value(name)}]": each for name, each in self._services.items()
        }
        blocks = (
            "\n".join([title, *(f"{key} = {toml_value(each)}" for key, each in values.items())])
            for title, values in sections.items()
            if values
        )
        return (
            "# Made from a GRAM5 installation. gramway's docs/settings.md has every setting."
            + "\n\n".join(blocks)
            + "\n"
        )


def _is_range(text: str) -> bool:
    try:
        return bool(port_range(text))
    except ValueError:
        return False
