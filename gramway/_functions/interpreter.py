"""The Python that runs the calls at a site: its default, its check, and the code that it gets."""

import platform
import py_compile
import re
import socket
import sys
import sysconfig
import zipfile
from contextlib import suppress
from pathlib import Path

import cloudpickle

from gram.errors import Code, GramError
from gram.messages import OutputRequest
from gramway._job import Job
from rsl.errors import printable

#: The arguments with which a Python prints what decides whether it can load our pickles.
VERSION_ARGUMENTS = [
    "-c",
    "import platform as p, sys; print(p.python_implementation() + ' %d.%d' % sys.version_info[:2])",
]

_STDERR_LINES, _STDERR_BYTES = 10, 2000


def default_python(host: str) -> str:
    """Return this program's own interpreter for a site on this machine, and otherwise python3."""
    is_local = host.lower() in ("localhost", "127.0.0.1", "::1", socket.gethostname().lower())
    return sys.executable if is_local else "python3"


def check_version(job: Job, python: str) -> None:
    """Raise `GramError` unless the ended job shows a Python that can load this one's functions."""
    status, own = (
        job.last_status,
        f"{platform.python_implementation()} {sysconfig.get_python_version()}",
    )
    if status.exit_code != 0:
        reason = status.reason or f"it exited with {status.exit_code}"
        message = f"the job that checks {python} at the site has failed: {reason}{stderr_of(job)}"
        raise GramError(status.error_code or Code.COULD_NOT_RUN, message)
    theirs = printable(job.output().decode(errors="replace").strip().rpartition("\n")[2])
    if not re.fullmatch(r"\w+ \d+\.\d+", theirs):
        raise GramError(
            Code.COULD_NOT_RUN, f"{python} at the site is not a Python; correct python="
        )
    if theirs != own:
        raise GramError(
            Code.COULD_NOT_RUN,
            f"{python} at the site is {theirs}, which cannot load functions from this program's "
            f"{own}; name a {own} there with python=, or load one with modules=",
        )


def stderr_of(job: Job) -> str:
    """Return the end of a job's stderr, as a text to add to a message."""
    data = b""
    with suppress(GramError):
        data = b"".join(job._job.output(OutputRequest("stderr", lines=_STDERR_LINES)))
    lines = data[-_STDERR_BYTES:].decode(errors="replace").splitlines()
    return "\n".join(["; its stderr ends with:", *map(printable, lines)]) if lines else ""


def write_runner(path: Path) -> None:
    """Write the zip file that Python runs. It is compiled, since each task would compile it."""
    package, compiled = Path(cloudpickle.__file__).parent, path.with_suffix(".pyc")
    sources = {f"cloudpickle/{file.stem}": file for file in package.glob("*.py")}
    sources["__main__"] = Path(__file__).with_name("runner.py")
    mode = py_compile.PycInvalidationMode.UNCHECKED_HASH
    with zipfile.ZipFile(path, "w") as archive:
        for name, source in sources.items():
            py_compile.compile(str(source), str(compiled), f"{name}.py", invalidation_mode=mode)
            archive.write(compiled, f"{name}.pyc")
