"""The translation of one job's submit commands into a request and an output plan."""

import os
import re
import shlex
import stat
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path

from clients.broker.bulk_submitter import BulkRequest
from clients.broker.ranking import BrokerRequest
from clients.condor import node_numbers
from clients.condor.commands import JobCommands, split_arguments
from clients.condor.grid import grid_site
from clients.condor.job_ad import JobAd
from clients.condor.macros import NODE
from clients.condor.matchmaking import rank_of
from clients.condor.resources import LOCAL_UNIVERSES, optional_relations, resource_relations
from clients.condor.statements import SubmitContext
from clients.jobs import requests
from clients.jobs.defaults import FRESH_DIRECTORY
from clients.results.plan import OutputPlan
from gram.contacts import THIS_MACHINE
from gram.containers import DEFAULT_PROGRAM, is_in_registry
from gram.errors import GramError
from gram.locations import decode_path, is_url
from gram.request_text import parse_request
from gram.results import EVERYTHING
from gram.states import Hold
from gram.substitutions import FRESH, SCRATCH
from rsl.errors import quoted
from rsl.tree import Boolean, Literal, Relation, Request, Text, Variable, assignment, sequence

_UNIVERSES = (
    *("vanilla", "container", "docker", "parallel", "mpi", "java"),
    *("local", "scheduler", "grid", "globus", "standard"),
)
# The Open Science Data Federation serves its public files by HTTPS from this address.
_OSDF_URL = "https://osdf-director.osg-htc.org/"
# HTCondor sets these variables to the job's number of CPUs.
_THREAD_VARIABLES = (
    *("CUBACORES", "GOMAXPROCS", "JULIA_NUM_THREADS", "MKL_NUM_THREADS", "NUMEXPR_NUM_THREADS"),
    *("OMP_NUM_THREADS", "OMP_THREAD_LIMIT", "OPENBLAS_NUM_THREADS", "PYTHON_CPU_COUNT"),
    *("ROOT_MAX_THREADS", "TF_LOOP_PARALLEL_ITERATIONS", "TF_NUM_THREADS"),
)
# HTCondor sets these variables to the job's scratch directory.
_SCRATCH_VARIABLES = ("_CONDOR_SCRATCH_DIR", "TMPDIR", "TMP", "TEMP")
_IMAGE_COMMANDS = ("container_image", "docker_image", "my.singularityimage")


class JobTranslator:
    """The translator of one job. Its methods raise `GramError`."""

    def __init__(self, commands: JobCommands, context: SubmitContext) -> None:
        self._commands, self._folder = commands, context.folder
        self._context, self._checks_files = context, context.checks_files
        self._universe = commands.choice("universe", *_UNIVERSES)
        self._is_grid = self._universe in ("grid", "globus")
        self._directory = Path(os.path.abspath(context.folder / commands.text("initialdir")))
        self._is_local = self._universe in LOCAL_UNIVERSES
        # Without file transfer, the job uses the same paths at the site as on this machine.
        transfers = commands.choice("should_transfer_files", "if_needed", "yes", "no")
        self._is_shared = transfers == "no" or self._is_local
        self._node_count = commands.integer("machine_count") or 1
        self.ad = JobAd(commands)
        self._added = Boolean("&", (*self._own_rsl(), *context.relations))
        remote_dir = commands.text("remote_initialdir")
        self._remote_directory = remote_dir or (str(self._directory) if self._is_shared else "")
        self._has_fresh_directory = not (
            self._remote_directory or requests.has(self._added, "directory")
        )

    def bulk_request(self) -> BulkRequest:
        commands = self._commands
        if self._checks_files and not os.path.isdir(self._directory):
            commands.refuse(
                "initialdir", f"names {self._directory}, which is not a folder; create it"
            )
        if self._universe == "standard":
            limits = "no checkpoints are taken, and the job sees only its transfer_input_files"
            commands.warn("universe", f"the standard universe runs as vanilla: {limits}")
        operands = [
            *self._program(),
            *self._environment(),
            *self._files(),
            *resource_relations(commands, self._universe, self.ad.megabytes),
        ]
        operands += self.ad.restart_relations(has_own_directory=self._has_fresh_directory)
        if urls := self._outputs_to_urls:
            operands.append(
                assignment("file_stage_out", *(sequence(*pair) for pair in urls.items()))
            )
        if self._image:
            operands.append(assignment("container_image", self._image))
        outputs = self._outputs()
        # A job that names any results stays at its site until they have been fetched.
        if names := outputs.names or ([EVERYTHING] if self._has_fresh_directory else []):
            operands.append(assignment("results", *names))
        if commands.flag("hold"):
            operands.append(assignment("hold_state", Hold.START.word))
        request = requests.as_one_job(Boolean("&", (*operands, *self._added.operands)))
        used = self.ad.used_by("requirements", "rank", "requiregpus")
        conditions = {name: self.ad.expressions[name] for name in used}
        rank = partial(rank_of, {} if self._is_local else conditions)
        wanted = BrokerRequest(request, rank, tuple(optional_relations(commands)))
        site = THIS_MACHINE if self._is_local else grid_site(commands) if self._is_grid else ""
        return BulkRequest(wanted, commands.macros.get("jobid"), site, outputs, conditions)

    @cached_property
    def _image(self) -> Text | str:
        """The container's image as the site is to get it, or "" if the job has none."""
        commands = self._commands
        names = (name for name in _IMAGE_COMMANDS if commands.text(name).strip('"'))
        if not (name := next(names, "")):
            if self._universe in ("container", "docker"):
                commands.refuse("universe", f"is {self._universe}; add {self._universe}_image")
            return ""
        if self._is_local:
            commands.warn(
                name, "the image is ignored, as in HTCondor: a local job has no container"
            )
            return ""
        image = commands.text(name).strip('"')
        if name == "docker_image" and not is_in_registry(image):
            return f"docker://{image}"
        is_sent = commands.flag("transfer_container", default=True) and not self._is_shared
        if is_url(image) or not is_sent or name != "container_image" or image.startswith("/cvmfs/"):
            return _site_url(image)
        hint = "correct it, or add transfer_container = false if it is at the site"
        url = self._source(name, image, self._directory, hint)
        return self._context.image_url(self._directory / image) if self._checks_files else url

    @cached_property
    def _sends_program(self) -> bool:
        """True unless the program is at the site, or in the image that a command has named."""
        commands, program = self._commands, self._commands.text("executable")
        is_in_image = program.startswith("/") and any(map(commands.text, _IMAGE_COMMANDS[:2]))
        is_wanted = commands.flag("transfer_executable", default=not is_in_image)
        return is_wanted and bool(program) and not self._is_shared

    @cached_property
    def _uses_node_numbers(self) -> bool:
        names = ("arguments", "environment", "input", "output", "error")
        return any(NODE in self._commands.text(name) for name in names)

    def _program(self) -> Iterator[Relation]:
        commands = self._commands
        program: Text | str = commands.text("executable")
        arguments = commands.read("arguments", split_arguments) or []
        if code := commands.text("shell"):
            program, arguments = "/bin/sh", ["-c", code]
        elif not program and self._image:
            program = DEFAULT_PROGRAM
        elif not (program := commands.text("executable")):
            commands.refuse("executable", "is missing; add a line such as executable = a.out")
        elif self._universe == "java":
            if not arguments:
                commands.refuse("arguments", "must start with the main class in the java universe")
            jars = ([program] if program.endswith(".jar") else []) + commands.files("jar_files")
            paths = (str(self._folder / jar) if self._is_shared else Path(jar).name for jar in jars)
            options = commands.read("java_vm_args", split_arguments) or []
            arguments = ["java", *options, "-classpath", ":".join([".", *paths]), *arguments]
            program = "/usr/bin/env"
        elif self._sends_program and self._uses_node_numbers:
            program = f"./{Path(program).name}"  # It is among the input files.
        elif self._sends_program:
            hint = "correct it, or add transfer_executable = false if it is at the site"
            program = self._source("executable", program, self._folder, hint)
        elif self._is_shared:
            program = str(self._folder / program)
        if self._uses_node_numbers:
            program, arguments = (
                "/bin/sh",
                ["-c", self._code_for_each_node([str(program), *arguments])],
            )
        yield assignment("executable", program)
        if arguments:
            yield assignment("arguments", *arguments)

    def _code_for_each_node(self, command: list[str]) -> str:
        commands, files = self._commands, {}
        for name, operator in [("input", "<"), ("output", ">"), ("error", "2>")]:
            if NODE in (path := commands.text(name)):
                files[operator] = path if self._is_shared else Path(path).name
        variables = {
            name: text for name, text in commands.own_environment().items() if NODE in text
        }
        code = node_numbers.shell_code(command, variables, files)
        program = shlex.quote(command[0])
        return f"[ -x {program} ] || chmod +x {program}; {code}" if self._sends_program else code

    def _listed_files(self, name: str) -> list[str]:
        try:
            return node_numbers.for_each_node(self._commands.files(name), self._node_count)
        except ValueError as error:
            self._commands.refuse(name, error)

    def _environment(self) -> Iterator[Relation]:
        """Yield the file's variables, with those that HTCondor gives every job that it starts."""
        commands = self._commands
        variables: dict[str, Text | str] = dict(commands.environment())
        if not (self._is_grid or self._is_local):
            scratch = Variable(Literal(FRESH if self._has_fresh_directory else SCRATCH))
            if not (self._has_fresh_directory or requests.has(self._added, "scratchdir")):
                yield assignment("scratch_dir", ".")
            cpus = commands.integer("request_cpus") or 1
            standard: dict[str, Text | str] = dict.fromkeys(_THREAD_VARIABLES, str(cpus))
            standard |= dict.fromkeys(_SCRATCH_VARIABLES, scratch)
            if not self._image:  # The runtime itself must keep its cache between jobs.
                standard |= dict.fromkeys(["APPTAINER_CACHEDIR", "SINGULARITY_CACHEDIR"], scratch)
            if directory := scratch if self._has_fresh_directory else self._remote_directory:
                standard["_CONDOR_JOB_IWD"] = directory
            if self._universe == "parallel":
                standard["_CONDOR_NPROCS"] = str(self._node_count)
            # These override the values from `getenv`, which are valid only on this machine.
            variables |= standard | commands.own_environment()
        if variables:
            yield assignment("environment", *(sequence(*pair) for pair in variables.items()))

    def _files(self) -> Iterator[Relation]:
        commands = self._commands
        if self._remote_directory:
            yield assignment("directory", self._remote_directory)
        elif self._has_fresh_directory:
            yield FRESH_DIRECTORY
        if (stdin := commands.text("input")) and stdin != os.devnull and NODE not in stdin:
            is_sent = commands.flag("transfer_input", default=True) and not self._is_shared
            yield assignment(
                "stdin", self._source("input", stdin, self._directory) if is_sent else stdin
            )
        for name, stream in [("output", "stdout"), ("error", "stderr")]:
            path = commands.text(name)
            if path and NODE not in path and not self._is_fetched(name):
                yield assignment(stream, path)
        inputs = [
            ("transfer_input_files", file, self._directory)
            for file in self._listed_files("transfer_input_files")
        ]
        if self._is_local:  # The files are in place already.
            return
        if self._is_shared and (inputs or commands.files("transfer_output_files")):
            commands.refuse("should_transfer_files", "is NO, but files are listed; set it to YES")
        if self._uses_node_numbers and self._sends_program:
            inputs += [("executable", commands.text("executable"), self._folder)]
        if NODE in stdin and not self._is_shared:
            inputs += [("input", file, self._directory) for file in self._listed_files("input")]
        if self._universe == "java" and not self._is_shared:
            inputs += [("executable", commands.text("executable"), self._folder)]
            inputs += [("jar_files", file, self._directory) for file in commands.files("jar_files")]
        if inputs:
            yield self._stage_in(inputs)

    def _is_fetched(self, name: str) -> bool:
        """True if the command `name` gives a file that is to be written on this machine."""
        path = self._commands.text(name)
        is_local = path not in ("", os.devnull) and not is_url(path) and NODE not in path
        return is_local and self._commands.flag(f"transfer_{name}", default=True)

    def _source(self, name: str, text: str, start: Path, hint: str = "correct it") -> Text | str:
        """Return the URL from which the site gets an input file."""
        if is_url(text):
            return _site_url(text)
        path = os.path.abspath(start / text)
        if self._checks_files and not os.access(path, os.R_OK):
            self._commands.refuse(name, f"names {path}, which cannot be read here; {hint}")
        return requests.local_url(f"{path}/" if text.endswith("/") or os.path.isdir(path) else path)

    def _stage_in(self, inputs: list[tuple[str, str, Path]]) -> Relation:
        """Return `file_stage_in`. Each input is a command's name, a path, and its base folder."""
        entries, by_base_name = [], dict[str, str]()
        for name, text, start in dict.fromkeys(inputs):
            source, path = self._source(name, text, start), Path(os.path.abspath(start / text))
            if text.endswith("/"):  # This means the folder's contents.
                entries.append(sequence(source, "./"))
                continue
            base = Path(decode_path(text.partition("?")[0])).name if is_url(text) else path.name
            full_path = text if is_url(text) else str(path)
            other = by_base_name.setdefault(base, full_path)
            if other != full_path and not os.path.isdir(path):
                both = f"{quoted(other)} and {quoted(full_path)}"
                self._commands.refuse(
                    name, f"names {both}, which would arrive under one name; rename one"
                )
            entries.append(sequence(source, f"./{base}/" if os.path.isdir(path) else f"./{base}"))
        return assignment("file_stage_in", *entries)

    def _own_rsl(self) -> tuple[Request, ...]:
        if not (text := self._commands.text("globus_rsl")):
            return ()
        try:
            request = parse_request(text if text.startswith("&") else f"&{text}")
            if requests.has(request, "rslsubstitution"):
                return (request,)
            return requests.as_one_job(request).operands
        except GramError as error:
            self._commands.refuse("globus_rsl", f"is invalid RSL: {error}")

    @cached_property
    def _remaps(self) -> dict[str, str]:
        return self._commands.read("transfer_output_remaps", _remaps) or {}

    @property
    def _outputs_to_urls(self) -> dict[str, str]:
        return {name: _site_url(path) for name, path in self._remaps.items() if is_url(path)}

    def _outputs(self) -> OutputPlan:
        commands = self._commands

        def local_path(name: str) -> str | None:
            if not self._is_fetched(name):
                return None
            path = self._directory / commands.text(name)
            if self._checks_files and not _is_writable_file(path):
                commands.refuse(
                    name,
                    f"names {path}, which cannot be written here; check its folder and its name",
                )
            return str(path)

        streams = {"stdout": "output", "stderr": "error"}
        is_one_file = commands.text("output") == commands.text("error")
        plan = OutputPlan(
            streamed=[
                stream
                for stream, name in streams.items()
                if commands.flag(f"stream_{name}") and self._is_fetched(name)
            ][: 1 if is_one_file else 2],
            directory=str(self._directory),
            stdout=local_path("output"),
            stderr=local_path("error"),
            log=local_path("log"),
            cluster=int(commands.macros.get("cluster")),
            process=int(commands.macros.get("process")),
        )
        is_listed = commands.text("transfer_output_files") or not self._has_fresh_directory
        names = [] if self._is_local else self._listed_files("transfer_output_files")
        names = [name for name in names if name not in self._outputs_to_urls]
        remaps = {name: path for name, path in self._remaps.items() if not is_url(path)}
        # Each node writes its own output to a file in the job's directory.
        for name in streams.values():
            if NODE in commands.text(name) and commands.flag(f"stream_{name}"):
                commands.warn(f"stream_{name}", f"stream_{name} is ignored for a file with $(Node)")
            if NODE in commands.text(name) and not self._is_shared:
                own = {Path(path).name: path for path in self._listed_files(name)}
                names, remaps = list(dict.fromkeys([*names, *own])), own | remaps
        return plan.with_submit_file_names(names if is_listed else None, remaps)


def _is_writable_file(path: Path) -> bool:
    try:
        return not stat.S_ISDIR(path.stat().st_mode) and os.access(path, os.W_OK)
    except FileNotFoundError:
        return os.access(path.parent, os.W_OK)
    except OSError:  # The name may be too long, or its folder may be closed or be a file.
        return False


def _site_url(url: str) -> str:
    return re.sub("(?i)^(?:osdf|stash)://+", _OSDF_URL, url)


def _remaps(text: str) -> dict[str, str]:
    remaps = {}
    for entry in filter(str.strip, re.split(r"(?<!\\);", text.strip('"'))):
        name, *target = (
            re.sub(r"\\([;=])", r"\1", part).strip()
            for part in re.split(r"(?<!\\)=", entry, maxsplit=1)
        )
        if not (name and any(target)):
            raise ValueError(f"has {quoted(entry.strip())}; write NAME = PATH")
        remaps[name] = target[0]
    return remaps
