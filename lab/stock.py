"""A stock Globus GRAM5 site from Debian's packages, in a network of its own."""

import hashlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Self

import psutil

from lab.ours import SYSTEM_PATH

ADDRESS = "localhost:2119"

_SCRIPT = Path(__file__).with_name("gram5-site")


def missing_for_clients() -> str | None:
    """Return why Debian's Globus commands cannot run here, or None if they can."""
    program = shutil.which("globusrun", path=SYSTEM_PATH)
    return None if program else "needs Debian's globus-gram-client-tools"


def missing_for_site() -> str | None:
    if os.geteuid():
        return "needs root, to make a network namespace and an account"
    programs = ("ip", "tini", "globus-gatekeeper", "globus-job-manager", "grid-proxy-init")
    absent = [name for name in programs if not shutil.which(name, path=SYSTEM_PATH)]
    return f"needs {', '.join(absent)}; see lab/gram5-site" if absent else missing_for_clients()


def missing_for_library() -> str | None:
    is_installed = Path("/usr/include/globus/globus_gram_client.h").exists() and shutil.which("cc")
    return None if is_installed else "needs gcc, pkg-config and libglobus-gram-client-dev"


class StockSite:
    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="gram5-")).resolve()
        self.folder.chmod(0o755)
        self.home = self.folder / "home"
        self.account = "g5-" + hashlib.md5(bytes(self.folder)).hexdigest()[:8]
        # Prefixes that run a command in the site's network, as the caller or as the site's user.
        self.enter = ["nsenter", f"--net=/run/netns/{self.account}"]
        self.as_user = ["bash", str(_SCRIPT), "as", str(self.folder)]

    def __enter__(self) -> Self:
        try:
            self._script("up").check_returncode()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._script("down")
        shutil.rmtree(self.folder, ignore_errors=True)

    def stop_gatekeeper(self) -> None:
        gatekeeper = psutil.Process(int((self.folder / "gatekeeper.pid").read_text()))
        gatekeeper.kill()
        gatekeeper.wait()

    def _script(self, verb: str) -> subprocess.CompletedProcess[bytes]:
        environment = {"PATH": SYSTEM_PATH, "QUICKACK": "1"}
        return subprocess.run(["bash", _SCRIPT, verb, self.folder], env=environment)

    def environment(self) -> dict[str, str]:
        """Return the environment for Debian's commands, with a copy of the proxy for root."""
        proxy = shutil.copy(self.home / "proxy.pem", self.folder / "root-proxy.pem")
        return {
            "PATH": SYSTEM_PATH,
            "HOME": str(self.folder),
            "GLOBUS_HOSTNAME": "localhost",
            "X509_CERT_DIR": str(self.folder / "certificates"),
            "X509_USER_PROXY": str(proxy),
        }
