"""The adapters that a service can name."""

import os
import re
from collections.abc import Mapping
from importlib.metadata import entry_points
from pathlib import Path

from adapters.base import Adapter
from adapters.condor import Condor
from adapters.gridengine import GridEngine
from adapters.lsf import Lsf
from adapters.pbs import OpenPbs
from adapters.perl import Perl
from adapters.remote_fork import RemoteFork
from adapters.script import Script
from adapters.service import FORK, Service
from adapters.slurm import Slurm
from adapters.torque import Pbs, Torque
from gram.site_code import class_named, split_class
from rsl.errors import did_you_mean, quoted

ENTRY_POINTS = "gramway.adapters"

BUILT_IN: Mapping[str, type[Adapter]] = {
    FORK: RemoteFork,  # on this host, fork needs no scheduler's machinery: see fork.py
    "slurm": Slurm,
    "pbs": Pbs,
    "openpbs": OpenPbs,
    "torque": Torque,
    "lsf": Lsf,
    "gridengine": GridEngine,
    "condor": Condor,
}
_ALIASES = {"sge": "gridengine", "htcondor": "condor", "pbspro": "openpbs"}


def resolve(text: str, folder: Path) -> str:
    """An adapter as someone named it, in its one form. Raises `ValueError`. Runs none of it."""
    kind, _, rest = text.partition(":")
    if (name := _ALIASES.get(text.lower(), text.lower())) in BUILT_IN:
        return name
    if kind.lower() == "perl":
        if not re.fullmatch(r"\w+", module := rest.strip().rpartition("::")[2], re.ASCII):
            raise ValueError("takes a module's name after perl:, as in perl:fork")
        return f"perl:{module}"
    is_python = kind.lower() == "python"
    text = rest.strip() if is_python else text
    file, named = split_class(text)
    if (path := folder / os.path.expanduser(file)).is_file():
        path = Path(os.path.abspath(path))
        if is_python or named or (path.suffix == ".py" and not os.access(path, os.X_OK)):
            return f"python:{path}{named and ':'}{named}"
        return _checked_script(path)
    if "/" in file or "." in file:
        raise ValueError(f"names {path}, which is not a file; correct the path")
    if text in entry_points(group=ENTRY_POINTS).names:
        return f"python:{text}"
    cure = f"; choose from {', '.join(BUILT_IN)}, a script's path, python:FILE or perl:MODULE"
    raise ValueError(f"cannot be {quoted(text)}{did_you_mean(text, BUILT_IN) or cure}")


def _checked_script(path: Path) -> str:
    if not os.access(path, os.X_OK):
        raise ValueError(f"names {path}, which is not executable; run chmod +x on it")
    with path.open("rb") as file:
        first_line = file.readline(256)
    if re.match(rb"\xef\xbb\xbf|\xff\xfe|#!.*\r", first_line):
        raise ValueError(f"names {path}, which was saved for Windows; convert it with dos2unix")
    return str(path)


def file_of(service: Service) -> Path | None:
    """The site's own code, if the adapter is that."""
    text = split_class(service.adapter.removeprefix("python:"))[0]
    return Path(text) if text.startswith("/") else None


def load(service: Service) -> Adapter:
    """This may run a site's own code, so it is never called by the gatekeeper or by root."""
    kind, _, name = service.adapter.partition(":")
    if service.adapter in BUILT_IN:
        return BUILT_IN[service.adapter]()
    if kind == "perl":
        return Perl(name)
    if kind == "python":
        return class_named(name, Adapter, ENTRY_POINTS)()
    return Script(Path(service.adapter), is_carried=service.ssh is not None)
