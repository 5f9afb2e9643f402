"""The table of built-in adapters, and the loading of the adapter that a service names."""

import os
import re
from collections.abc import Mapping
from importlib.metadata import entry_points
from pathlib import Path

from adapters.base import Adapter
from adapters.batch_systems.condor import Condor
from adapters.batch_systems.gridengine import GridEngine
from adapters.batch_systems.lsf import Lsf
from adapters.batch_systems.pbs import OpenPbs
from adapters.batch_systems.slurm import Slurm
from adapters.batch_systems.torque import Pbs, Torque
from adapters.perl import Perl
from adapters.remote_fork import RemoteFork
from adapters.script import ScriptAdapter
from adapters.service import FORK, Service
from gram.site_code import load_class, split_class
from rsl.errors import did_you_mean, quoted

ENTRY_POINTS = "gramway.adapters"

BUILT_IN: Mapping[str, type[Adapter]] = {
    FORK: RemoteFork,  # only for fork over SSH; fork on this host is in fork.py
    "slurm": Slurm,
    "pbs": Pbs,
    "openpbs": OpenPbs,
    "torque": Torque,
    "lsf": Lsf,
    "gridengine": GridEngine,
    "condor": Condor,
}
ALIASES = {"sge": "gridengine", "htcondor": "condor", "pbspro": "openpbs"}


def resolve(text: str, folder: Path) -> str:
    """Return the canonical form of an `adapter` setting, without running the adapter's code.

    Raises `ValueError` with a message that follows the setting's name.
    """
    kind, _, rest = text.partition(":")
    name = ALIASES.get(text.lower(), text.lower())
    if name in BUILT_IN:
        return name
    if kind.lower() == "perl":
        module = rest.strip().rpartition("::")[2]
        if not re.fullmatch(r"\w+", module, re.ASCII):
            raise ValueError("takes a module's name after perl:, as in perl:fork")
        return f"perl:{module}"
    is_python = kind.lower() == "python"
    text = rest.strip() if is_python else text
    file, class_name = split_class(text)
    path = folder / os.path.expanduser(file)
    if path.is_file():
        path = Path(os.path.abspath(path))
        if is_python or class_name or (path.suffix == ".py" and not os.access(path, os.X_OK)):
            return f"python:{path}{class_name and ':'}{class_name}"
        return _checked_script(path)
    if "/" in file or "." in file:
        raise ValueError(f"names {path}, which is not a file; correct the path")
    if text in entry_points(group=ENTRY_POINTS).names:
        return f"python:{text}"
    hint = f"; choose from {', '.join(BUILT_IN)}, a script's path, python:FILE or perl:MODULE"
    raise ValueError(f"cannot be {quoted(text)}{did_you_mean(text, BUILT_IN) or hint}")


def _checked_script(path: Path) -> str:
    """Return a script's path, or raise `ValueError` if the kernel could not execute the file."""
    if not os.access(path, os.X_OK):
        raise ValueError(f"names {path}, which is not executable; run chmod +x on it")
    with path.open("rb") as file:
        first_line = file.readline(256)
    if re.match(rb"\xef\xbb\xbf|\xff\xfe|#!.*\r", first_line):
        raise ValueError(f"names {path}, which was saved for Windows; convert it with dos2unix")
    return str(path)


def file_of(service: Service) -> Path | None:
    """Return the adapter's file, if the adapter is a site's own script or Python file."""
    text = split_class(service.adapter.removeprefix("python:"))[0]
    return Path(text) if text.startswith("/") else None


def load(service: Service) -> Adapter:
    """Create a service's adapter.

    This may run a site's own code, so the gatekeeper and root never call it.
    """
    kind, _, name = service.adapter.partition(":")
    if service.adapter in BUILT_IN:
        return BUILT_IN[service.adapter]()
    if kind == "perl":
        return Perl(name)
    if kind == "python":
        return load_class(name, Adapter, ENTRY_POINTS)()
    return ScriptAdapter(Path(service.adapter), is_remote=service.ssh is not None)
