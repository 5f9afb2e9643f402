"""A cluster's login node as users meet it, and a user's own machine from which to reach it.

The login node's sshd is real. It is behind a jump host, wants a key and then a password, forwards
nothing, and allows ten sessions. Its accounts' start-up files print greetings, and only a login
shell has the scheduler on its PATH. Everything listens on loopback only.
"""

import asyncio
import os
import pwd
import secrets
import shutil
import socket
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from lab import schedulers
from lab.ours import BIN, SYSTEM_PATH

PASSWORD = secrets.token_hex(8)

_SERVER_SETTINGS = (
    *("AuthenticationMethods publickey,password", "PasswordAuthentication yes"),
    *("AllowTcpForwarding no", "AllowStreamLocalForwarding no", "MaxSessions 10"),
    "Subsystem sftp /usr/lib/openssh/sftp-server",  # This kind is started by the account's shell.
)


def missing() -> str | None:
    """Return why a login node cannot run here, or None if it can."""
    absent = [name for name in ("tcsh", "rsync") if not shutil.which(name, path=SYSTEM_PATH)]
    absent += [] if Path("/usr/share/lmod").exists() else ["lmod"]
    return schedulers.missing() or (f"needs {', '.join(absent)}; see .ci/run" if absent else None)


def _system(*command: object, stdin: str = "") -> None:
    words = list(map(str, command))
    subprocess.run(words, input=stdin, text=True, env={"PATH": SYSTEM_PATH}, check=True)


class Link:
    """A TCP relay that delays all data by half of `round_trip_seconds`, and can be cut."""

    def __init__(self, target_port: int, round_trip_seconds: float) -> None:
        self._target_port, self._delay = target_port, round_trip_seconds / 2
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._loop, self._writers = asyncio.new_event_loop(), set[asyncio.StreamWriter]()
        self._loop.run_until_complete(asyncio.start_server(self._serve, sock=self._listener))
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._target_port)
        self._writers |= {writer, far_writer}
        await asyncio.gather(self._copy(reader, far_writer), self._copy(far_reader, writer))

    async def _copy(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError):
            while data := await reader.read(1 << 20):
                self._loop.call_later(self._delay, self._deliver, writer, data)
        self._loop.call_later(self._delay, writer.close)

    def _deliver(self, writer: asyncio.StreamWriter, data: bytes) -> None:
        if not writer.is_closing():
            writer.write(data)

    def cut(self) -> None:
        """Break every open connection, as a change of network does."""

        async def abort() -> None:
            while self._writers:
                self._writers.pop().transport.abort()

        asyncio.run_coroutine_threadsafe(abort(), self._loop).result()


class LoginNode:
    """The two servers, and the accounts on them. `variables` are what the scheduler needs."""

    def __init__(
        self, stack: ExitStack, variables: Mapping[str, str], round_trip_seconds: float = 0
    ) -> None:
        self._stack, self._variables = stack, variables
        self.folder = stack.enter_context(schedulers.open_folder("login-"))
        self.sshd = stack.enter_context(schedulers.sshd(settings=_SERVER_SETTINGS))
        self.jump_host = stack.enter_context(schedulers.sshd())
        self.link = Link(self.jump_host.port, round_trip_seconds)
        (self.folder / "modules/greet").mkdir(parents=True)
        (self.folder / "greet").mkdir()
        _write(self.folder / "greet/greet", '#!/bin/sh\necho "$GREETING $*"\n')
        module = f'setenv("GREETING", "hello")\nprepend_path("PATH", "{self.folder}/greet")\n'
        _write(self.folder / "modules/greet/1.0.lua", module)

    def add_account(self, shell: str = "/bin/bash") -> pwd.struct_passwd:
        name = f"gw-login-{secrets.token_hex(3)}"
        _system(
            "useradd", "--create-home", "--home-dir", self.folder / name, "--shell", shell, name
        )
        self._stack.callback(_system, "userdel", "--force", name)
        _system("chpasswd", "--crypt-method", "SHA256", stdin=f"{name}:{PASSWORD}\n")
        home = self.folder / name
        variables = {
            **self._variables,
            "MODULEPATH": f"{self.folder}/modules",
            "SCRATCH": f"{home}/big",
        }
        greeting = "echo Welcome to the cluster\n"
        profile = "".join(f"export {name}={value}\n" for name, value in variables.items())
        login = "".join(f"setenv {name} {value}\n" for name, value in variables.items())
        files = {".bashrc": greeting, ".profile": greeting + profile, ".tcshrc": greeting}
        for file, text in {**files, ".login": greeting + login}.items():
            _write(home / file, text)
        return pwd.getpwnam(name)

    @contextmanager
    def laptop(self, account: pwd.struct_passwd) -> Iterator["Laptop"]:
        with schedulers.open_folder("laptop-") as folder:
            try:
                yield (laptop := Laptop(folder, self, account))
            finally:
                laptop.switch_off()


class Laptop:
    """A user's machine, on which `ssh hpc` works. Its `ssh` only adds the configuration's path."""

    def __init__(self, folder: Path, node: LoginNode, account: pwd.struct_passwd) -> None:
        self.home, self.account, self.remote_home = folder, account, Path(account.pw_dir)
        self.config, self._prompts = folder / "ssh_config", folder / "prompts"
        (folder / "bin").mkdir()
        jump_key = (node.jump_host.known_hosts.read_text()).partition(" ")[2]
        hosts = f"{node.sshd.known_hosts.read_text()}[127.0.0.1]:{node.link.port} {jump_key}"
        _write(folder / "known_hosts", hosts)
        for name, server in [("key", node.sshd), ("jump_key", node.jump_host)]:
            _write(folder / name, server.client_key.read_text(), 0o600)
        _write(
            self.config,
            f"Host hpc other\n  Port {node.sshd.port}\n  IdentityFile {folder}/key\n"
            "  ProxyJump jump\n"
            f"Host jump\n  Port {node.link.port}\n  IdentityFile {folder}/jump_key\n"
            f"Host *\n  HostName 127.0.0.1\n  User {account.pw_name}\n"
            f"  UserKnownHostsFile {folder}/known_hosts\n  KexAlgorithms curve25519-sha256\n",
            0o600,
        )
        _write(folder / "bin/ssh", f'#!/bin/sh\nexec /usr/bin/ssh -F {self.config} "$@"\n')
        _write(folder / "askpass", f"#!/bin/sh\necho >>{self._prompts}\necho {PASSWORD}\n")
        self.unattended = {
            "HOME": str(folder),
            "PATH": f"{folder}/bin:{BIN}:{SYSTEM_PATH}",
            "LC_ALL": "C.UTF-8",
        }
        #: With these variables, a person is there who answers each prompt.
        self.attended = self.unattended | {
            "SSH_ASKPASS": f"{folder}/askpass",
            "SSH_ASKPASS_REQUIRE": "force",
        }

    @property
    def prompts(self) -> int:
        """How often the person has been asked for the password."""
        return self._prompts.stat().st_size if self._prompts.exists() else 0

    def processes(self) -> list[psutil.Process]:
        """Return all that runs on this machine. `ssh` overwrites its variables with its title."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                is_ssh = process.name() == "ssh" and process.cwd().startswith(str(self.home))
                is_own = is_ssh or process.environ().get("HOME") == str(self.home)
                if (
                    is_own
                    and process.status() != psutil.STATUS_ZOMBIE
                    and process.pid != os.getpid()
                ):
                    found.append(process)
        return found

    def switch_off(self) -> None:
        while processes := self.processes():
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            time.sleep(0.02)


def _write(path: Path, text: str, mode: int = 0o755) -> None:
    path.write_text(text)
    path.chmod(mode)
