"""The site that a job in the grid universe names."""

from clients.condor.commands import JobCommands
from gram.contacts import SSH_PREFIX
from rsl.errors import quoted

_GRAM_KINDS = {"gt2", "gt5", "globus", ""}
_SCHEDULERS = {name: name for name in ("slurm", "pbs", "lsf", "condor")} | {"sge": "gridengine"}


def grid_site(commands: JobCommands) -> str:
    """Return the site's contact, or "" if the command is to choose it. Raises `GramError`."""
    kind, *rest = commands.text("grid_resource").split(maxsplit=1) or ["gt2"]
    words = commands.text("grid_resource").split()[kind.lower() == "batch" :]
    if words and (scheduler := _SCHEDULERS.get(words[0].lower())) and kind.lower() != "condor":
        hosts = [word for word in words[1:2] if not word.startswith("-")]
        return f"{SSH_PREFIX}{hosts[0]}/{scheduler}" if hosts else ""
    if {kind.lower(), commands.text("grid_type").lower()} - _GRAM_KINDS:
        hint = "write gt5 CONTACT, or batch SCHEDULER USER@HOST"
        commands.refuse("grid_resource", f"cannot be of the kind {quoted(kind)}; {hint}")
    return "".join(rest) or commands.text("globus_scheduler")
