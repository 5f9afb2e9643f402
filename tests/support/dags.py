"""Workflows whose nodes note that they have run."""

from pathlib import Path

from support.fakes import executable


def write_workflow(text, **scripts):
    """Write a DAG. Each node appends its name to `ran`, then runs the script of its name if any."""
    for name, code in scripts.items():
        executable(Path(name), code)
    here = Path.cwd()
    executable(
        Path("work.sh"),
        f'echo "$1" >>"{here}/ran"; echo "$1" >"$1.dat"; cd "{here}"; '
        '[ ! -e "$1" ] || exec "./$1" "$2"',
    )
    Path("node.sub").write_text("executable = work.sh\narguments = $(JOB) $(RETRY)\nqueue\n")
    Path("w.dag").write_text(text)


def node_lines(names):
    return "".join(f"JOB {name} node.sub\n" for name in names)


def nodes_run():
    return "".join(Path("ran").read_text().split()) if Path("ran").exists() else ""
