"""The steps of a check. Each has a title, and says what it found or raises its fault."""

from collections.abc import Callable, Iterator

Steps = Iterator[tuple[str, Callable[[], str]]]
