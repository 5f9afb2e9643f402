"""The command that runs one target under atheris."""

import importlib
import sys

import atheris

from bench.fuzz import FOLDER
from bench.fuzz.mutator import TextMutator

_TEXT_TARGETS = ("batch", "submit", "tokens")
_TARGETS = ("rsl", "gram", "gsi", *_TEXT_TARGETS)
_INSTRUMENTED = ["rsl", "gram", "gsi", "ply", "clients", "gatekeeper", "jwt"]


def main(name: str = "", *flags: str) -> None:
    if name not in _TARGETS:
        sys.exit(f"there is no target {name!r}; choose from {', '.join(_TARGETS)}")
    with atheris.instrument_imports(include=_INSTRUMENTED):
        target = importlib.import_module(f"bench.fuzz.{name}")
    corpus, seeds = FOLDER / "corpus", list(target.seeds())
    corpus.mkdir()
    for number, seed in enumerate(seeds):
        (corpus / str(number)).write_bytes(seed)
    is_replay = any(not flag.startswith("-") for flag in flags)
    arguments = ["-timeout=10", *flags, *([] if is_replay else [str(corpus)])]
    if name in _TEXT_TARGETS:  # Their inputs can hold more digits than `int` accepts.
        mutator = TextMutator(seeds).mutate
        atheris.Setup([name, "-max_len=8192", *arguments], target.fuzz, custom_mutator=mutator)
    else:
        atheris.Setup([name, "-max_len=4096", *arguments], target.fuzz)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
