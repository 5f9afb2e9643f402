"""The GRAM requests that give a job's streams new destinations: a restart, and STDIO_UPDATE."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from pathlib import Path

from gram.attributes import Attributes
from gram.description import describe_redirection
from gram.errors import Code, GramError
from rsl.parser import parse
from rsl.printer import unparse
from rsl.tree import Boolean, Relation, Request, canonical, relations

Redirect = Callable[[str], str]  # from the RSL of a job's current redirection to the new RSL

_STORED = ("stdout", "stderr", "remote_io_url")
_IN_UPDATE = (*_STORED, "stdout_position", "stderr_position", "rsl_substitution")
_IN_RESTART = (*_IN_UPDATE, "restart", "restart_contacts", "proxy_timeout", "username")


def for_update(request: Request) -> Redirect | None:
    return _redirect(request, _IN_UPDATE, Code.NOT_FOR_STDIO_UPDATE)


def for_restart(request: Request) -> Redirect | None:
    return _redirect(request, _IN_RESTART, Code.NOT_FOR_RESTART)


def _redirect(request: Request, allowed: Collection[str], code: Code) -> Redirect | None:
    """Check an evaluated request, and return its change of the streams, or None if it has none."""
    attributes = Attributes(request)
    for name in attributes:
        if name not in allowed:
            attributes.refuse(name, "cannot be changed once a job is submitted; remove it", code)
    describe_redirection(attributes, Path("/"), Path("/"))  # This raises if a value is invalid.
    stored = set(map(canonical, _STORED))
    new = {relation.name: relation for relation in relations(request) if relation.name in stored}
    return partial(_updated, new=new) if new else None


def for_more_output(relation: Relation, limit: int) -> Redirect:
    """Return the change that adds the pairs of a `file_stage_out` to any earlier ones."""

    def redirect(before: str) -> str:
        old = _relations_of(before)
        earlier = old[relation.name].values if relation.name in old else ()
        pairs = tuple(dict.fromkeys(earlier + relation.values))
        text = _updated(before, {relation.name: replace(relation, values=pairs)})
        if len(text) > limit:
            raise GramError(
                Code.TOO_LONG, "the job has too many outputs; pack them into one archive"
            )
        return text

    return redirect


def _updated(text: str, new: dict[str, Relation]) -> str:
    return unparse(Boolean("&", tuple((_relations_of(text) | new).values())))


def _relations_of(text: str) -> dict[str, Relation]:
    return {item.name: item for item in relations(parse(text, len(text)))} if text else {}
