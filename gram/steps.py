"""The steps of a check: each is a title, and a function that returns a result or raises."""

from collections.abc import Callable, Iterator

Steps = Iterator[tuple[str, Callable[[], str]]]
