"""Loading a class that a site has written. Neither the gatekeeper nor root ever does."""

import importlib.util
import re
import sys
from importlib.metadata import entry_points
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")


def split_class(text: str) -> tuple[str, str]:
    """`FILE.py:CLASS` or `FILE`."""
    return (found[1], found[2]) if (found := re.fullmatch(r"(.*\.py):(\w+)", text)) else (text, "")


def class_named(text: str, base: type[T], group: str) -> type[T]:
    """`text` is a file's full path, maybe with its class, or an entry point of the group."""
    if not text.startswith("/"):
        loaded: type[T] = entry_points(group=group)[text].load()
        return loaded
    path, name = split_class(text)
    spec = importlib.util.spec_from_loader(f"gramway_site_{Path(path).stem}", None)
    assert spec
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    module.__file__ = path
    exec(compile(Path(path).read_bytes(), path, "exec"), vars(module))  # an import writes a cache
    found = [
        each
        for key, each in vars(module).items()
        if isinstance(each, type) and issubclass(each, base)
        if key == name or (not name and each.__module__ == spec.name)
    ]
    if len(found) != 1:
        raise TypeError(
            f"{path} has {len(found)} such subclasses of gramway.{base.__name__}; "
            "define one, or name it as in python:FILE:CLASS"
        )
    return found[0]
