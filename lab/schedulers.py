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
    """Why the schedulers cannot run here, if they cannot."""
    if os.geteuid():
        return "needs root, to make network namespaces and accounts"
    absent = [name for name in _PROGRAMS if not shutil.which(name, path=SYSTEM_PATH)]
    return f"needs {', '.join(absent)}; see .ci/run" if absent else None


@contextmanager
def open_folder(prefix: str) -> Iterator[Path]:
    """Its path is short, and every account can reach it."""
    with tempfile.TemporaryDirectory(prefix=prefix, dir="/tmp", ignore_cleanup_errors=True) as name:
        Path(name).chmod(0o755)
        yield Path(name)


@dataclass(frozen=True)
class Cluster:
    folder: Path
    environment: dict[str, str]  # that its commands need
    enter: Sequence[str] = ()  # puts a command into the network from which it was started
    settings: Mapping[str, str] = field(default_factory=dict)  # of its script

    @property
    def namespace(self) -> str:
        """Slurm's, in which its jobs run."""
        return f"slurm-{hashlib.md5(bytes(self.folder)).hexdigest()[:7]}"

    def run(self, *words: str) -> str:
        """As its admin."""
        return subprocess.check_output(
            [*self.enter, *words], env=self.environment, text=True, cwd="/"
        )

    def lose_state(self) -> None:
        """Restart Slurm's controller without its jobs, so that it gives their ids to new ones."""
        script = Path(__file__).with_name("slurm-site")
        words = [*self.enter, "bash", str(script), "forget", str(self.folder)]
        subprocess.check_call(words, env={"PATH": SYSTEM_PATH, **self.settings})


class StartFailed(Exception):
    """With what the script and the daemons said."""


@contextmanager
def cluster(name: str, enter: Sequence[str] = (), **settings: str) -> Iterator[Cluster]:
    """`name` is slurm, gridengine or condor. The head of its script lists the `settings`."""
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

        def words(verb: str) -> list[str]:
            return [*enter, "bash", str(script), verb, str(top / "lab")]

        try:
            with (top / "up.log").open("w") as log:
                if subprocess.call(words("up"), env=environment, stdout=log, stderr=log):
                    logs = [top / "up.log", *top.glob("lab/start.log")]
                    raise StartFailed("\n".join(each.read_text()[-2000:] for each in logs))
            lines = subprocess.check_output(words("env"), env=environment, text=True)
            exports = shlex.split(lines.replace('"$PATH"', "/usr/bin:/bin"))[1:]
            pairs = (export.split("=", 1) for export in exports)
            yield Cluster(top / "lab", {"PATH": "/usr/bin:/bin", **dict(pairs)}, enter, settings)
        finally:
            subprocess.check_call(words("down"), env=environment)


class Sshd:
    """It lets `client_key` in to every account."""

    def __init__(self, folder: Path, uses_pam: bool) -> None:
        self.client_key, self.known_hosts = folder / "client", folder / "known_hosts"
        self.log, self._config = folder / "log", folder / "config"
        for key in (self.client_key, host_key := folder / "host"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        self.client_key.chmod(0o644)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.known_hosts.write_text(f"[127.0.0.1]:{self.port} {(folder / 'host.pub').read_text()}")
        lines = [
            f"ListenAddress 127.0.0.1:{self.port}",
            f"HostKey {host_key}",
            f"AuthorizedKeysFile {self.client_key}.pub",
            f"UsePAM {'yes' if uses_pam else 'no'}",
            *("StrictModes no", "PasswordAuthentication no", "PidFile none"),
            *("KbdInteractiveAuthentication no", "Subsystem sftp internal-sftp"),
        ]
        self._config.write_text("\n".join(lines) + "\n")

    def start(self) -> None:
        Path("/run/sshd").mkdir(mode=0o755, exist_ok=True)
        program = shutil.which("sshd", path=SYSTEM_PATH) or "sshd"
        with self.log.open("ab") as log:
            words = [program, "-D", "-e", "-f", str(self._config)]
            self._daemon = subprocess.Popen(words, stderr=subprocess.PIPE, start_new_session=True)
            assert self._daemon.stderr
            while b"listening" not in (line := self._daemon.stderr.readline()):
                if not line:
                    raise RuntimeError("sshd did not start")
            self._copier = subprocess.Popen(["cat"], stdin=self._daemon.stderr, stdout=log)

    def stop(self) -> None:
        """With no warning, and its connections too."""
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
        return self.log.read_text().count("Accepted publickey")


@contextmanager
def sshd(*, uses_pam: bool = True) -> Iterator[Sshd]:
    with open_folder("sshd-") as folder:
        (server := Sshd(folder, uses_pam)).start()
        try:
            yield server
        finally:
            server.stop()
