"""The certified OpenID provider `oidc-provider`, which npm installs at its first use."""

import fcntl
import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lab.issuer import PublicCa
from lab.ports import free_port

_SCRIPT = Path(__file__).with_name("oidc-provider.mjs")


def missing() -> str | None:
    """Return why the provider cannot run here, or None if it can."""
    return None if shutil.which("npm") and not os.geteuid() else "needs root, nodejs and npm"


@contextmanager
def oidc_provider(ca: PublicCa, token_seconds: int) -> Iterator[str]:
    """Start the provider, and yield its URL. Its client's id is `gramway-cli`."""
    port = free_port()
    command = list(map(str, ["node", _SCRIPT, port, ca.certificate, ca.key, token_seconds]))
    with subprocess.Popen(command, cwd=_installed(), stdout=subprocess.PIPE, text=True) as node:
        try:
            if "ready\n" not in (node.stdout or ()):
                raise RuntimeError("oidc-provider did not start")
            yield f"https://localhost:{port}"
        finally:
            node.kill()


def _installed() -> Path:
    has_old_node = subprocess.check_output(["node", "--version"]).startswith(b"v18.")
    package = "oidc-provider@8" if has_old_node else "oidc-provider@9"  # Debian 12 has Node.js 18.
    folder = Path(os.environ.get("LAB_CACHE", "/var/cache/gramway-lab"), package)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "package-lock.json").exists():
            options = "--silent", "--ignore-scripts", "--prefix", str(folder)
            subprocess.run(["npm", "install", *options, package], check=True)
    return folder
