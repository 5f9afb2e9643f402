"""The resources that a job has used."""

from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Self


@dataclass(frozen=True, kw_only=True)
class Usage:
    """The time and memory that a job has used. None means that a value is not known."""

    wall_seconds: float | None = None
    cpu_seconds: float | None = None
    peak_megabytes: float | None = None

    def known(self) -> dict[str, float]:
        return {name: round(value, 2) for name, value in vars(self).items() if value is not None}

    def updated(self, newer: "Usage") -> Self:
        """Return this usage with newer values. A 0 replaces no value: it means "not measured"."""
        old = vars(self)
        values = {
            key: new if new or old[key] is None else old[key] for key, new in vars(newer).items()
        }
        return self if values == old else type(self)(**values)

    def after(self, earlier: "Usage") -> Self:
        """Return the usage of this run and an earlier one together."""
        values, old = self.known(), earlier.known()
        for name in old:
            both = values.get(name, 0), old[name]
            values[name] = max(both) if name == "peak_megabytes" else sum(both)
        return type(self)(**values) if old else self

    def __str__(self) -> str:
        return " ".join(f"{name}={value:.15g}" for name, value in self.known().items())

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse the text that `str` gives, and skip any part that is invalid."""
        names, known = [field.name for field in fields(cls)], {}
        for name, _, value in (word.partition("=") for word in text.split()):
            with suppress(ValueError):
                if name in names and 0 <= float(value) < float("inf"):
                    known[name] = float(value)
        return cls(**known)
