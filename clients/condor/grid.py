"""The site that a job in the grid universe names."""

from clients.condor.commands import JobCommands
from gram.contacts import SSH_PREFIX
from rsl.errors import quoted

_GRAM_KINDS = {"gt2", "gt5", "globus", ""}
_SCHEDULERS = {"slurm": "slurm", "pbs": "pbs", "lsf": "lsf", "sge": "gridengine"}
# "condor" is a scheduler only after the word "batch". Without it, the next word names a schedd.
_BATCH_SCHEDULERS = _SCHEDULERS | {"condor": "condor"}


def grid_site(commands: JobCommands) -> str:
    """Return the site's contact, or "" if the command is to choose it. Raises `GramError`."""
    kind, *rest = commands.text("grid_resource").split(maxsplit=1) or ["gt2"]
    match commands.text("grid_resource").split():
        case [_, name, *words] if kind.lower() == "batch" and name.lower() in _BATCH_SCHEDULERS:
            return _ssh_site(_BATCH_SCHEDULERS[name.lower()], words)
        case [name, *words] if name.lower() in _SCHEDULERS:
            return _ssh_site(_SCHEDULERS[name.lower()], words)
    if {kind.lower(), commands.text("grid_type").lower()} - _GRAM_KINDS:
        hint = "write gt5 CONTACT, or batch SCHEDULER USER@HOST"
        commands.refuse("grid_resource", f"cannot be of the kind {quoted(kind)}; {hint}")
    return "".join(rest) or commands.text("globus_scheduler")


def _ssh_site(scheduler: str, words: list[str]) -> str:
    """Return the SSH site whose host is the first word, or "" if the words are only options."""
    has_host = words and not words[0].startswith("-")
    return f"{SSH_PREFIX}{words[0]}/{scheduler}" if has_host else ""
