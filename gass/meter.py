"""The progress of a set of transfers, which another thread can read."""

import threading

from gram.moved import Moved

_MAX_FILE_BYTES = 1 << 50  # a limit on sizes, since a server can claim any size


class ProgressMeter:
    """The counts of bytes and files that have been transferred."""

    def __init__(self) -> None:
        self.retry_reason = ""  # why a transfer is being retried
        self._files: dict[object, tuple[int, ...]] = {}  # position, size, is_done
        self._sums = [0, 0, 0]
        self._lock = threading.Lock()

    @property
    def moved(self) -> Moved:
        with self._lock:
            moved, total, files = self._sums
            return Moved(moved, min(total, 4 * _MAX_FILE_BYTES), files, len(self._files))

    def update(
        self, file: object, position: int, size: int | None, *, is_done: bool = False
    ) -> None:
        new = position, max(position, min(size or 0, _MAX_FILE_BYTES)), is_done
        with self._lock:
            self._update_sums(self._files.get(file, (0, 0, 0)), new)
            self._files[file] = new

    def remove(self, file: object) -> None:
        with self._lock:
            self._update_sums(self._files.pop(file, (0, 0, 0)), (0, 0, 0))

    def _update_sums(self, old: tuple[int, ...], new: tuple[int, ...]) -> None:
        self._sums = [total + new[index] - old[index] for index, total in enumerate(self._sums)]
