"""What FTP servers say of their files: RFC 3659's facts, or else lines as from `ls -l`."""

import re
import stat
from contextlib import suppress
from datetime import UTC, datetime

from gass.http import whole_number
from gass.storage import Status

_LONG_LINE = re.compile(
    r"(?P<kind>[-dlpscb])(?P<mode>[-rwxsStT]{9})\S*\s.*?(?P<size>[0-9]+) "
    r"[A-Z][a-z]{2} [ 0-9][0-9] +[0-9:]{4,5} (?P<name>.+)"
)
_DOS_LINE = re.compile(
    r"[0-9-]{8,10} +[0-9:]{5}(?:[AP]M)? +(?:<DIR>|(?P<size>[0-9]+)) +(?P<name>.+)"
)


def facts_in(line: str) -> dict[str, str]:
    pairs = (each.partition("=") for each in line.partition(" ")[0].split(";"))
    return {key.lower(): value for key, _, value in pairs}


def read_facts(line: str) -> tuple[str, Status | None]:
    """Return a name and its status, which is None for a link.

    The listed folder is named "." and its parent "..", whatever the server calls them.
    """
    facts, name = facts_in(line), line.partition(" ")[2]
    kind = facts.get("type", "file").lower()
    name = {"cdir": ".", "pdir": ".."}.get(kind, name)
    if re.match("os.unix=(slink|symlink)", kind):
        return name, None
    mode = (
        int(bits, 8) & 0o777 if re.fullmatch("[0-7]+", bits := facts.get("unix.mode", "")) else None
    )
    is_file, modified = kind == "file", facts.get("modify", "")
    return name, Status(
        size=whole_number(facts.get("size")) if is_file else None,
        is_folder=kind.endswith("dir"),
        is_executable=is_file and bool((mode or 0) & stat.S_IXUSR),
        version=modified and f"{modified} {facts.get('size')} {facts.get('unique')}",
        modified=read_time(modified),
        mode=mode,
        is_stream=not is_file and not kind.endswith("dir"),
        # ProFTPD may give a link's own mode, and then does not say that it can be entered.
        is_link="unix.slink" in facts or (mode == 0o777 and "e" not in facts.get("perm", "e")),
    )


def read_long_line(line: str) -> tuple[str, Status | None] | None:
    """The status is None for a link. Raises `ValueError` on a form that we do not know."""
    if re.fullmatch(r"total [0-9]+", line):
        return None
    if found := _DOS_LINE.fullmatch(line):
        return found["name"], Status(size=whole_number(found["size"]), is_folder=not found["size"])
    if not (found := _LONG_LINE.fullmatch(line)):
        raise ValueError(line)
    if found["kind"] == "l":
        # The name itself may hold an arrow. A link's size is the length of its target.
        name, arrow, rest = found["name"][: -int(found["size"]) or None].rpartition(" -> ")
        return name if arrow and not rest else found["name"].partition(" -> ")[0], None
    mode = int("".join("0" if letter in "-ST" else "1" for letter in found["mode"]), 2)
    return found["name"], Status(
        size=whole_number(found["size"]) if found["kind"] == "-" else None,
        is_folder=found["kind"] == "d",
        is_executable=found["kind"] == "-" and bool(mode & stat.S_IXUSR),
        mode=mode,
        is_stream=found["kind"] not in "-d",
    )


def read_time(text: str) -> float | None:
    with suppress(ValueError):
        return datetime.strptime(text[:14], "%Y%m%d%H%M%S").replace(tzinfo=UTC).timestamp()
    return None
