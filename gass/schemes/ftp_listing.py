"""Parsers for FTP listings: the MLST lines of RFC 3659, and lines like those of `ls -l`."""

import re
import stat
from contextlib import suppress
from datetime import UTC, datetime

from gass.http import whole_number
from gass.storage import FileStat

_LONG_LINE = re.compile(
    r"(?P<kind>[-dlpscb])(?P<mode>[-rwxsStT]{9})\S*\s.*?(?P<size>[0-9]+) "
    r"[A-Z][a-z]{2} [ 0-9][0-9] +[0-9:]{4,5} (?P<name>.+)"
)
_DOS_LINE = re.compile(
    r"[0-9-]{8,10} +[0-9:]{5}(?:[AP]M)? +(?:<DIR>|(?P<size>[0-9]+)) +(?P<name>.+)"
)


def mlst_fields(line: str) -> dict[str, str]:
    pairs = (field.partition("=") for field in line.partition(" ")[0].split(";"))
    return {key.lower(): value for key, _, value in pairs}


def read_mlst_line(line: str) -> tuple[str, FileStat | None]:
    """Return a name and its status, which is None for a link.

    The listed folder is named "." and its parent "..", whatever the server calls them.
    """
    fields, name = mlst_fields(line), line.partition(" ")[2]
    kind = fields.get("type", "file").lower()
    name = {"cdir": ".", "pdir": ".."}.get(kind, name)
    if re.match("os.unix=(slink|symlink)", kind):
        return name, None
    bits = fields.get("unix.mode", "")
    mode = int(bits, 8) & 0o777 if re.fullmatch("[0-7]+", bits) else None
    is_file, modified = kind == "file", fields.get("modify", "")
    return name, FileStat(
        size=whole_number(fields.get("size")) if is_file else None,
        is_folder=kind.endswith("dir"),
        is_executable=is_file and bool((mode or 0) & stat.S_IXUSR),
        version=modified and f"{modified} {fields.get('size')} {fields.get('unique')}",
        modified=read_time(modified),
        mode=mode,
        is_stream=not is_file and not kind.endswith("dir"),
        # ProFTPD may give a link's own mode, and then does not say that it can be entered.
        is_link="unix.slink" in fields or (mode == 0o777 and "e" not in fields.get("perm", "e")),
    )


def read_long_line(line: str) -> tuple[str, FileStat | None] | None:
    """Return a name and its status, which is None for a link. Return None for the total line.

    Raise `ValueError` if the line has an unknown form.
    """
    if re.fullmatch(r"total [0-9]+", line):
        return None
    if match := _DOS_LINE.fullmatch(line):
        return match["name"], FileStat(
            size=whole_number(match["size"]), is_folder=not match["size"]
        )
    if not (match := _LONG_LINE.fullmatch(line)):
        raise ValueError(line)
    if match["kind"] == "l":
        # The name itself may contain an arrow. A link's size is the length of its target.
        name, arrow, rest = match["name"][: -int(match["size"]) or None].rpartition(" -> ")
        return name if arrow and not rest else match["name"].partition(" -> ")[0], None
    mode = int("".join("0" if letter in "-ST" else "1" for letter in match["mode"]), 2)
    return match["name"], FileStat(
        size=whole_number(match["size"]) if match["kind"] == "-" else None,
        is_folder=match["kind"] == "d",
        is_executable=match["kind"] == "-" and bool(mode & stat.S_IXUSR),
        mode=mode,
        is_stream=match["kind"] not in "-d",
    )


def read_time(text: str) -> float | None:
    with suppress(ValueError):
        return datetime.strptime(text[:14], "%Y%m%d%H%M%S").replace(tzinfo=UTC).timestamp()
    return None
