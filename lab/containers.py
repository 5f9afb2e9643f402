"""Apptainer from conda-forge, a small image, and Debian's Docker registry on loopback."""

import fcntl
import gzip
import hashlib
import io
import json
import os
import platform
import shutil
import subprocess
import tarfile
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lab.ports import free_port

_MANIFEST_TYPE = "application/vnd.docker.distribution.manifest.v2+json"
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def missing() -> str | None:
    """Return why containers cannot run here, or None if they can."""
    absent = [
        name for name in ("micromamba", "busybox", "docker-registry") if not shutil.which(name)
    ]
    return f"needs root, {', '.join(absent)}; see .ci/run" if absent or os.geteuid() else None


def apptainer() -> Path:
    """Return the path of Apptainer, which is installed at its first use."""
    folder = Path(os.environ.get("LAB_CACHE", "/var/cache/gramway-lab"), "apptainer")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "bin/apptainer").exists():
            options = "--quiet", "--yes", "--prefix", str(folder), "--channel", "conda-forge"
            subprocess.run(
                ["micromamba", "create", *options, "apptainer=1.4"], check=True, umask=0o22
            )
    return folder / "bin/apptainer"


def make_image(folder: Path) -> Path:
    """Make an image that has only BusyBox, behind absolute links, and the file /inside."""
    for name in ("bin", "dev", "proc", "tmp", "var/tmp"):
        (folder / name).mkdir(parents=True)
    shutil.copy(shutil.which("busybox") or "busybox", folder / "bin")
    for name in subprocess.check_output(["busybox", "--list"], text=True).split():
        if name != "busybox":
            (folder / "bin" / name).symlink_to("/bin/busybox")
    (folder / "inside").write_text("inside\n")
    return folder


@contextmanager
def registry(folder: Path, image: Path, command: list[str]) -> Iterator[str]:
    """Serve an image that runs `command` by default, and yield its `docker://` name."""
    address = f"127.0.0.1:{free_port()}"
    settings = {
        "version": 0.1,
        "log": {"level": "info", "accesslog": {"disabled": True}},
        "http": {"addr": address},
        "storage": {"filesystem": {"rootdirectory": str(folder / "data")}},
    }
    folder.mkdir()
    (folder / "config.yml").write_text(json.dumps(settings))
    words = ["docker-registry", "serve", str(folder / "config.yml")]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as server:
        try:
            if not any("listening on" in line for line in server.stderr or ()):
                raise RuntimeError("the registry did not start")
            _push(f"http://{address}/v2/small", image, command)
            yield f"docker://{address}/small:latest"
        finally:
            server.kill()


def _push(url: str, image: Path, command: list[str]) -> None:
    def send(method: str, target: str, data: bytes, kind: str = "application/octet-stream") -> str:
        request = urllib.request.Request(target, data, {"Content-Type": kind}, method=method)
        with _OPENER.open(request) as response:
            return str(response.headers["Location"])

    def upload(data: bytes, kind: str) -> dict[str, object]:
        send("PUT", f"{send('POST', f'{url}/blobs/uploads/', b'')}&digest={_digest(data)}", data)
        kind = f"application/vnd.docker.{kind}"
        return {"mediaType": kind, "size": len(data), "digest": _digest(data)}

    with tarfile.open(fileobj=(layer := io.BytesIO()), mode="w") as archive:
        archive.add(image, ".")
    config = {
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "os": "linux",
        "config": {"Cmd": command, "Env": ["PATH=/bin", "FROM_IMAGE=yes"]},
        "rootfs": {"type": "layers", "diff_ids": [_digest(layer.getvalue())]},
    }
    manifest = {
        "schemaVersion": 2,
        "mediaType": _MANIFEST_TYPE,
        "config": upload(json.dumps(config).encode(), "container.image.v1+json"),
        "layers": [upload(gzip.compress(layer.getvalue()), "image.rootfs.diff.tar.gzip")],
    }
    send("PUT", f"{url}/manifests/latest", json.dumps(manifest).encode(), _MANIFEST_TYPE)


def _digest(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"
