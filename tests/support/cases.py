"""The recorded cases in tests/cases."""

import json
import subprocess
import tempfile
from pathlib import Path

CASES = Path(__file__).parents[1] / "cases"


def cases(name):
    lines = (CASES / name).read_bytes().splitlines()
    return [json.loads(line) for line in lines]


def run_case(case, env, prefix=(), folder=None):
    """Run a case of jobs.jsonl. Output goes to files, since stray processes keep a pipe open."""
    folder = folder or Path.cwd()
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        script = ["/bin/sh", "-c", f'cd "$1" || exit; shift\n{case["script"]}', "sh", folder]
        subprocess.run(
            [*prefix, *script], env=env, stdin=subprocess.DEVNULL, stdout=out, stderr=err
        )
        out.seek(0), err.seek(0)
        assert out.read() == case["stdout"], err.read()
