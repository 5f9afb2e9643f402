"""The guard that keeps a parser inside one folder, whatever paths its input names."""

import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from typing import Any

_READING = ("open", "os.scandir", "os.listdir")
_FORBIDDEN = (
    *("subprocess.", "socket.", "shutil.", "os.system", "os.exec", "os.fork", "os.posix_spawn"),
    *("os.mkdir", "os.remove", "os.rmdir", "os.rename", "os.link", "os.symlink", "os.truncate"),
    *("os.chmod", "os.chown", "os.utime"),
)
_PYTHON_ITSELF = {"importlib._bootstrap", "linecache"}  # These read source code.


class _Outside(BaseException):
    """An input names a path outside the folder. No parser catches this type."""


class Confinement:
    """A folder with no links, in which code may only read. Create one for each process."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._is_active = folder, False
        sys.addaudithook(self._audit)
        for name in ("stat", "lstat", "access"):  # These have no audit event.
            setattr(os, name, self._checked(getattr(os, name)))

    @contextmanager
    def active(self) -> Iterator[None]:
        """End the block before it reads elsewhere. A write, a command or a socket is a finding."""
        with chdir(self._folder), suppress(_Outside):
            self._is_active = True
            try:
                yield
            finally:
                self._is_active = False

    def _checked(self, function: Callable[..., object]) -> Callable[..., object]:
        def checked(path: Any, *arguments: object, **options: object) -> object:
            # Resolving a path inside the folder looks at each folder above it.
            if self._is_active and Path(os.fsdecode(path)) not in self._folder.parents:
                self._check(path)
            return function(path, *arguments, **options)

        return checked

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if not self._is_active:
            return
        is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT)
        if (is_write or event.startswith(_FORBIDDEN)) and not _is_by_python():
            raise AssertionError(f"the parser tried {event} with {arguments}")
        if event in _READING:
            self._check(arguments[0] or ".")

    def _check(self, path: Any) -> None:
        is_inside = not isinstance(path, int) and Path(
            os.path.abspath(os.fsdecode(path))
        ).is_relative_to(self._folder)
        if not (is_inside or _is_by_python()):
            raise _Outside


def _is_by_python() -> bool:
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_globals.get("__name__") in _PYTHON_ITSELF for frame, _ in frames)
