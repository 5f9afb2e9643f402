"""Real schedulers and a real sshd, each on loopback only, for as long as a `with` lasts."""

import hashlib
import os
import shlex
import shutil
import socket
import subprocess
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from lab.ours import SYSTEM_PATH

_PROGRAMS = ("ip", "socat", "slurmctld", "munged", "slurmdbd", "mariadbd", "patchelf", "sshd")


def missing() -> str | None:
    """Return why the schedulers cannot run here, or None if they can."""
    if os.geteuid():
        return "needs root, to make network namespaces and accounts"
    absent = [name for name in _PROGRAMS if not shutil.which(name, path=SYSTEM_PATH)]
    return f"needs {', '.join(absent)}; see .ci/run" if absent else None


@contextmanager
def open_folder(prefix: str) -> Iterator[Path]:
    """Yield a temporary folder that has a short path and that every account can enter."""
    with tempfile.TemporaryDirectory(prefix=prefix, dir="/tmp", ignore_cleanup_errors=True) as name:
        Path(name).chmod(0o755)
        yield Path(name)


@dataclass(frozen=True)
class Cluster:
    """A running scheduler."""

    folder: Path
    environment: dict[str, str]  # the variables that the scheduler's commands need
    enter: Sequence[str] = ()  # a prefix that runs a command in the cluster's client network
    settings: Mapping[str, str] = field(default_factory=dict)  # the variables for its script

    @property
    def namespace(self) -> str:
        """The network namespace in which Slurm and its jobs run."""
        return f"slurm-{hashlib.md5(bytes(self.folder)).hexdigest()[:7]}"

    def run(self, *command: str) -> str:
        """Run a command as the cluster's admin, and return its output."""
        return subprocess.check_output(
            [*self.enter, *command], env=self.environment, text=True, cwd="/"
        )

    def lose_state(self) -> None:
        """Restart Slurm's controller without its jobs, so that it gives their ids to new ones."""
        script = Path(__file__).with_name("slurm-site")
        command = [*self.enter, "bash", str(script), "forget", str(self.folder)]
        subprocess.check_call(command, env={"PATH": SYSTEM_PATH, **self.settings})


class StartFailed(Exception):
    """A cluster did not start. The message has the output of its script and daemons."""


@contextmanager
def cluster(name: str, enter: Sequence[str] = (), **settings: str) -> Iterator[Cluster]:
    """Start slurm, gridengine or condor. The head of each one's script lists its `settings`."""
    with ExitStack() as stack:
        try:
            started = stack.enter_context(_cluster(name, enter, settings))
        except StartFailed as failure:
            # A lab's ports follow from its folder's name, so they may be taken: try another.
            warnings.warn(f"starting {name} a second time: {failure}", stacklevel=3)
            started = stack.enter_context(_cluster(name, enter, settings))
        yield started


@contextmanager
def _cluster(name: str, enter: Sequence[str], settings: dict[str, str]) -> Iterator[Cluster]:
    script = Path(__file__).with_name(f"{name}-site")
    environment = {**os.environ, "PATH": SYSTEM_PATH, **settings}
    with open_folder(f"{name}-") as top:

        def command(verb: str) -> list[str]:
            return [*enter, "bash", str(script), verb, str(top / "lab")]

        try:
            with (top / "up.log").open("w") as log:
                if subprocess.call(command("up"), env=environment, stdout=log, stderr=log):
                    logs = [top / "up.log", *top.glob("lab/start.log")]
                    raise StartFailed("\n".join(file.read_text()[-2000:] for file in logs))
            lines = subprocess.check_output(command("env"), env=environment, text=True)
            exports = shlex.split(lines.replace('"$PATH"', "/usr/bin:/bin"))[1:]
            pairs = (export.split("=", 1) for export in exports)
            yield Cluster(top / "lab", {"PATH": "/usr/bin:/bin", **dict(pairs)}, enter, settings)
        finally:
            subprocess.check_call(command("down"), env=environment)


class Sshd:
    """An SSH server that accepts `client_key` for every account."""

    def __init__(self, folder: Path, uses_pam: bool, settings: Sequence[str]) -> None:
        self.client_key, self.known_hosts = folder / "client", folder / "known_hosts"
        self.log, self._config = folder / "log", folder / "config"
        for key in (self.client_key, host_key := folder / "host"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        self.client_key.chmod(0o644)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.known_hosts.write_text(f"[127.0.0.1]:{self.port} {(folder / 'host.pub').read_text()}")
        lines = [
            *settings,  # The first value of a setting is the one that counts.
            f"ListenAddress 127.0.0.1:{self.port}",
            f"HostKey {host_key}",
            f"AuthorizedKeysFile {self.client_key}.pub",
            f"UsePAM {'yes' if uses_pam else 'no'}",
            *("StrictModes no", "PasswordAuthentication no", "PidFile none"),
            "KbdInteractiveAuthentication no",
            *(
                []
                if any("Subsystem" in line for line in settings)
                else ["Subsystem sftp internal-sftp"]
            ),
        ]
        self._config.write_text("\n".join(lines) + "\n")

    def start(self) -> None:
        Path("/run/sshd").mkdir(mode=0o755, exist_ok=True)
        program = shutil.which("sshd", path=SYSTEM_PATH) or "sshd"
        with self.log.open("ab") as log:
            command = [program, "-D", "-e", "-f", str(self._config)]
            self._daemon = subprocess.Popen(command, stderr=subprocess.PIPE, start_new_session=True)
            assert self._daemon.stderr
            while b"listening" not in (line := self._daemon.stderr.readline()):
                if not line:
                    raise RuntimeError("sshd did not start")
            self._copier = subprocess.Popen(["cat"], stdin=self._daemon.stderr, stdout=log)

    def stop(self) -> None:
        """Kill the server and all of its connections."""
        daemon = psutil.Process(self._daemon.pid)
        for process in [daemon, *daemon.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                if process.name().startswith("sshd"):
                    process.kill()
        with self._daemon, self._copier:
            self._copier.kill()

    @property
    def pid(self) -> int:
        return self._daemon.pid

    def logins(self) -> int:
        return self.log.read_text().count("Accepted ")


@contextmanager
def sshd(*, uses_pam: bool = True, settings: Sequence[str] = ()) -> Iterator[Sshd]:
    with open_folder("sshd-") as folder:
        (server := Sshd(folder, uses_pam, settings)).start()
        try:
            yield server
        finally:
            server.stop()
