"""The loading of a site's own adapter or plugin class. The gatekeeper and root never do this."""

import importlib.util
import re
import sys
from importlib.metadata import entry_points
from pathlib import Path
from typing import TypeVar, cast

T = TypeVar("T")


def split_class(text: str) -> tuple[str, str]:
    """Split `FILE.py:CLASS` into the file and the class. For a plain `FILE` the class is empty."""
    return (match[1], match[2]) if (match := re.fullmatch(r"(.*\.py):(\w+)", text)) else (text, "")


def load_class(text: str, base: type[T], group: str) -> type[T]:
    """Load a subclass of `base`.

    `text` is a file's full path, with an optional `:CLASS`, or an entry point in `group`.
    """
    if not text.startswith("/"):
        return cast(type[T], entry_points(group=group)[text].load())
    path, name = split_class(text)
    spec = importlib.util.spec_from_loader(f"gramway_site_{Path(path).stem}", None)
    assert spec
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    module.__file__ = path
    # A normal import would write a bytecode cache beside the file.
    exec(compile(Path(path).read_bytes(), path, "exec"), vars(module))
    classes = [
        value
        for key, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, base)
        if key == name or (not name and value.__module__ == spec.name)
    ]
    if len(classes) != 1:
        raise TypeError(
            f"{path} has {len(classes)} such subclasses of gramway.{base.__name__}; "
            "define one, or name it as in python:FILE:CLASS"
        )
    return classes[0]
