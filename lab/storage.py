"""Real storage servers from Debian, on loopback only, for as long as a `with` lasts.

Each serves the files of this host under their own paths, as the current account or,
if it refuses to run as root, as nobody.
"""

import os
import pwd
import shutil
import signal
import socket
import subprocess
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

from lab.ours import SYSTEM_PATH
from lab.ports import free_port

_PROGRAMS = ("globus-gridftp-server", "globus-gass-server", "globus-url-copy", "apache2", "vsftpd")
_APACHE_MODULES = ("mpm_event", "authz_core", "dav", "dav_fs", "ssl", "alias")


def missing() -> str | None:
    """Return why the servers cannot run here, or None if they can."""
    if os.geteuid():
        return "needs root, as vsftpd and sshd do"
    absent = [name for name in (*_PROGRAMS, "sshd") if not shutil.which(name, path=SYSTEM_PATH)]
    return f"needs {', '.join(absent)}; see .ci/run" if absent else None


@dataclass(frozen=True)
class Server:
    url: str
    cut: Callable[[], None]  # kills the processes that serve connections


def kill_children(pid: int) -> None:
    for child in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if child.name() != "cat":  # `cat` copies a log.
                child.kill()


@contextmanager
def _process(
    command: Sequence[object], environment: Mapping[str, str] = {}, **options: object
) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(  # type: ignore[call-overload]
        list(map(str, command)),
        env={**environment, "PATH": SYSTEM_PATH},
        start_new_session=True,
        text=True,
        **options,
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def inetd(
    scheme: str, command: Sequence[object], environment: Mapping[str, str] = {}
) -> Iterator[Server]:
    """Start the program for each connection, so there is no wait for it to listen."""
    children: list[subprocess.Popen[bytes]] = []

    def serve(listener: socket.socket) -> None:
        with suppress(OSError):
            while True:
                with listener.accept()[0] as connection:
                    children.append(
                        subprocess.Popen(
                            list(map(str, command)),
                            env={**environment, "PATH": SYSTEM_PATH},
                            stdin=connection.fileno(),
                            stdout=connection.fileno(),
                            stderr=subprocess.DEVNULL,
                        )
                    )

    def cut() -> None:
        while children:
            (child := children.pop()).kill()
            child.wait()

    with socket.create_server(("127.0.0.1", 0), backlog=128) as listener:
        threading.Thread(target=serve, args=[listener], daemon=True).start()
        try:
            yield Server(f"{scheme}://localhost:{listener.getsockname()[1]}", cut)
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            cut()


def gridftp(
    folder: Path, environment: Mapping[str, str], identity: str, *flags: str
) -> AbstractContextManager[Server]:
    """Start a GridFTP server. `environment` has the X509_ variables that name its files."""
    (mapfile := folder / "gridftp-mapfile").write_text(f'"{identity}" root\n')
    command = ["globus-gridftp-server", "-inetd", "-allow-root", "-allow-disabled-login"]
    command += ["-data-interface", "127.0.0.1", "-disable-usage-stats", "-c", os.devnull, *flags]
    own = {"GRIDMAP": str(mapfile), "GLOBUS_HOSTNAME": "localhost"}
    return inetd("gsiftp", command, {**environment, **own})


def vsftpd(folder: Path) -> AbstractContextManager[Server]:
    lines = [
        *("listen=NO", "run_as_launching_user=YES", "anonymous_enable=YES", "anon_root=/"),
        *("write_enable=YES", "anon_upload_enable=YES", "anon_mkdir_write_enable=YES"),
        *("anon_other_write_enable=YES", "anon_world_readable_only=NO", "anon_umask=022"),
        *("seccomp_sandbox=NO", "xferlog_enable=NO"),
    ]
    (config := folder / "vsftpd.conf").write_text("\n".join(lines) + "\n")
    return inetd("ftp", ["vsftpd", config])


@contextmanager
def apache(folder: Path, certificate: Path, key: Path) -> Iterator[tuple[Server, Server]]:
    """Start a WebDAV server for http and https. It logs requests to `access.log`."""
    plain, secure = free_port(), free_port()
    (state := folder / "apache").mkdir()
    os.chown(state, pwd.getpwnam("nobody").pw_uid, -1)
    modules = (
        f"LoadModule {m}_module /usr/lib/apache2/modules/mod_{m}.so" for m in _APACHE_MODULES
    )
    lines = [
        *modules,
        *("ServerName localhost", "User nobody", "Group nogroup", "DocumentRoot /"),
        *(f"DefaultRuntimeDir {state}", f"PidFile {state}/pid", f"DavLockDB {state}/locks"),
        *(f"Listen 127.0.0.1:{plain}", f"Listen 127.0.0.1:{secure}", "StartServers 1"),
        *("ErrorLog |/bin/cat", f'CustomLog {folder}/access.log "%m %U %>s %{{remote}}p"'),
        *("<Directory />", "Dav On", "</Directory>", "LimitRequestBody 0"),
        f"<VirtualHost 127.0.0.1:{secure}>",
        *("SSLEngine on", f'SSLCertificateFile "{certificate}"', f'SSLCertificateKeyFile "{key}"'),
        "</VirtualHost>",
    ]
    (config := folder / "apache.conf").write_text("\n".join(lines) + "\n")
    command = ["apache2", "-DFOREGROUND", "-d", state, "-f", config]
    with _process(command, stdout=subprocess.PIPE) as server:
        if not any("resuming normal operations" in line for line in server.stdout or ()):
            raise RuntimeError("Apache did not start")
        threading.Thread(target=list, args=[server.stdout], daemon=True).start()
        cut = partial(kill_children, server.pid)
        yield Server(f"http://localhost:{plain}", cut), Server(f"https://localhost:{secure}", cut)


@contextmanager
def gass_server(environment: Mapping[str, str], *flags: str) -> Iterator[str]:
    """Start the stock GASS server. It listens everywhere, but admits only its own identity."""
    command = ["globus-gass-server", *flags]
    with _process(command, environment, stdout=subprocess.PIPE) as server:
        yield server.stdout.readline().strip() if server.stdout else ""
