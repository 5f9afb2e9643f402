"""The ClassAd of a submit file's job, and the attributes that its retries and rules become."""

import re
from collections.abc import Iterator
from functools import cached_property, partial

from clients.condor.commands import JobCommands
from clients.condor.known_commands import GPU_LIMITS, HOLD_DETAILS
from gram.attributes import Attributes
from gram.classad.syntax import Expression, names_in, parse
from gram.errors import GramError
from gram.job_rules import FACTS, RULES, check_rule
from gram.restarts import read_restart_policy
from rsl.tree import Boolean, Relation, assignment, sequence


class JobAd:
    """The ClassAd of one job. Its methods raise `GramError`."""

    def __init__(self, commands: JobCommands) -> None:
        self._commands = commands

    @cached_property
    def megabytes(self) -> int | None:
        size = self._commands.megabytes("image_size", "k")
        return self._commands.megabytes("request_memory", "m") or size

    @cached_property
    def expressions(self) -> dict[str, Expression]:
        """Each attribute's expression, by its lower-case name."""
        return {name: parse(text) for name, text in self._texts.items()}

    def used_by(self, *names: str) -> list[str]:
        """Return those of the names that the ad has, and the attributes that they lead to."""
        used = [name for name in dict.fromkeys(names) if name in self._texts]
        for name in used:
            more = dict.fromkeys(names_in(self.expressions[name]))
            used += [other for other in more if other in self._texts and other not in used]
        return used

    def restart_relations(self, *, has_own_directory: bool) -> tuple[Relation, ...]:
        """Return the attributes for the job's retries, checkpoints and rules."""
        if not (relations := tuple(self._restart_relations())):
            return ()
        try:  # The site checks them too, but cannot name the line.
            attributes = Attributes(Boolean("&", relations))
            read_restart_policy(attributes, has_own_directory=has_own_directory)
        except GramError as error:
            in_file_terms = partial(re.sub, "checkpoint_files", "transfer_checkpoint_files")
            message = re.sub(r" \(--[\w-]+\)", "", in_file_terms(str(error)))
            raise self._commands.line(in_file_terms(error.attribute)).error(message) from None
        return relations

    def _restart_relations(self) -> Iterator[Relation]:
        commands, rules = self._commands, self._rules
        numbers = ("max_retries", "success_exit_code", "checkpoint_exit_code")
        values = {name: commands.integer(name) for name in numbers}
        if values["max_retries"] == 0 and not (rules or values["success_exit_code"] is not None):
            del values["max_retries"]
        yield from (assignment(name, str(n)) for name, n in values.items() if n is not None)
        yield from (assignment(name, text) for name, text in rules.items())
        if values["checkpoint_exit_code"] and (
            files := commands.files("transfer_checkpoint_files")
        ):
            yield assignment("checkpoint_files", *files)
        if names := self.used_in_rules:
            yield assignment("job_ad", *(sequence(name, self._texts[name]) for name in names))

    @cached_property
    def used_in_rules(self) -> list[str]:
        """The job's own attributes that its rules need."""
        names = [name for text in self._rules.values() for name in names_in(parse(text))]
        details = [name for name in HOLD_DETAILS if name.rpartition("_")[0] in self._rules]
        names += [name.replace("_", "") for name in details]
        facts = set(map(str.lower, FACTS)) - {"jobmaxretries"}
        used = [name for name in self.used_by(*names) if name not in facts]
        for name in used:
            try:
                check_rule(self._texts[name], self._texts)
            except ValueError as error:
                is_own = f"my.{name}" in self._commands
                line = self._commands.line(f"my.{name}" if is_own else name)
                raise line.error(f"{'+' if is_own else ''}{name} {error}") from None
        return used

    @cached_property
    def _rules(self) -> dict[str, str]:
        """The rules that the file gives, without those that only state HTCondor's default."""
        commands, rules = self._commands, {}
        has_retries = any(map(commands.text, ("max_retries", "retry_until", "success_exit_code")))
        for name in RULES:
            default = "true" if name == "on_exit_remove" and not has_retries else "false"
            if (text := commands.text(name)).lower().strip("()") not in ("", default):
                commands.read(name, partial(check_rule, ad=self._texts))
                rules[name] = text
        return rules

    @cached_property
    def _texts(self) -> dict[str, str]:
        commands = self._commands
        numbers = {
            "clusterid": int(commands.macros.get("cluster")),
            "procid": int(commands.macros.get("process")),
            "requestcpus": commands.integer("request_cpus") or 1,
            "requestgpus": commands.integer("request_gpus") or 0,
            "requestmemory": self.megabytes or 1,
            "requestdisk": (commands.megabytes("request_disk", "k") or 0) << 10,
            "imagesize": (commands.megabytes("image_size", "k") or 0) << 10,
            "diskusage": 1,
            "jobsuccessexitcode": commands.integer("success_exit_code") or 0,
        }
        texts = {name: str(number) for name, number in numbers.items()}
        for name in ("requirements", "rank", *HOLD_DETAILS, *commands.with_prefix("my.")):
            if commands.read(name, parse):
                key = name.replace("_", "") if name in HOLD_DETAILS else name.removeprefix("my.")
                texts[key] = commands.text(name)
        if (conditions := list(self._gpu_conditions())) and numbers["requestgpus"]:
            texts["requiregpus"] = " && ".join(conditions)
            # The joined conditions are longer and deeper than the one that has been checked.
            commands.read("require_gpus", lambda _: parse(texts["requiregpus"]))
        else:
            texts.pop("requiregpus", None)
        return texts

    def _gpu_conditions(self) -> Iterator[str]:
        commands = self._commands
        if commands.read("require_gpus", parse):
            yield f"({commands.text('require_gpus')})"
        for name, comparison in GPU_LIMITS.items():
            if name.endswith("memory"):
                limit: float | None = commands.megabytes(name, "m")
            else:
                limit = commands.read(name, _version if "Version" in comparison else _number)
            if limit:
                yield f"{comparison} {limit}"


def _number(text: str) -> float:
    if not re.fullmatch(r"(?=\.?[0-9])[0-9]{,9}(?:\.[0-9]{,9})?", text):
        raise ValueError("must be a number of at most 9 digits, such as 7.5")
    return float(text)


def _version(text: str) -> float:
    """Return a CUDA version in the form of its driver, in which 11.2 is 11020."""
    major, _, minor = text.partition(".")
    number = int(_number(text))
    return number if number >= 1000 else int(major or 0) * 1000 + int(minor or 0) * 10
