"""Record a site folder that an earlier commit really wrote, for tests/site/test_upgrade.py.

`make upgrade-cases` runs this as root, in a git checkout. It unpacks the commit under TOP, and runs
itself again with that commit's code, as a temporary account. So this file must use the names of
the old commits, and not today's.

The result is old-site-COMMIT.jsonl. Each line is a file, or a report of the old release.
Ports and proxies are replaced by @PLACEHOLDERS@, and certificates and keys are left out.
"""

import configparser
import http.server
import json
import os
import re
import shutil
import signal
import socket
import sqlite3
import stat
import subprocess
import sys
import sysconfig
import threading
import time
import venv
from contextlib import closing, suppress
from pathlib import Path

import psutil

TOP = Path("/tmp/gramway-upgrade")
ACCOUNT = "upgradeuser"
CODE, VENV, DATA = TOP / "code", TOP / "venv", TOP / "data"
WORK = DATA / "work"
FIRST_STORE_COMMIT = "2988a4e"

KEPT = "(stdout=$(GLOBUS_CACHED_STDOUT))(stderr=$(GLOBUS_CACHED_STDERR))"
WAIT_FOR_GATE = f"until [ -e {WORK}/gate ]; do sleep 0.1; done"
LEFT_OUT = re.compile(
    r"log|site/(certificates|users)(/.*)?|site/\w+\.pem|.*\.sqlite-(wal|shm)|.*\.socket"
)
# A scheduler whose one job stays in the queue until the file `queue` is removed.
SCHEDULER = f"""#!/bin/sh
case $1 in
submit) echo "$2" >>{WORK}/queue; echo 7 ;;
poll) [ ! -e {WORK}/queue ] || echo 7 pending Priority ;;
cancel) ;;
*) exit 64 ;;
esac
"""


def main(commit):
    TOP.mkdir()
    try:
        install(commit)
        subprocess.run(["useradd", "-M", "--home-dir", DATA / "home", ACCOUNT], check=True)
        try:
            DATA.mkdir()
            shutil.chown(DATA, ACCOUNT, ACCOUNT)
            lines = subprocess.check_output(
                [VENV / "bin/python", shutil.copy(__file__, TOP), "--record", commit],
                user=ACCOUNT,
                group=ACCOUNT,
                extra_groups=[],
                cwd=DATA,
                env={"PATH": "/usr/bin:/bin", "LC_ALL": "C.UTF-8"},
            )
        finally:
            subprocess.run(["userdel", "--force", ACCOUNT], check=True)
    finally:
        shutil.rmtree(TOP)
    for private in ("PRIVATE KEY", "CERTIFICATE", sys.prefix):
        assert private.encode() not in lines, f"the recording holds {private}"
    Path(__file__).with_name(f"old-site-{commit}.jsonl").write_bytes(lines)


def install(commit):
    """Make a virtual environment with the commit's code and commands, and today's dependencies."""
    CODE.mkdir()
    archive = subprocess.check_output(["git", "archive", commit])
    subprocess.run(["tar", "-xC", CODE], input=archive, check=True)
    venv.create(VENV, symlinks=True)
    (packages,) = VENV.glob("lib/*/site-packages")
    (packages / "old.pth").write_text(f"{CODE}\n{CODE}/tests\n{sysconfig.get_path('purelib')}\n")
    (setup := configparser.ConfigParser()).read(CODE / "setup.cfg")
    scripts = setup["options.entry_points"]["console_scripts"]
    for name, module, function in re.findall(r"(\S+) = (\S+):(\S+)", scripts):
        code = f"from {module} import {function}\nraise SystemExit({function}())"
        write_program(VENV / "bin" / name, f"#!{VENV}/bin/python\n{code}\n")


def write_program(path, text):
    path.write_text(text)
    path.chmod(0o755)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)


def shell_job(name, script="", more=""):
    """Return the RSL of a job that adds its name to the file `ran` and prints it."""
    script = f"echo {name} >>{WORK}/ran; echo {name}; {script}"
    return f'&(executable=/bin/sh)(arguments=-c "{script}")(directory={WORK}){KEPT}{more}'


class StalledTransfers(http.server.BaseHTTPRequestHandler):
    """A web server that serves /shared, and never replies to anything else."""

    def do_GET(self):
        if self.path != "/shared":
            threading.Event().wait()
        self.send_response(200)
        self.send_header("Content-Length", "7")
        self.end_headers()
        self.wfile.write(b"shared\n" if self.command == "GET" else b"")

    do_HEAD = do_PUT = do_GET  # noqa: N815

    def log_message(self, *_):
        pass


class Recorder:
    """An old site, its jobs by name, and what the old release reports of them."""

    def __init__(self, **options):
        from support import Harness

        WORK.mkdir()
        os.chdir(WORK)
        write_program(WORK / "scheduler", SCHEDULER)
        self.site, self.jobs, self.reports = Harness(DATA, **options), {}, {}
        self.ports = {"SITE_PORT": self.site.address.rpartition(":")[2]}
        self.identity = self.site.user().identity
        self.site.start()

    def command(self, *arguments):
        done = self.site.command("gramway", *arguments)
        assert done.returncode == 0, done
        return done.stdout

    def status(self, name):
        return json.loads(self.command("status", self.jobs[name], "--json"))

    def add(self, name, state, rsl, **options):
        """Submit the text just as it is, and wait until the job is in the state."""
        self.adopt(name, state, self.site.submit(rsl, **options).contact)

    def adopt(self, name, state, contact):
        self.jobs[name] = str(contact).strip()
        self.ports["JOB_PORT"] = re.search(r":(\d+)/", self.jobs[name])[1]
        try:
            wait_until(lambda: self.status(name)["state"] == state)
        except AssertionError as error:
            error.add_note(f"{name} is not {state}: {self.status(name)}")
            raise

    def note_jobs(self):
        self.reports["jobs"] = {name: self.status(name) for name in self.jobs}

    def print_all(self):
        entries, first_paths = [{"identity": self.identity, **self.reports}], {}
        for path in sorted(DATA.rglob("*")):
            if not LEFT_OUT.fullmatch(name := str(path.relative_to(DATA))):
                first_path = first_paths.setdefault(path.lstat().st_ino, name)
                content = content_of(path) if first_path == name else {"hard_link": first_path}
                entries.append({"path": name, **content})
        text = "\n".join(map(json.dumps, entries))
        for name, port in self.ports.items():
            text = re.sub(rf"(?<![\w.]){port}(?![\w.])", f"@{name}@", text)
        print(re.sub(rf"\b{re.escape(socket.gethostname())}\b", "localhost", text))


def content_of(path):
    details = path.lstat()
    entry = {"mode": stat.S_IMODE(details.st_mode), "modified": details.st_mtime}
    if path.is_symlink():
        return {"link": str(path.readlink())}
    if not path.is_file():
        return entry | {"kind": "folder" if path.is_dir() else "fifo"}
    if path.suffix == ".sqlite":
        return entry | {"sql": dump(path)}
    return entry | {"text": "@PROXY@" if path.name == "proxy" else path.read_text()}


def dump(path):
    """Return the statements that make the store again. Its requests are written as text."""

    def as_text(match):
        return "CAST('{}' AS BLOB)".format(bytes.fromhex(match[1]).decode().replace("'", "''"))

    with closing(sqlite3.connect(path)) as store:
        statements = [
            f"PRAGMA {name} = {store.execute(f'PRAGMA {name}').fetchone()[0]};"
            for name in ("journal_mode", "application_id", "user_version")
        ]
        for statement in store.iterdump():
            statement = re.sub(r"[^,]+,'-----BEGIN[^']*'", "@PROXY_EXPIRES@,'@PROXY@'", statement)
            statements.append(re.sub(r"(?<=,)X'([0-9A-F]*)'", as_text, statement))
    return statements


def job_processes():
    """Return the jobs' processes. The temporary account runs nothing else but this script."""
    processes = psutil.process_iter(["uids", "status", "cmdline"])
    return [
        process
        for process in processes
        if process.info["uids"].real == os.getuid() and process.pid != os.getpid()
        if process.info["status"] != psutil.STATUS_ZOMBIE
    ]


def signal_all(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def record_first_store():
    old = Recorder()
    old.add("done", "DONE", shell_job("done", "exit 3"))
    old.add("held", "PENDING", shell_job("held", more="(hold_state=start)"))
    old.note_jobs()
    wait_until(lambda: not old.site.managers())
    old.site.stop()
    old.print_all()


def record_release():
    old = Recorder(sections=f'\n[services.batch]\nadapter = "{WORK}/scheduler"\npoll_seconds = 0.3')
    web = http.server.ThreadingHTTPServer(("127.0.0.1", 0), StalledTransfers)
    threading.Thread(target=web.serve_forever, daemon=True).start()
    old.ports["WEB_PORT"] = web.server_port
    add_ended_jobs(old, f"http://127.0.0.1:{web.server_port}")
    old.add("held", "PENDING", shell_job("held", more="(hold_state=start)"))
    old.command("admin", "backup", old.site.folder, DATA / "backup.sqlite")
    add_unfinished_jobs(old, f"http://127.0.0.1:{web.server_port}")
    add_workflow(old)

    old.note_jobs()
    old.reports["stdout"] = {
        name: old.command("logs", old.jobs[name])
        for name in ("done", "failed", "staged", "active", "suspended", "stage_out")
    }
    old.reports["listed"] = [job["id"] for job in json.loads(old.command("jobs", "--json"))]
    old.reports["cache"] = json.loads(old.command("cache", "--json"))
    add_helper_job(old)

    # The programs end while the site is down, so their job scripts write the exit records.
    old.site.kill()
    lost_id = old.jobs["lost"].split("/")[-2]
    lost = [process for process in job_processes() if lost_id in str(process.info["cmdline"])]
    signal_all(lost, signal.SIGKILL)
    (WORK / "gate").touch()
    signal_all(job_processes(), signal.SIGCONT)
    wait_until(lambda: not job_processes())
    old.print_all()


def add_ended_jobs(old, url):
    progress = "echo percent=100 >>$GRAMWAY_PROGRESS"
    old.add("done", "DONE", shell_job("done", f"{progress}; echo warning >&2; exit 3", "(name=a)"))
    old.add("read_by_helper", "DONE", shell_job("read_by_helper"))
    old.add("silent", "DONE", "&(executable=/bin/true)")
    old.add("failed", "FAILED", shell_job("failed", "exec sleep 60", "(max_wall_time=0.01)"))
    staging = f"(file_stage_in_shared=({url}/shared shared))"
    staging += "(file_stage_out=(shared x-gass-cache://copy))"
    old.add("staged", "DONE", shell_job("staged", "cat shared", staging))

    pair = shell_job("subjob").replace("&", f'&(resourceManagerContact="{old.site.address}")', 1)
    old.add("multi", "DONE", f"+({pair}(label=a))({pair}(label=b))")

    (WORK / "outputs").mkdir()
    os.chdir(WORK / "outputs")
    write_program(Path("job.sh"), "#!/bin/sh\necho said; mkdir d; echo 1 >d/a; echo 2 >b\n")
    Path("job.sub").write_text(
        "executable = job.sh\noutput = o\ntransfer_output_files = d/, b\n"
        'transfer_output_remaps = "b = c"\nqueue\n'
    )
    old.adopt("unfetched", "DONE", old.command("submit", "-f", "job.sub"))
    os.chdir(WORK)


def add_unfinished_jobs(old, url):
    old.add("uncommitted", "UNSUBMITTED", shell_job("uncommitted", more="(two_phase=999999999)"))
    stage_in = f"(file_stage_in=({url}/input input))"
    old.add("stage_in", "STAGE_IN", shell_job("stage_in", "cat input", stage_in))
    stage_out = f"(file_stage_out=(result {url}/result))"
    old.add("stage_out", "STAGE_OUT", shell_job("stage_out", "echo 42 >result", stage_out))
    old.add("queued", "PENDING", shell_job("queued", "exit 4"), service="batch")
    wait_until(lambda: "Priority" in (old.status("queued")["reason"] or ""))

    progress = "echo percent=50 >>$GRAMWAY_PROGRESS"
    old.add("active", "ACTIVE", shell_job("active", f"{progress}; {WAIT_FOR_GATE}; exit 5"))
    wait_until(lambda: old.status("active")["progress"])
    old.add("lost", "ACTIVE", shell_job("lost", WAIT_FOR_GATE))
    old.add("suspended", "ACTIVE", shell_job("suspended", f"{WAIT_FOR_GATE}; exit 6"))
    old.command("suspend", old.jobs["suspended"])
    old.adopt("suspended", "SUSPENDED", old.jobs["suspended"])
    dependency = f'(depends_on="{old.jobs["held"]}")'
    old.add("dependent", "PENDING", shell_job("dependent", more=dependency))


def add_workflow(old):
    """Run the chain A, B, C until B has started, and then kill the command."""
    (WORK / "dag").mkdir()
    os.chdir(WORK / "dag")
    script = f'echo "$1" >>{WORK}/ran; echo "$1" >"$1.dat"; [ "$1" != B ] || {WAIT_FOR_GATE}'
    write_program(Path("node.sh"), f"#!/bin/sh\n{script}\n")
    Path("node.sub").write_text("executable = node.sh\narguments = $(JOB)\nqueue\n")
    nodes = "".join(f"JOB {node} node.sub\n" for node in "ABC")
    Path("w.dag").write_text(f"{nodes}PARENT A CHILD B\nPARENT B CHILD C\n")
    with old.site.spawn("gramway", "dag", "w.dag") as command:
        wait_until(lambda: "B" in (WORK / "ran").read_text().split())
        wait_until(lambda: Path("w.dag.journal").read_text().count('"contact": "https') == 2)
        command.kill()
    os.chdir(WORK)


def add_helper_job(old):
    """Send the request of stock globus-job-get-output, while the site can start no manager.

    The output is kept at the site, because the stock command will not be there to receive it.
    """
    old.site.launcher.send_signal(signal.SIGSTOP)
    signal_all(old.site.managers(), signal.SIGSTOP)
    arguments = f'tag "{old.jobs["read_by_helper"]}" stdout no no unused'
    rsl = f"&(executable=/usr/bin/globus-job-get-output-helper)(arguments={arguments}){KEPT}"
    old.reports["helper_job"] = str(old.site.submit(rsl).contact)


if __name__ == "__main__":
    if sys.argv[1] != "--record":
        main(sys.argv[1])
    else:
        try:
            record_first_store() if sys.argv[2] == FIRST_STORE_COMMIT else record_release()
        finally:
            signal_all(job_processes(), signal.SIGKILL)
