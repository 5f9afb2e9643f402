"""The search for a scheduler's process launcher, such as srun, which a job's PATH may lack."""

from shlex import quote

from adapters.base import Adapter

# If the submit command is a site's wrapper, the launcher may not be in the same folder.
_FIND = 'submit=$(command -v "$0"); PATH=${submit%/*}:$PATH; command -v "$1"'
_USE = """\
if [ -x {path} ]; then
  export GRAMWAY_LAUNCHER={path}
  [ "$(command -v {name})" = "$GRAMWAY_LAUNCHER" ] || export PATH="${{GRAMWAY_LAUNCHER%/*}}:$PATH"
fi
"""


def set_up(adapter: Adapter, name: str, *, beside: str) -> str:
    """Return shell code that gives a job the launcher from the folder of the command `beside`."""
    path = adapter.run("/bin/sh", "-c", _FIND, beside, name, check=False).stdout.strip()
    return _USE.format(path=quote(path), name=name) if path else ""


def word(name: str) -> str:
    """Return the shell word that runs the launcher, even if a prologue has changed the PATH."""
    return f'"${{GRAMWAY_LAUNCHER:-{name}}}"'
