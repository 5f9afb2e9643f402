"""The user's settings file, which has a default site and the settings of each site."""

import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from gram.errors import Code, GramError
from rsl.errors import RslError, did_you_mean, is_plain_text, quoted
from rsl.source import SourceText

FORMAT = 1
MAX_BYTES = 1 << 20
SITE_VARIABLE = "GRAMWAY_SITE"
LOGIN_METHODS = ("", "proxy", "token")


class SiteSettings(NamedTuple):
    """One `[sites."NAME"]` section. All but `flags` and `login` are for SSH sites."""

    flags: tuple[str, ...] = ()
    scratch: str = ""
    idle_minutes: float = 5
    login_minutes: float = 240
    login: str = ""


class UserSettings(NamedTuple):
    site: str = ""
    sites: Mapping[str, SiteSettings] = {}  # by the name or contact, as it was written


def settings_path() -> Path:
    base = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return Path(base, "gramway", "settings.toml")


def default_site() -> str:
    """Return the site of $GRAMWAY_SITE, or else that of the settings file, or else ""."""
    return os.environ.get(SITE_VARIABLE) or user_settings().site


def user_settings() -> UserSettings:
    """Read the settings file, which need not exist. Raises `GramError`."""
    if not os.path.exists(path := settings_path()):
        return UserSettings()
    import tomllib  # It is slow to import, and most users have no such file.

    try:
        table = tomllib.loads(SourceText.read(str(path), MAX_BYTES).text)
    except RslError as error:
        raise GramError(Code.IO, str(error)) from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        refuse(f'it is not valid TOML ({error}); write each setting as name = "text"')
    values = _known_keys(table, ("format", *UserSettings._fields), "the top of the file")
    if str(values.get("format", FORMAT)) != str(FORMAT):
        refuse(f"this gramway reads only format {FORMAT}; upgrade gramway")
    if not isinstance(sections := values.get("sites", {}), dict):
        refuse('sites takes sections, as in [sites."ssh://hpc"]')
    sites = {name.strip(): _site_settings(name, section) for name, section in sections.items()}
    return UserSettings(_text(values, "site"), sites)


def refuse(problem: str) -> NoReturn:
    raise GramError(Code.IO, f"{settings_path()}: {problem}")


def _site_settings(name: str, section: object) -> SiteSettings:
    values = _known_keys(section, SiteSettings._fields, f"the section of {quoted(name)}")
    try:
        flags = tuple(shlex.split(re.sub(r"\s", " ", _text(values, "flags"))))
    except ValueError:
        refuse(f"the flags of {quoted(name)} have an unclosed quote; close it")
    minutes = {key: value for key, value in values.items() if key.endswith("minutes")}
    for key, value in minutes.items():
        if type(value) not in (int, float) or not 0 < value < 1e7:
            refuse(f"{key} takes a number above 0, with no quotes")
    if (login := _text(values, "login").lower()) not in LOGIN_METHODS:
        refuse('login takes "proxy" or "token"')
    return SiteSettings(flags, _text(values, "scratch"), **minutes, login=login)


def _known_keys(table: object, known: tuple[str, ...], place: str) -> dict[str, Any]:
    if not isinstance(table, dict):
        refuse(f'{place} must be a table; start it as in [sites."ssh://hpc"]')
    values = {key.strip().lower().replace("-", "_"): value for key, value in table.items()}
    for key in values.keys() - known:
        hint = did_you_mean(key, known) or f"; it takes {', '.join(known)}"
        refuse(f"{place} has the unknown setting {quoted(key)}{hint}")
    return values


def _text(values: dict[str, Any], key: str) -> str:
    value = values.get(key, "")
    if not isinstance(value, str) or not is_plain_text("".join(value.split())):
        refuse(f'{key} takes a text in quotes, "like this"')
    return value.strip()
