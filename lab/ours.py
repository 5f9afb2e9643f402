"""A gramway site, served by its real processes."""

import itertools
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

from clients.transport.user import User
from gatekeeper.admin import site_folder, user_environment
from gatekeeper.ca import key_pairs, users
from gatekeeper.config import settings, settings_file
from gatekeeper.launcher.accounts import own_account
from gram.contacts import ServiceContact
from gsi import gridmap
from gsi.ca import CertificateAuthority
from gsi.credential import Credential, read_proxy
from gsi.files import write_private
from gsi.trust import TrustFolder
from lab.ports import free_port

BIN = Path(sys.executable).parent
SYSTEM_PATH = "/usr/bin:/bin:/usr/sbin:/sbin"


class OurSite:
    """A gramway site in a temporary folder."""

    def __init__(
        self,
        top: Path,
        settings_text: str = "",
        enter: Sequence[str] = (),
        *,
        shared: bool = False,
        services: Sequence[str] = (),
        sections: str = "",
    ) -> None:
        """Create the site. `enter` is a prefix that runs a command in another network."""
        self.folder, self.home, self.log = top / "site", top / "home", top / "log"
        self._enter = enter
        self.extra_environment: dict[str, str] = {}
        self.home.mkdir(parents=True)
        site_folder.create(self.folder, port=free_port(), services=services, shared=shared)
        path = self.folder / settings.FILE_NAME
        path.write_text(settings_text + "\n" + path.read_text() + sections)
        self._load()

    def _load(self) -> None:
        self.settings = settings_file.load(self.folder)
        self.contact = ServiceContact(self.settings.host, self.settings.port)
        self.address = self.settings.contact

    def move_to(self, address: str) -> None:
        """Give the site another address and a certificate for it. Call this before `start`."""
        path = self.folder / settings.FILE_NAME
        path.write_text(re.sub(r"(?m)^(host|listen) = .*", rf'\1 = "{address}"', path.read_text()))
        self._load()
        authority = CertificateAuthority(Credential.from_pem((self.folder / "ca.pem").read_bytes()))
        files = self.settings.host_certificate, self.settings.host_key
        key_pairs.save_pair(authority.issue_host([address]), *files)

    def let_in(self, other: "OurSite") -> None:
        """Authorize the other site's first user at this site."""
        if other is not self:
            self.let_in_others(other.settings.trust_folder, other.user().identity)

    def let_in_others(self, trust_folder: Path, identity: str) -> None:
        """Authorize an identity, and copy the CAs of each trust folder to the other."""
        for source, target in itertools.permutations([trust_folder, self.settings.trust_folder]):
            shutil.copytree(source, target, dirs_exist_ok=True)
        gridmap.append(self.settings.grid_mapfile, identity, own_account().name)

    def start(self) -> None:
        with self.log.open("ab") as log:
            self.launcher = subprocess.Popen(
                [*self._enter, BIN / "gramway", "serve", self.folder],
                env={**os.environ, "HOME": str(self.home), **self.extra_environment},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        line = self.launcher.stdout.readline() if self.launcher.stdout else ""
        if line != f"ready {self.address}\n":
            raise RuntimeError(f"the site did not start: {line}{self.log.read_text()}")

    def stop(self) -> int:
        with self.launcher:
            self.launcher.terminate()
        return self.launcher.returncode

    def kill(self) -> None:
        """Kill all of the site's own processes at once, but not its jobs."""
        for process in [psutil.Process(self.launcher.pid), *self._children()]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.stop()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def gatekeeper(self) -> psutil.Process:
        (process,) = self.processes("gatekeeper")
        return process

    def managers(self) -> list[psutil.Process]:
        return self.processes("serve")  # A fork keeps the launcher's command line.

    def processes(self, word: str) -> list[psutil.Process]:
        """Return the launcher's children that have `word` in their command line."""
        matches = []
        for child in self._children():
            with suppress(psutil.NoSuchProcess):
                matches += [child] if word in child.cmdline() else []
        return matches

    def _children(self) -> list[psutil.Process]:
        return psutil.Process(self.launcher.pid).children()

    def environment(self, user: str = users.FIRST_USER, *, stock: bool = False) -> dict[str, str]:
        """Return the environment for gramway's commands, or with `stock` for Debian's."""
        common = {"HOME": str(self.home), "CONTACT": self.address, "LC_ALL": "C.UTF-8"}
        path = SYSTEM_PATH if stock else f"{BIN}:{SYSTEM_PATH}"
        local = {"GLOBUS_HOSTNAME": "localhost"} if stock else {}
        return self._client_environment(user) | common | local | {"PATH": path}

    def _client_environment(self, user: str) -> dict[str, str]:
        """Return a user's variables. Another account's proxy is copied, as clients refuse it."""
        variables = user_environment.client_environment(self.settings, user)
        if (proxy := Path(variables["X509_USER_PROXY"])).stat().st_uid != os.geteuid():
            write_private(copy := self.home / f"{user}.proxy", proxy.read_bytes())
            variables["X509_USER_PROXY"] = str(copy)
        return variables

    def user(self, name: str = users.FIRST_USER) -> User:
        proxy = read_proxy(Path(self._client_environment(name)["X509_USER_PROXY"]))
        return User(proxy, TrustFolder(self.settings.trust_folder))
