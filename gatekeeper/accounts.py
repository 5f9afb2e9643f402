"""The Unix accounts that jobs run under."""

import os
import pwd
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Account:
    name: str
    home: Path


def own_account() -> Account:
    """The one account of a personal site. In a container it may have no name."""
    try:
        entry = pwd.getpwuid(os.geteuid())
        name, home = entry.pw_name, entry.pw_dir
    except KeyError:
        name, home = f"uid{os.geteuid()}", "/"
    return Account(name, Path(os.environ.get("HOME") or home).absolute())
