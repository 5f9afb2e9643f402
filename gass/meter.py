"""Counting what a set of transfers has moved, for another thread to read."""

import threading

from gram.moved import Moved

_MOST_BELIEVED = 1 << 50  # of a size, which a server may simply make up


class Meter:
    def __init__(self) -> None:
        self.trouble = ""  # why a transfer is being tried again
        self._shares: dict[object, tuple[int, int, bool]] = {}
        self._sums = (0, 0, 0)
        self._lock = threading.Lock()

    @property
    def moved(self) -> Moved:
        with self._lock:
            return Moved(
                self._sums[0],
                min(self._sums[1], 4 * _MOST_BELIEVED),
                self._sums[2],
                len(self._shares),
            )

    def note(self, file: object, position: int, size: int | None, *, is_done: bool = False) -> None:
        with self._lock:
            self._change(
                self._shares.get(file),
                new := (position, max(position, min(size or 0, _MOST_BELIEVED)), is_done),
            )
            self._shares[file] = new

    def drop(self, file: object) -> None:
        with self._lock:
            self._change(self._shares.pop(file, None), (0, 0, False))

    def _change(self, old: tuple[int, int, bool] | None, new: tuple[int, int, bool]) -> None:
        (moved, total, files), old = self._sums, old or (0, 0, False)
        self._sums = moved + new[0] - old[0], total + new[1] - old[1], files + new[2] - old[2]
