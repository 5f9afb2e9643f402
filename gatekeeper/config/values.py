"""Checks for the kinds of value in gramway.toml.

Each returns the value, or raises `ValueError` with a message that follows the setting's name.
"""

import ipaddress
import re
import subprocess
from collections.abc import Sequence
from contextlib import suppress

from gram.contacts import HOST
from gsi.listener import port_range
from rsl.errors import is_plain_text


def text(value: object) -> str:
    if not isinstance(value, str) or not value.strip() or not is_plain_text(value):
        raise ValueError('takes a line of text in quotes, "like this"')
    return value.strip()


def host(value: object) -> str:
    name = text(value)
    if not re.fullmatch(HOST, f"[{name}]" if ":" in name else name):
        raise ValueError("takes a host's name or address, with no port")
    return name


def address(value: object) -> str:
    with suppress(ValueError):
        return str(ipaddress.ip_address(text(value).lower().replace("localhost", "127.0.0.1")))
    raise ValueError('takes an IP address in quotes, such as "0.0.0.0" for all')


def ports(value: object) -> range:
    with suppress(ValueError):
        return port_range(text(value))
    raise ValueError('takes the lowest and highest port, as in "40000,40100"')


def port_list(value: object) -> tuple[int, ...]:
    with suppress(ValueError):
        return tuple(integer(1, 65535, port) for port in _as_list(value))
    raise ValueError("takes a list of ports, as in [443, 2811]")


def _as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def non_negative(value: object) -> float:
    with suppress(ValueError):
        if 0 <= (number := float(str(value))) < 1e9:
            return number
    raise ValueError("takes a number that is 0 or more, with no unit")


def positive(value: object) -> float:
    number = non_negative(value)
    if not number:
        raise ValueError("takes a number above 0")
    return number


def integer(lowest: int, highest: int, value: object) -> int:
    text = str(value).strip()
    if re.fullmatch("[0-9]{1,12}", text) and lowest <= int(text) <= highest:
        return int(text)
    raise ValueError(f"takes a number from {lowest} to {highest}")


def flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError("takes true or false, with no quotes")
    return value


def texts(value: object) -> tuple[str, ...]:
    with suppress(ValueError):
        return tuple(map(text, _as_list(value)))
    raise ValueError('takes a list of lines in quotes, as in ["one", "two"]')


def shell_code(value: object) -> str:
    """Check the syntax of shell code, without running it."""
    if not isinstance(value, str) or "\0" in value:
        raise ValueError("takes shell code in quotes, or in ''' if it has several lines")
    parsed = subprocess.run(["/bin/sh", "-n"], input=value.encode(), capture_output=True)
    if parsed.returncode:
        raise ValueError(f"is not valid sh ({parsed.stderr.decode(errors='replace').strip()})")
    return value.strip()


def attribute_values(value: object) -> list[str]:
    """Return a default's values as RSL writes them, with "yes" and "no" for true and false."""
    values = _as_list(value)
    if not values or not all(isinstance(item, str | int | float) for item in values):
        raise ValueError("takes a text, a number or a list of those")
    return ["yes" if item is True else "no" if item is False else str(item) for item in values]


def fact(value: object) -> str | float | list[str]:
    if isinstance(value, int | float) and abs(value) < 1e15:
        return value
    with suppress(ValueError):
        return list(map(text, value)) if isinstance(value, list) else text(value)
    raise ValueError("takes a text, a number, true or false, or a list of texts")


def one_of(choices: Sequence[str], value: object) -> str:
    choice = text(value).lower()
    if choice not in choices:
        raise ValueError(f"takes one of {', '.join(choices)}")
    return choice
