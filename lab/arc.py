"""An ARC CE from Debian's packages, in a network of its own."""

import hashlib
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from lab.ours import SYSTEM_PATH
from lab.schedulers import open_folder

_SCRIPT = Path(__file__).with_name("arc-site")


def missing() -> str | None:
    """Return why ARC cannot run here, or None if it can."""
    is_installed = shutil.which("arcproxy", path=SYSTEM_PATH) and Path("/usr/share/arc").is_dir()
    return None if is_installed else "needs ARC CE; the head of lab/arc-site names its packages"


@dataclass(frozen=True)
class ArcSite:
    """A running ARC CE, which listens at https://localhost/arex."""

    namespace: str
    ca: Path
    proxy: Path


@contextmanager
def arc_site() -> Iterator[ArcSite]:
    with open_folder("arc-") as top:
        folder, environment = top / "lab", {"PATH": SYSTEM_PATH, "QUICKACK": "1"}
        try:
            subprocess.run(["bash", _SCRIPT, "up", folder], env=environment, check=True)
            name = f"arc-{hashlib.md5(bytes(folder)).hexdigest()[:8]}"
            yield ArcSite(name, folder / "ca.pem", folder / "home/proxy.pem")
        finally:
            subprocess.run(["bash", _SCRIPT, "down", folder], env=environment)
