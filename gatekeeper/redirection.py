"""Requests that give a job's streams new destinations: a restart, or signal 7."""

from collections.abc import Callable, Collection
from pathlib import Path

from gram.attributes import Attributes
from gram.description import describe_redirection
from gram.errors import Code
from rsl.parser import parse
from rsl.printer import unparse
from rsl.tree import Boolean, Request, canonical, relations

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
        old = {each.name: each for each in relations(parse(before, len(before)))} if before else {}
        return unparse(Boolean("&", tuple((old | new).values())))

    return redirect
