"""From the commands of one job to its request, and to the plan for its results."""

import math
import os
import re
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path

from clients.broker.ranking import Wanted
from clients.condor.classad.syntax import Constant, Expression, parse
from clients.condor.commands import Commands, words_in
from clients.condor.matchmaking import JobAd
from clients.jobs import requests
from clients.jobs.bulk_submitter import Order
from clients.jobs.defaults import FRESH_DIRECTORY
from clients.lines import Line
from clients.results.plan import OutputPlan
from gram.errors import GramError
from gram.locations import decode_path, is_url
from gram.request_text import parse_request
from gram.results import EVERYTHING
from gram.states import Hold
from gram.substitutions import FRESH, SCRATCH
from rsl.errors import quoted
from rsl.tree import (
    Boolean,
    Literal,
    Relation,
    Request,
    Text,
    Value,
    Variable,
    assignment,
    sequence,
)

_UNIVERSES = ("vanilla", "standard", "parallel", "mpi", "java", "grid", "globus")
_MAIL = {
    "never": (),
    "error": ("abort",),
    "complete": ("termination",),
    "always": ("termination", "abort"),
}
# HTCondor sets these variables to the job's number of CPUs.
_THREAD_VARIABLES = (
    *("CUBACORES", "GOMAXPROCS", "JULIA_NUM_THREADS", "MKL_NUM_THREADS", "NUMEXPR_NUM_THREADS"),
    *("OMP_NUM_THREADS", "OMP_THREAD_LIMIT", "OPENBLAS_NUM_THREADS", "PYTHON_CPU_COUNT"),
    *("ROOT_MAX_THREADS", "TF_LOOP_PARALLEL_ITERATIONS", "TF_NUM_THREADS"),
)
# It sets these to the job's scratch directory.
_SCRATCH_VARIABLES = (
    *("_CONDOR_SCRATCH_DIR", "TMPDIR", "TMP", "TEMP"),
    *("APPTAINER_CACHEDIR", "SINGULARITY_CACHEDIR"),
)


class Translation:
    """Raises `GramError`."""

    def __init__(
        self,
        given: Commands,
        folder: Path,
        notice: Callable[[Line, str], None],
        *,
        checks_files: bool,
        more: tuple[Request, ...] = (),
    ) -> None:
        """`more` are relations from the command line, which beat the file's."""
        self._given, self._folder, self._notice, self._checks_files = (
            given,
            folder,
            notice,
            checks_files,
        )
        self._universe = given.choice("universe", *_UNIVERSES)
        self._is_grid = self._universe in ("grid", "globus")
        self._directory = Path(os.path.abspath(folder / given.text("initialdir")))
        # With no transfers, the job's files are where they are here.
        self._is_shared = given.choice("should_transfer_files", "if_needed", "yes", "no") == "no"
        self._added = Boolean("&", (*self._own_rsl(), *more))
        there = given.text("remote_initialdir")
        self._remote_directory = there or (str(self._directory) if self._is_shared else "")
        self._is_fresh = not (self._remote_directory or requests.has(self._added, "directory"))

    def order(self) -> Order:
        given = self._given
        if self._checks_files and not self._directory.is_dir():
            given.refuse("initialdir", f"names {self._directory}, which is no folder; make it")
        if self._universe == "standard":
            words = "no checkpoints are taken, and the job sees only its transfer_input_files"
            self._notice(given.line("universe"), f"the standard universe runs as vanilla: {words}")
        operands = [*self._program(), *self._environment(), *self._files(), *self._resources()]
        outputs = self._outputs()
        # A job that names any results stays at its site until they have been fetched.
        if names := outputs.names or ([EVERYTHING] if self._is_fresh else []):
            operands.append(assignment("results", *names))
        if given.flag("hold"):
            operands.append(assignment("hold_state", Hold.START.word))
        request = requests.as_one_job(Boolean("&", (*operands, *self._added.operands)))
        wanted = Wanted(request, self.ad.rank, tuple(self._wishes()))
        label = given.macros.get("jobid")
        return Order(wanted, label, site=self._site(), outputs=outputs)

    def _program(self) -> Iterator[Relation]:
        given = self._given
        if not (program := given.text("executable")):
            given.refuse("executable", "is missing; add a line such as executable = a.out")
        arguments = given.read("arguments", words_in) or []
        if self._universe == "java":
            if not arguments:
                given.refuse("arguments", "must start with the main class in the java universe")
            jars = [*[program] * program.endswith(".jar"), *given.files("jar_files")]
            places = (
                str(self._folder / each) if self._is_shared else Path(each).name for each in jars
            )
            options = given.read("java_vm_args", words_in) or []
            arguments = ["java", *options, "-classpath", ":".join([".", *places]), *arguments]
            yield assignment("executable", "/usr/bin/env")
        elif given.flag("transfer_executable", default=True) and not self._is_shared:
            cure = "correct it, or add transfer_executable = false if it is at the site"
            yield assignment("executable", self._source("executable", program, self._folder, cure))
        else:
            yield assignment(
                "executable", str(self._folder / program) if self._is_shared else program
            )
        yield from [assignment("arguments", *arguments)] * bool(arguments)

    def _environment(self) -> Iterator[Relation]:
        """Yield the file's variables, with those that HTCondor gives every job that it starts."""
        given = self._given
        variables: dict[str, Text | str] = dict(given.environment())
        if not self._is_grid:
            scratch = Variable(Literal(FRESH if self._is_fresh else SCRATCH))
            if not (self._is_fresh or requests.has(self._added, "scratchdir")):
                yield assignment("scratch_dir", ".")
            cpus = given.whole("request_cpus") or 1
            usual: dict[str, Text | str] = dict.fromkeys(_THREAD_VARIABLES, str(cpus))
            usual |= dict.fromkeys(_SCRATCH_VARIABLES, scratch)
            if directory := scratch if self._is_fresh else self._remote_directory:
                usual["_CONDOR_JOB_IWD"] = directory
            if self._universe == "parallel":
                usual["_CONDOR_NPROCS"] = str(given.whole("machine_count") or 1)
            # What `getenv` has found under these names is true only of this machine.
            variables |= usual | given.own_environment()
        if variables:
            yield assignment("environment", *(sequence(*each) for each in variables.items()))

    def _files(self) -> Iterator[Relation]:
        given = self._given
        if self._remote_directory:
            yield assignment("directory", self._remote_directory)
        elif self._is_fresh:
            yield FRESH_DIRECTORY
        if (stdin := given.text("input")) and stdin != os.devnull:
            is_sent = given.flag("transfer_input", default=True) and not self._is_shared
            yield assignment(
                "stdin", self._source("input", stdin, self._directory) if is_sent else stdin
            )
        for name, stream in [("output", "stdout"), ("error", "stderr")]:
            if (path := given.text(name)) and (
                is_url(path)
                or path == os.devnull
                or not given.flag(f"transfer_{name}", default=True)
            ):
                yield assignment(stream, path)
        sent = [
            ("transfer_input_files", each, self._directory)
            for each in given.files("transfer_input_files")
        ]
        if self._is_shared and (sent or given.files("transfer_output_files")):
            given.refuse("should_transfer_files", "is NO, yet files are listed; make it YES")
        if self._universe == "java" and not self._is_shared:
            sent += [("executable", given.text("executable"), self._folder)]
            sent += [("jar_files", each, self._directory) for each in given.files("jar_files")]
        if sent:
            sources: dict[str, str] = {}
            yield assignment(
                "file_stage_in", *(self._staged(*each, sources) for each in dict.fromkeys(sent))
            )

    def _source(self, name: str, text: str, start: Path, cure: str = "correct it") -> Text | str:
        if is_url(text):
            return text
        path = os.path.abspath(start / text)
        if self._checks_files and not os.access(path, os.R_OK):
            self._given.refuse(name, f"names {path}, which cannot be read here; {cure}")
        return requests.our_file(path + "/" * (text.endswith("/") or os.path.isdir(path)))

    def _staged(self, name: str, text: str, start: Path, sources: dict[str, str]) -> Value:
        """`sources` has the earlier inputs, by the names under which they arrive."""
        source, path = self._source(name, text, start), Path(os.path.abspath(start / text))
        if text.endswith("/"):  # its contents
            return sequence(source, "./")
        last = Path(decode_path(text.partition("?")[0])).name if is_url(text) else path.name
        whole = text if is_url(text) else str(path)
        if (other := sources.setdefault(last, whole)) != whole and not os.path.isdir(path):
            both = f"{quoted(other)} and {quoted(whole)}"
            self._given.refuse(name, f"names {both}, which would arrive under one name; rename one")
        return sequence(source, f"./{last}" + "/" * os.path.isdir(path))

    def _resources(self) -> Iterator[Relation]:
        given = self._given
        cpus, machines = given.whole("request_cpus") or 1, given.whole("machine_count")
        if self._universe in ("parallel", "mpi"):
            if not machines:
                given.refuse("machine_count", f"is needed in the {self._universe} universe; add it")
            if cpus > 1:
                given.refuse("request_cpus", "cannot be honoured for several processes; remove it")
            yield assignment("count", str(machines))
            yield from [assignment("job_type", "mpi")] * (self._universe == "mpi")
        elif (cpus := max(cpus, machines or 1)) > 1:
            yield from (assignment("count", str(cpus)), assignment("host_count", "1"))
            yield assignment("job_type", "single")
        if self._memory:
            yield assignment("min_memory", str(math.ceil(self._memory / cpus)))
        if disk := given.megabytes("request_disk", "k"):
            yield Relation("disk", ">=", (Literal(str(disk)),))
        if gpus := given.whole("request_gpus"):
            yield assignment("gpus", str(gpus))
        others = {each.name.lower() for each in given.starting("request_")}
        others -= {f"request_{name}" for name in ("cpus", "memory", "disk", "gpus")}
        if counts := [
            (name[8:], str(count)) for name in sorted(others) if (count := given.whole(name))
        ]:
            yield assignment("licenses", *(sequence(*each) for each in counts))
        if priority := given.whole("priority"):  # some schedulers can only lower it
            yield Relation("priority", "<=" if priority > 0 else "=", (Literal(str(priority)),))
        limits = (given.whole(f"allowed_{each}_duration") for each in ("job", "execute"))
        if seconds := min(filter(None, limits), default=0):
            yield assignment("max_wall_time", f"{seconds / 60:.4f}".rstrip("0").rstrip("."))

    @cached_property
    def _memory(self) -> int | None:
        size = self._given.megabytes("image_size", "k")
        return self._given.megabytes("request_memory", "m") or size

    def _wishes(self) -> Iterator[Relation]:
        given = self._given
        if name := given.text("batch_name").strip('"'):
            yield assignment("name", re.sub(r"[^\w.+-]|^(?=[^A-Za-z_])", "_", name, flags=re.ASCII))
        if group := given.text("accounting_group"):
            yield assignment("project", group)
        events, address = _MAIL[given.choice("notification", *_MAIL)], given.text("notify_user")
        if events and address:
            yield assignment("email_address", address)
            yield from (assignment(f"email_on_{each}", "yes") for each in events)
        elif events:
            self._notice(given.line("notification"), "notification has no effect; add notify_user")

    def _own_rsl(self) -> tuple[Request, ...]:
        if not (text := self._given.text("globus_rsl")):
            return ()
        try:
            request = parse_request(text if text.startswith("&") else f"&{text}")
            return (
                (request,)
                if requests.has(request, "rslsubstitution")
                else requests.as_one_job(request).operands
            )
        except GramError as error:
            self._given.refuse("globus_rsl", f"is not usable RSL: {error}")

    def _site(self) -> str:
        if not self._is_grid:
            return ""
        kind, *contact = self._given.text("grid_resource").split(maxsplit=1) or ["gt2"]
        if not {kind.lower(), self._given.text("grid_type").lower()} <= {
            "gt2",
            "gt5",
            "globus",
            "",
        }:
            self._given.refuse(
                "grid_resource", f"cannot be of the kind {quoted(kind)}; write gt5 CONTACT"
            )
        return "".join(contact) or self._given.text("globus_scheduler")

    @cached_property
    def ad(self) -> JobAd:
        given = self._given
        numbers = {
            "clusterid": int(given.macros.get("cluster")),
            "procid": int(given.macros.get("process")),
            "requestcpus": given.whole("request_cpus") or 1,
            "requestgpus": given.whole("request_gpus") or 0,
            "requestmemory": self._memory or 1,
            "requestdisk": (given.megabytes("request_disk", "k") or 0) << 10,
            "imagesize": (given.megabytes("image_size", "k") or 0) << 10,
            "diskusage": 1,
        }
        attributes: dict[str, Expression] = {name: Constant(each) for name, each in numbers.items()}
        for name in (
            "requirements",
            "rank",
            *(each.name.lower() for each in given.starting("my.")),
        ):
            if tree := given.read(name, parse):
                attributes[name.removeprefix("my.")] = tree
        return JobAd(attributes)

    def _outputs(self) -> OutputPlan:
        given = self._given

        def home(name: str) -> str | None:
            text = given.text(name)
            if (
                text in ("", os.devnull)
                or is_url(text)
                or not given.flag(f"transfer_{name}", default=True)
            ):
                return None
            path = self._directory / text
            if self._checks_files and (
                path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK)
            ):
                given.refuse(name, f"names {path}, which cannot be written here; check its folder")
            return str(path)

        plan = OutputPlan(
            directory=str(self._directory),
            stdout=home("output"),
            stderr=home("error"),
            log=home("log"),
            cluster=int(given.macros.get("cluster")),
            process=int(given.macros.get("process")),
        )
        is_listed = given.text("transfer_output_files") or not self._is_fresh
        return plan.with_submit_file_names(
            given.files("transfer_output_files") if is_listed else None,
            given.read("transfer_output_remaps", _remaps) or {},
        )


def _remaps(text: str) -> dict[str, str]:
    remaps = {}
    for entry in filter(str.strip, re.split(r"(?<!\\);", text.strip('"'))):
        name, *place = (
            re.sub(r"\\([;=])", r"\1", each).strip()
            for each in re.split(r"(?<!\\)=", entry, maxsplit=1)
        )
        if not (name and any(place)) or is_url(place[0]):
            raise ValueError(f"has {quoted(entry.strip())}; write NAME = PATH, with a path here")
        remaps[name] = place[0]
    return remaps
