"""gramway, a grid job gateway. The names in `__all__` are its whole public Python interface."""

from gram import VERSION as __version__  # noqa: N811

__all__ = ["__version__"]
