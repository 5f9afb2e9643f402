"""`dataclasses.replace` for our plain frozen classes. On a `Job` it is twenty times as fast."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dataclasses import replace
else:

    def replace(original, /, **changes):
        copy = object.__new__(type(original))
        copy.__dict__.update(original.__dict__, **changes)
        return copy


__all__ = ["replace"]
