"""The adapters that a service can name."""

from collections.abc import Mapping

from adapters.base import Adapter
from adapters.fork import Fork

ADAPTERS: Mapping[str, Adapter] = {"fork": Fork()}
