"""The leases in Globus's gridmapdir, where an identity's file is a hard link to its account's."""

from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote


def leases_in(folder: Path) -> Iterator[tuple[str, str]]:
    """Yield each leased account with its identity, in lower case. Raises `OSError`."""
    paths = sorted(folder.iterdir())
    accounts = {path.stat().st_ino: path.name for path in paths if not path.name.startswith("%")}
    for path in paths:
        if path.name.startswith("%") and (account := accounts.get(path.stat().st_ino)):
            # After a colon, LCMAPS adds the groups for which the account was leased.
            yield account, unquote(path.name.partition(":")[0])
