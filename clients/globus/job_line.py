"""The translation of a globus-job-run or globus-job-submit command line into a request.

It does not use argparse, because a flag's meaning depends on its position: everything after the
program's name belongs to the program.
"""

import shlex
from collections import deque
from dataclasses import dataclass, field, replace

from clients.jobs.requests import local_url, with_predefined_names
from clients.terminal.command import UsageError
from rsl.errors import RslError, did_you_mean, quoted
from rsl.parser import parse
from rsl.source import SourceText
from rsl.tree import Boolean, Relation, Request, Text, assignment, sequence

OPTIONS_HELP = """\
  -dumprsl              print the request without contacting a site
  -dryrun               have the site check the request without running it
  -verify               do a dry run first, and then run the job
  -prefix               start each line of a subjob's output with its label
  -file FILE            read more of the command line from a file
  CONTACT               host[:port][/service][:subject]
  -np, -count N         start N processes
  -host-count N         spread the processes over N hosts
  -m, -maxtime MINUTES  the job's time limit
  -p, -project NAME     the project to charge
  -q, -queue NAME       the scheduler's queue or partition
  -d, -dir FOLDER       the working directory; by default your home folder at the site
  -env NAME=VALUE       set an environment variable; may be repeated
  -stdin  [-l|-s] FILE  the job's standard input; by default /dev/null
  -stdout [-l|-s] FILE  the file for the job's standard output
  -stderr [-l|-s] FILE  the file for the job's standard error
  -x, -extrarsl RSL     more RSL relations, such as '(max_memory=512)'; they override the options
  -l, -local            the file is at the site (the default)
  -s, -stage            the file is on this machine

In arguments, predefined names such as $(HOME) are expanded at the site. Nothing else is.

To start several subjobs together, begin each with -: and its contact. Options before the first -:
and arguments after -args apply to every subjob that does not give its own."""

_MODES = (
    *("-dumprsl", "-dryrun", "-verify", "-prefix"),
    *("-help", "-usage", "-h", "-version", "-versions"),
)
_FLAGS_BY_ATTRIBUTE = {
    "count": ("-np", "-count"),
    "host_count": ("-host-count",),
    "max_time": ("-m", "-maxtime"),
    "project": ("-p", "-project"),
    "queue": ("-q", "-queue"),
    "directory": ("-d", "-dir", "-directory"),
}
_ATTRIBUTE_OF = {
    flag: attribute for attribute, flags in _FLAGS_BY_ATTRIBUTE.items() for flag in flags
}
_STREAMS = ("-stdin", "-stdout", "-stderr")
_STAGED, _LOCAL = ("-s", "-stage"), ("-l", "-local")
_ALL_FLAGS = (*_MODES, *_ATTRIBUTE_OF, *_STREAMS, "-env", "-x", "-extrarsl", "-file", "-args")

_MAX_FILES = 16


@dataclass
class JobLine:
    """A parsed command line, or one subjob's clause in it."""

    modes: set[str] = field(default_factory=set)
    contact: str | None = None
    extra: SourceText = field(default_factory=lambda: SourceText("-x", ""))
    clauses: list["JobLine"] = field(default_factory=list)
    _relations: dict[str, Relation] = field(default_factory=dict)
    _words: deque[str] = field(default_factory=deque)
    _files_read: int = 0

    def read(self, arguments: list[str]) -> None:
        self._words.extend(arguments)
        self._read_clause()
        if self._words and self.contact is not None:
            raise UsageError(
                "open each subjob with -:, the first too; or write -: twice to pass it on"
            )
        while self._words:
            self._words.popleft()
            clause = JobLine(self.modes, _words=self._words, _files_read=self._files_read)
            clause._read_clause()
            self.clauses.append(clause)
            self._files_read = clause._files_read

    def _read_clause(self) -> None:
        while self._words and self._words[0] != "-:" and "executable" not in self._relations:
            self._read_next()

    def request(self) -> Boolean:
        """Return the request. Raises `RslError` if the RSL in `extra` is invalid."""
        lines = self.clauses or [self]
        if any("executable" not in line._relations for line in lines):
            where = " after each -:" if self.clauses else ""
            raise UsageError(f"name a site and a program{where}")
        if not self.clauses:
            return self._own_request()
        subjobs = []
        for number, line in enumerate(lines):
            contact = assignment("resourceManagerContact", line.contact or "")
            label = assignment("label", f"subjob {number}")
            try:
                subjobs.append(Boolean("&", (contact, label, *line._own_request().operands)))
            except RslError:
                self.extra = line.extra
                raise
        multi, shared = Boolean("+", tuple(subjobs)), self._own_request().operands
        return Boolean("&", (*shared, multi)) if shared else multi

    def _own_request(self) -> Boolean:
        relations, others = dict(self._relations), []
        for extra in self._extra_operands():
            if isinstance(extra, Relation) and extra.name != "rslsubstitution":
                relations[extra.name] = _merged(relations.pop(extra.name, None), extra)
            else:
                others.append(extra)
        program = [relations.pop(name) for name in ("executable", "arguments") if name in relations]
        return Boolean("&", (*others, *program, *relations.values()))

    def _extra_operands(self) -> tuple[Request, ...]:
        text = self.extra.text
        if not text.strip():
            return ()
        if text.lstrip().startswith("&"):
            request = parse(text)
        else:
            self.extra = SourceText("-x", f"&{text}")
            request = parse(self.extra.text)
        if not isinstance(request, Boolean):
            raise RslError("put each relation in parentheses", 0)
        return request.operands

    def _read_next(self) -> None:
        flag = _flag(self._words[0])
        if self.contact is not None and (flag in _STAGED + _LOCAL or not flag.startswith("-")):
            self._set(assignment("executable", self._file("the program")))
            self._read_arguments()
            return
        word = self._words.popleft()
        if not flag.startswith("-"):
            self.contact = word
        elif flag in _MODES:
            self.modes.add(flag)
        elif flag in _ATTRIBUTE_OF:
            self._set(assignment(_ATTRIBUTE_OF[flag], with_predefined_names(self._value(flag))))
        elif flag in _STREAMS:
            self._set(assignment(flag[1:], self._file(flag)))
        elif flag == "-env":
            self._add_variable(self._value(flag))
        elif flag in ("-x", "-extrarsl"):
            self.extra = SourceText("-x", self.extra.text + self._value(flag))
        elif flag == "-args" and self.contact is None:
            self._read_arguments()
        elif flag == "-file":
            self._insert_file(self._value(flag))
        elif flag in _STAGED + _LOCAL:
            raise UsageError(f"name the site before {flag}")
        elif word != "--":
            raise UsageError(
                f"unknown option {quoted(word)}{did_you_mean(word, _ALL_FLAGS).rstrip('?')}"
            )

    def _read_arguments(self) -> None:
        if arguments := _program_arguments(self._words):
            self._set(assignment("arguments", *map(with_predefined_names, arguments)))

    def _set(self, relation: Relation) -> None:
        self._relations[relation.name] = relation

    def _value(self, flag: str) -> str:
        if not self._words:
            raise UsageError(f"{flag} needs a value")
        return self._words.popleft()

    def _file(self, purpose: str) -> Text:
        word = self._value(purpose)
        if _flag(word) in _STAGED:
            path = self._value(word)
            return local_url(f"/dev/{purpose[1:]}" if path == "-" and purpose in _STREAMS else path)
        return with_predefined_names(self._value(word) if _flag(word) in _LOCAL else word)

    def _add_variable(self, setting: str) -> None:
        name, equals, value = setting.partition("=")
        if not name or not equals:
            raise UsageError(f"-env takes NAME=VALUE, not {quoted(setting)}")
        earlier = self._relations.get("environment", assignment("environment")).values
        self._set(assignment("environment", *earlier, sequence(name, with_predefined_names(value))))

    def _insert_file(self, path: str) -> None:
        self._files_read += 1
        if self._files_read > _MAX_FILES:
            raise UsageError(f"more than {_MAX_FILES} uses of -file; does {path} name itself?")
        text = SourceText.read(path).text.replace("\\\n", "")
        lines = (line for line in text.split("\n") if not line.lstrip().startswith("#"))
        try:
            words = shlex.split("\n".join(lines))
        except ValueError:
            raise UsageError(f"a quotation in {path} is never closed") from None
        for word in words:
            if word.startswith(("\u2018", "\u201c")):
                raise UsageError(
                    f'{path} has {quoted(word)}; use plain text, and a plain " to quote'
                )
        self._words.extendleft(reversed(words))


def _flag(word: str) -> str:
    return word[1:] if word.startswith("--") and len(word) > 3 else word


def _program_arguments(words: deque[str]) -> list[str]:
    """Consume arguments up to a single `-:`. A literal `--` or `-:` must be written twice."""
    arguments = []
    while words:
        word = words.popleft()
        if word not in ("--", "-:"):
            arguments.append(word)
        elif words and words[0] == word:
            arguments.append(words.popleft())
        elif word == "-:":
            words.appendleft(word)
            break
    return arguments


def _merged(earlier: Relation | None, extra: Relation) -> Relation:
    """Return a relation of -x, which replaces an earlier one, except that environments combine."""
    if earlier and extra.name == "environment":
        return replace(extra, values=earlier.values + extra.values)
    return extra
