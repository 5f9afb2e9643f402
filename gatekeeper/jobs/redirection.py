"""Requests that give a job's streams new destinations: a restart, or signal 7."""

from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

from gram.attributes import Attributes
from gram.description import describe_redirection
from gram.errors import Code, GramError
from rsl.parser import parse
from rsl.printer import unparse
from rsl.tree import Boolean, Relation, Request, canonical, relations

Redirect = Callable[[str], str]  # from the job's redirection so far to its next one

_LASTING = ("stdout", "stderr", "remote_io_url")
_IN_UPDATE = (*_LASTING, "stdout_position", "stderr_position", "rsl_substitution")
_IN_RESTART = (*_IN_UPDATE, "restart", "restart_contacts", "proxy_timeout", "username")


def for_update(request: Request) -> Redirect | None:
    return _redirect(request, _IN_UPDATE, Code.NOT_FOR_STDIO_UPDATE)


def for_restart(request: Request) -> Redirect | None:
    return _redirect(request, _IN_RESTART, Code.NOT_FOR_RESTART)


def _redirect(request: Request, allowed: Collection[str], code: Code) -> Redirect | None:
    """`request` has been evaluated. None if it changes nothing."""
    given = Attributes(request)
    for name in given:
        if name not in allowed:
            given.refuse(name, "cannot be changed once a job is submitted; remove it", code)
    describe_redirection(given, Path("/"), Path("/"))  # only to check it
    lasting = set(map(canonical, _LASTING))
    if not (new := {each.name: each for each in relations(request) if each.name in lasting}):
        return None

    def redirect(before: str) -> str:
        return unparse(Boolean("&", tuple((_relations_of(before) | new).values())))

    return redirect


def for_more_output(relation: Relation, limit: int) -> Redirect:
    """`relation` is a `file_stage_out`, whose pairs are added to any that were added before."""

    def redirect(before: str) -> str:
        old = _relations_of(before)
        earlier = old[relation.name].values if relation.name in old else ()
        old[relation.name] = replace(
            relation, values=tuple(dict.fromkeys(earlier + relation.values))
        )
        if len(text := unparse(Boolean("&", tuple(old.values())))) > limit:
            raise GramError(Code.TOO_LONG, "the job has too many outputs; have it pack them in one")
        return text

    return redirect


def _relations_of(text: str) -> dict[str, Relation]:
    return {each.name: each for each in relations(parse(text, len(text)))} if text else {}
