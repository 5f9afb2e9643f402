"""An account's cache of staged files, in which jobs that fetch the same bytes share one copy.

    v1/content/SHA256          one read-only copy
    v1/jobs/JOB/NUMBER/NAME    a hard link to it, for as long as the job needs it

The link count says whether content is in use, so there is no index to lock or to repair.
"""

import hashlib
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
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

    def store(self, entry: Path, chunks: Iterable[bytes]) -> None:
        shutil.rmtree(entry.parent, ignore_errors=True)  # an earlier try, cut short
        entry.parent.mkdir()
        digest = hashlib.sha256()
        with entry.open("wb") as file:
            for chunk in chunks:
                digest.update(chunk)
                file.write(chunk)
        entry.chmod(_READ_AND_RUN)
        self._share(entry, self._content / digest.hexdigest())

    def _share(self, entry: Path, content: Path) -> None:
        # If links fail, or another job removes the content just now, ours stays a private copy.
        with suppress(OSError):
            try:
                os.link(entry, content)
            except FileExistsError:
                if _digest(content) == content.name:  # a job may have written to it after all
                    spare = entry.parent.with_suffix(".link")
                    os.link(content, spare)
                    spare.replace(entry)

    def release(self) -> None:
        """Drop the job's entries, and all content that no job is using."""
        if not self._ours.exists():
            return
        shutil.rmtree(self._ours, ignore_errors=True)
        for content in self._content.iterdir():
            with suppress(FileNotFoundError):
                if content.stat().st_nlink == 1:
                    content.unlink()


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
