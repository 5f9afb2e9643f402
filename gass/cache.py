"""An account's cache of staged files, in which jobs that fetch the same bytes share one copy.

    v1/content/SHA256          one read-only copy
    v1/jobs/JOB/NUMBER/NAME    a job's file; if it is shared, a hard link to that

The link count says whether content is in use, so there is no index to repair.
"""

import errno
import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_READ_AND_RUN = 0o500


class Cache:
    def __init__(self, root: Path, job_id: int) -> None:
        self._content = root / "v1/content"
        self._ours = root / "v1/jobs" / str(job_id)

    def entry(self, slot: str, name: str) -> Path:
        """Where the job's file will be. It keeps its name, which some programs look at."""
        usable = name not in ("", ".", "..") and len(os.fsencode(name)) < 256 and "\0" not in name
        return self._ours / slot / (name if usable else "file")

    def prepare(self) -> None:
        for folder in (self._content, self._ours):
            folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder.mkdir(mode=0o700, exist_ok=True)

    def store(self, entry: Path, chunks: Iterable[bytes]) -> str:
        """Returns the name of the content."""
        shutil.rmtree(entry.parent, ignore_errors=True)  # an earlier try, cut short
        entry.parent.mkdir()
        digest = hashlib.sha256()
        with entry.open("wb") as file:
            for chunk in chunks:
                digest.update(chunk)
                file.write(chunk)
        entry.chmod(_READ_AND_RUN)
        return digest.hexdigest()

    def share(self, entry: Path, content_name: str, link: Path) -> None:
        """Make `link` lead to the entry's bytes, for as long as any job has them."""
        with self._locked():
            target = self._pooled(entry, self._content / content_name)
            if os.path.lexists(link) and not link.is_symlink():
                raise FileExistsError(errno.EEXIST, "a real file has that name; move it away")
            spare = link.with_name(f".gramway-{self._ours.name}.link")
            spare.unlink(missing_ok=True)
            spare.symlink_to(target)
            spare.replace(link)

    def _pooled(self, entry: Path, content: Path) -> Path:
        with suppress(OSError):  # without hard links, the job has its own copy
            if not content.exists():
                os.link(entry, content)
                return content
            if _digest(content) == content.name:  # a job may have written to it after all
                os.link(content, spare := entry.parent.with_suffix(".link"))
                spare.replace(entry)
                return content
        return entry

    def release(self, links: Iterable[Path]) -> None:
        """Drop the job's entries, the content that no job is using, and links to that."""
        if not self._ours.exists():
            return
        with self._locked():
            shutil.rmtree(self._ours, ignore_errors=True)
            for content in self._content.iterdir():
                if content.stat().st_nlink == 1:
                    content.unlink()
            for link in filter(Path.is_symlink, links):
                if not link.exists() and link.readlink().is_relative_to(self._content.parent):
                    link.unlink()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with (self._content.parent / "lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
