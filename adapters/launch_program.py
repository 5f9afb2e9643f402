"""Finding the program with which a scheduler starts processes, which a job's PATH may not have."""

from shlex import quote

from adapters.base import Adapter

# A site's wrapper of the submit command may have no such program beside it.
_FIND = 'submit=$(command -v "$0"); PATH=${submit%/*}:$PATH; command -v "$1"'
_USE = """\
if [ -x {path} ]; then
  export GRAMWAY_LAUNCHER={path}
  [ "$(command -v {name})" = "$GRAMWAY_LAUNCHER" ] || export PATH="${{GRAMWAY_LAUNCHER%/*}}:$PATH"
fi
"""


def set_up(adapter: Adapter, name: str, *, beside: str) -> str:
    """Return shell code that gives a job the program which lies beside the submit command."""
    path = adapter.run("/bin/sh", "-c", _FIND, beside, name, check=False).stdout.strip()
    return _USE.format(path=quote(path), name=name) if path else ""


def word(name: str) -> str:
    """Return the shell word that runs that program, also if a prologue has changed the PATH."""
    return f'"${{GRAMWAY_LAUNCHER:-{name}}}"'
