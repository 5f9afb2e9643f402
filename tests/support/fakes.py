"""Substitutes for schedulers that cannot run here, or that must fail when a test says so."""

from pathlib import Path

from adapters.commands import Reply
from adapters.scheduler import Scheduler
from adapters.service import Service
from adapters.tags import SubmittedJob, tag_of
from gram.attributes import Attributes
from gram.description import describe
from gram.request_text import parse_request

SQUEUE = "ARRAY_JOB_ID|STATE|EXIT_CODE|REASON|NAME|COMMENT|COMMAND|\n"


class AnyTagJob(SubmittedJob):
    """A job that matches every tag, for tests that are not about tags."""

    def is_tagged_in(self, text):
        return True


def job_7(job_id, **more):
    """Return the job of `Replay.job`, whose tag is gw-7-1."""
    return SubmittedJob(job_id, Path("/jobs/7"), **more)


class Replay:
    """A real adapter whose commands get the given replies, in turn."""

    def __init__(self, adapter, *replies, **settings):
        self.replies, self.commands = list(replies), []
        self.scheduler = Scheduler(Service(name="it", adapter=adapter, **settings), self, "lab", 1)

    def run(self, command, seconds, unwanted=()):
        self.commands.append(command)
        reply = self.replies.pop(0)
        if isinstance(reply, dict):  # A recorded reply needs the recorded command.
            assert list(command.words) == reply["argv"]
            return Reply(reply["exit"], reply["stdout"], reply["stderr"])
        return Reply(0, reply, "") if isinstance(reply, str) else Reply(*reply)

    def job(self, relations=""):
        request = parse_request(f"&(executable=/bin/true){relations}")
        description = describe(Attributes(request), Path("/home/lab"), 7)
        return self.scheduler.job(description, Path("/jobs/7"), tag_of(7, 1))

    def command_line(self, relations=""):
        return " ".join(map(str, self.scheduler.submit_command(self.job(relations)).words))

    def poll(self, *ids):
        seen = self.scheduler.poll([AnyTagJob(job_id, Path("/jobs/7")) for job_id in ids])
        return {job.id: sighting for job, sighting in seen.items()}

    def submitted_id(self):
        """Return the id that the adapter reads from the submission's reply, still unconfirmed."""
        adapter = self.scheduler.adapter
        return adapter.submitted_id(adapter._submit(self.job()))


def executable(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


class FakeAdapter:
    """A script adapter. For each verb it runs the file of that name, which a test may replace."""

    def __init__(self, folder):
        self.folder = folder.absolute()
        folder.mkdir()
        body = 'cd "${0%/*}"; echo "$*" >>calls; verb=$1; shift; [ -e $verb ] || exit 64; . ./$verb'
        self.path = executable(self.folder / "puppet", body)
        self.on("submit", 'ln -s "$1" "$GRAMWAY_TAG"; echo "$GRAMWAY_TAG"')
        self.on("poll", 'for id; do echo "$id pending Priority"; done')
        self.on("cancel", "")

    def on(self, verb, code):
        (self.folder / "next").write_text(code + "\n")
        (self.folder / "next").replace(self.folder / verb)

    def calls(self, verb):
        lines = (self.folder / "calls").read_text().splitlines()
        return [line.split()[1:] for line in lines if line.split()[0] == verb]

    def script_of(self, job_id):
        return (self.folder / job_id).readlink()


def mock_pbs(folder):
    """Write mock OpenPBS commands that run a job at once on two fake hosts. Return their PATH."""
    folder.mkdir()
    (folder / "nodes").write_text("localhost\nlocalhost\n127.0.0.1\n127.0.0.1\n")
    executable(
        folder / "qsub",
        f"""cd {folder}; echo "$*" >arguments
        while [ "$1" != -- ]; do
          case $1 in -o) out=${{2#*:}};; -e) err=${{2#*:}};; esac; shift
        done
        shift
        (PBS_JOBID=1.pbs PBS_NODEFILE=$PWD/nodes PBS_NODENUM=0 setsid env PATH=/usr/bin:/bin "$@" \\
          >"$out" 2>"$err" & echo $! >pid; wait $!; echo $? >status) </dev/null >/dev/null 2>&1 &
        echo 1.pbs""",
    )
    executable(
        folder / "qstat",
        f"""[ "$1" != --version ] || exec echo pbs_version = 23.06.06
        cd {folder}; printf 'Job Id: 1.pbs\\n    Submit_arguments = %s\\n' "$(cat arguments)"
        [ -s status ] || exec echo '    job_state = R'
        printf '    job_state = F\\n    Exit_status = %s\\n' "$(cat status)" """,
    )
    executable(
        folder / "pbsdsh",
        """shift; cd /
        while read -r _; do env -i PBS_NODENUM=1 "$@" >/dev/null 2>&1 & done <"$PBS_NODEFILE"
        wait""",
    )
    return {"PATH": f"{folder}:/usr/bin:/bin"}


CLASSIC = (
    "(host_count=2)(count=4)(email_address=ada@example.org)(queue=cac)(pbs_stagein=store:/in/a.dat)"
    "(pbs_stageout=store:/out/b.dat)(pbs_stdout=run.out)(pbs_stderr=store:/run.err)"
    "(maxwalltime=10)(jobtype=mpi)"
)
