"""Storage servers for a module's tests: real ones, and some that fail when a test says so."""

import fcntl
import http.server
import os
import shutil
import socket
import subprocess
import tempfile
import threading
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import pytest

from gram.locations import encode_path
from lab import schedulers, storage
from support.harness import Harness
from support.transfers import serving

# A program that is started with this prefix is still root, but must obey file modes.
OBEYING_MODES = ["setpriv", "--bounding-set=-dac_override,-dac_read_search", "--inh-caps=-all"]


class Servers:
    """The file servers, started when first needed. All serve this host's files by their paths."""

    def __init__(self, stack, top):
        self._stack, self.top = stack, top
        self.site = stack.enter_context(Harness(top / "it", sections="[staging]\nretry_seconds=20"))
        self.user = self.site.user()

    def __getitem__(self, kind):
        return getattr(self, f"_{kind}")

    def url(self, kind, path):
        return self[kind].url + encode_path(str(path))

    def folder(self):
        """Return a new folder that every server may write to."""
        (folder := Path(tempfile.mkdtemp(dir=self.top))).chmod(0o777)
        return folder

    @cached_property
    def _apache(self):
        settings = self.site.settings
        return self._stack.enter_context(
            storage.apache(self.top, settings.host_certificate, settings.host_key)
        )

    _http = property(lambda self: self._apache[0])
    _https = property(lambda self: self._apache[1])

    @cached_property
    def _ftp(self):
        return self._stack.enter_context(storage.vsftpd(self.top))

    def vsftpd(self, *lines):
        """Start a vsftpd that obeys file modes, with more lines in its configuration."""
        storage.vsftpd(folder := self.folder())  # This only writes the usual settings.
        with (config := folder / "vsftpd.conf").open("a") as file:
            file.writelines(f"{line}\n" for line in lines)
        return storage.inetd("ftp", [*OBEYING_MODES, "vsftpd", config])

    @contextmanager
    def proftpd(self, *lines):
        """Start a ProFTPD with its built-in defaults. Its one user acts as nobody."""
        folder = Path(tempfile.mkdtemp(dir=self.top))
        hashed = subprocess.check_output(["openssl", "passwd", "-1", "secret"], text=True).strip()
        (users := folder / "users").write_text(f"ada:{hashed}:65534:65534::/:/bin/sh\n")
        users.chmod(0o600)
        usual = [
            *("ServerType inetd", "DefaultAddress 127.0.0.1", "DefaultServer on", "UseIPv6 off"),
            *("UseReverseDNS off", "User nobody", "Group nogroup", "ScoreboardFile off"),
            *("DelayTable none", "WtmpLog off", "TransferLog none", f"SystemLog {folder}/log"),
            *(f"AuthUserFile {users}", "AuthOrder mod_auth_file.c", "RequireValidShell off"),
        ]
        (config := folder / "proftpd.conf").write_text("\n".join([*usual, *lines, ""]))
        with storage.inetd("ftp", [_unpacked_proftpd(), "-c", config]) as server:
            yield replace(server, url=server.url.replace("//", "//ada:secret@"))

    @cached_property
    def _proftpd(self):
        return self._stack.enter_context(self.proftpd("AllowOverwrite on"))

    @contextmanager
    def plain_gridftp(self):
        """Start a GridFTP server that lets anyone in by plain FTP, as nobody."""
        with self.gridftp("-allow-anonymous", "-anonymous-user", "nobody") as server:
            yield replace(server, url=server.url.replace("gsiftp", "ftp"))

    @contextmanager
    def sftp_server(self, *flags):
        """Make sshd run OpenSSH's sftp-server with these flags, obeying file modes."""
        key = (keys := self.sshd.client_key.with_suffix(".pub")).read_text()
        command = " ".join([*OBEYING_MODES, "/usr/lib/openssh/sftp-server", *flags])
        keys.write_text(f'command="{command}" {key}')
        try:
            yield self["sftp"]
        finally:
            keys.write_text(key)

    def gridftp(self, *flags):
        settings = self.site.settings
        files = {
            "X509_USER_CERT": str(settings.host_certificate),
            "X509_USER_KEY": str(settings.host_key),
            "X509_CERT_DIR": str(settings.trust_folder),
        }
        return storage.gridftp(self.top, files, self.user.identity, *flags)

    @cached_property
    def _gsiftp(self):
        return self._stack.enter_context(self.gridftp())

    @cached_property
    def sshd(self):
        sshd = self._stack.enter_context(schedulers.sshd())
        (keys := self.site.home / ".ssh").mkdir()
        Path(shutil.copy(sshd.client_key, keys / "id_ed25519")).chmod(0o600)
        shutil.copy(sshd.known_hosts, keys / "known_hosts")
        return sshd

    @cached_property
    def _sftp(self):
        url = f"sftp://127.0.0.1:{self.sshd.port}"
        return storage.Server(url, partial(storage.kill_children, self.sshd.pid))

    @cached_property
    def _stock(self):
        server = storage.gass_server(self.site.environment(stock=True))
        return storage.Server(self._stack.enter_context(server), None)

    @cached_property
    def _gass(self):
        return storage.Server(self._stack.enter_context(serving(self.user)), None)

    _file = storage.Server("file://", None)


def _unpacked_proftpd():
    """Return ProFTPD's program. It is only unpacked, since installing it would remove vsftpd."""
    root = Path(os.environ.get("LAB_CACHE", "/var/cache/gramway-lab"), "proftpd")
    root.mkdir(parents=True, exist_ok=True)
    with root.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (root / "complete").exists():
            script = """apt-get -qq -o APT::Sandbox::User=root download proftpd-core
                for file in *.deb; do dpkg -x "$file" .; rm "$file"; done; touch complete"""
            subprocess.run(["sh", "-ec", script], cwd=root, check=True)
    if subprocess.run([program := root / "usr/sbin/proftpd", "-v"], capture_output=True).returncode:
        pytest.skip("needs the libraries of ProFTPD; see .ci/run")
    return program


@pytest.fixture(scope="module")
def servers():
    if missing := storage.missing():
        pytest.skip(missing)
    with ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        started = Servers(stack, stack.enter_context(schedulers.open_folder("storage-")))
        patch.setenv("HOME", str(started.site.home))
        yield started
        started.site.check_log()


@contextmanager
def web(respond):
    """Run a web server that calls `respond` with each handler, and lists its `.requests`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            server.requests.append((self.command, self.path, self.headers))
            with suppress(OSError):
                respond(self)

        do_HEAD = do_PUT = do_PROPFIND = do_MKCOL = do_CONNECT = do_GET  # noqa: N815

        def reply(self, status=200, body=b"", **headers):
            """Send a response. If the caller sets `Content_Length`, then close the connection."""
            self.close_connection = "Content_Length" in headers
            self.send_response(status)
            for name, value in {"Content_Length": len(body), **headers}.items():
                self.send_header(name.replace("_", "-"), str(value))
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        def log_message(self, *_):
            pass

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 256

        def count(self, method):
            return sum(request[0] == method for request in self.requests)

    with Server(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class StallingProxy:
    """A TCP proxy to a port. The connection that takes it past `limit` bytes stalls for ever."""

    def __init__(self, port, limit):
        self.passed, self.limit, self.is_holding = 0, limit, threading.Event()
        self._sockets = [socket.create_server(("127.0.0.1", 0))]
        self.port = self._sockets[0].getsockname()[1]
        threading.Thread(target=self._accept, args=[port], daemon=True).start()

    def _accept(self, port):
        with suppress(OSError):
            while near := self._sockets[0].accept()[0]:
                self._sockets += [near, far := socket.create_connection(("127.0.0.1", port))]
                for ends in [(near, far), (far, near)]:
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                self.passed += len(data)
                if self.passed > self.limit and not self.is_holding.is_set():
                    return self.is_holding.set()
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for sock in self._sockets:
            with suppress(OSError), sock:
                sock.shutdown(socket.SHUT_RDWR)


def tree(top):
    """Return each path in a folder, with a file's bytes and whether the file is executable."""
    return {
        str(path.relative_to(top)): path.is_file()
        and (path.read_bytes(), bool(path.stat().st_mode & 0o100))
        for path in Path(top).rglob("*")
    }


def write_files(top, files):
    for name, content in files.items():
        (path := Path(top, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(os.fsencode(content))
