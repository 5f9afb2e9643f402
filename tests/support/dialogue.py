"""A dialogue with an interactive job."""

import json
import subprocess

from support.processes import eventually, require_programs

PROMPT = "/usr/bin/python3", "-u", "-i", "-q"


def spawn_with_stdin(site, *arguments, **options):
    return site.spawn("gramway", *arguments, stdin=subprocess.PIPE, bufsize=1, **options)


def check_dialogue(site, contact, work, user):
    """Check stdin, output, files and progress of an interactive job while it is running."""
    require_programs("/usr/bin/python3")

    def send_line(line):
        console.stdin.write(f"{line}\n")
        return console.stdout.readline().strip()

    def command(*arguments, **options):
        return site.gramway(*arguments, user=user, check=True, **options).stdout

    with spawn_with_stdin(site, "run", "-r", contact, "--dir", work, *PROMPT, user=user) as console:
        assert send_line("print(6 * 7)") == "42"
        job = send_line("import os; print(os.environ['GRAMWAY_JOB_ID'])")
        assert (
            send_line("half = open('half', 'w'); print(half.write('so far'), half.flush())")
            == "6 None"
        )
        assert "half" in command("ls", job).split()
        assert command("get", job, "half", "-") == "so far"
        command("put", job, "-", "new", input="from home")
        assert send_line("print(open('new').read())") == "from home"
        send_line("print('percent=40', file=open(os.environ['GRAMWAY_PROGRESS'], 'a')); print()")
        status = lambda: json.loads(command("status", job, "--json"))  # noqa: E731
        eventually(lambda: status()["progress"] == {"percent": "40"})
        assert status()["state"] == "ACTIVE"
        console.stdin.close()
        assert console.wait() == 0
