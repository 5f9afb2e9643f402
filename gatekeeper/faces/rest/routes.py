"""Routing: finding a request's operation in the OpenAPI description, and validating the request."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl

from jsonschema import Draft202012Validator, validators
from jsonschema.exceptions import ValidationError

from gatekeeper.faces.rest.paths import SPEC
from gram.errors import Code, GramError
from gram.job_json import Json
from rsl.errors import did_you_mean, printable, quoted

_MAX_PARAMETERS = 100
_TYPES_IN_WORDS = {
    "array": "an array",
    "boolean": "true or false",
    "integer": "a whole number",
    "number": "a number",
    "object": "an object",
    "string": "a string",
}


def _match_whole(_: object, pattern: str, value: object, __: Json) -> Iterator[ValidationError]:
    """Check a pattern as JSON Schema does. Python's `$` also matches before a last line end."""
    if isinstance(value, str) and not re.fullmatch(pattern, value):
        yield ValidationError("the value does not match its pattern")


_Validator = validators.extend(Draft202012Validator, {"pattern": _match_whole})  # type: ignore[no-untyped-call]


class NoRoute(GramError):
    """The request's path does not exist, or does not take the request's method."""

    def __init__(self, message: str, allowed: list[str]) -> None:
        super().__init__(Code.UNKNOWN_COMMAND, message)
        self.allowed = allowed  # the methods that the path does have


class _Schema:
    """The JSON schema of a query or a body."""

    def __init__(self, schema: Json, subject: str) -> None:
        self.properties: Json = schema["properties"]
        self._validator, self._subject = _Validator(schema), subject
        self._required = set(schema["required"])
        self._parts = {name: _Validator(part) for name, part in self.properties.items()}
        self._defaults = {
            name: part["default"] for name, part in self.properties.items() if "default" in part
        }

    def checked(self, values: Any) -> Json:
        """Return the values with the defaults added. Raise `GramError` if they are invalid."""
        if not self._is_valid(values):
            self._raise_first_error(values)
        return self._defaults | dict(values)

    def _is_valid(self, values: Any) -> bool:
        """Validate each property by itself, which is several times faster than all at once."""
        return (
            isinstance(values, dict)
            and self._required <= values.keys() <= self._parts.keys()
            and all(self._parts[name].is_valid(value) for name, value in values.items())
        )

    def _raise_first_error(self, values: Any) -> None:
        for name in values if isinstance(values, dict) else ():
            if name not in self.properties:
                hint = did_you_mean(name, self.properties) or "; remove it"
                raise GramError(
                    Code.BAD_MESSAGE, f"{self._subject} cannot have {quoted(name)}{hint}"
                )
        if error := next(self._validator.iter_errors(values), None):  # There may be millions.
            place = ".".join(map(str, error.absolute_path)) or self._subject
            raise GramError(Code.BAD_MESSAGE, printable(f"{place}: {_message_for(error)}"))


def _message_for(error: ValidationError) -> str:
    match error.validator, error.validator_value, error.schema:
        case "maxItems", limit, _:
            return f"give at most {limit}"
        case "maxLength", limit, _:
            return f"give at most {limit} characters"
        case "type", str(name), _:
            return f"give {_TYPES_IN_WORDS[name]}"
        case "enum", list(choices), _:
            return f"give one of {', '.join(map(str, choices))}"
        case "pattern", _, {"title": title}:
            return f"give {title}" if error.instance else f"it is empty; give {title}"
    return error.message[-300:]


@dataclass(frozen=True)
class Route:
    """An operation of the API. Its `name` is the operation id."""

    name: str
    parameters: _Schema
    body: _Schema | None

    def arguments(self, in_path: dict[str, str], query: str) -> Json:
        """Return the validated parameters from the path and the query."""
        if not query:
            return self.parameters.checked(in_path)
        try:
            pairs = parse_qsl(query, True, errors="surrogateescape", max_num_fields=_MAX_PARAMETERS)
        except ValueError:
            raise GramError(Code.BAD_MESSAGE, "the query has too many parameters") from None
        values: Json = {}
        for name, text in pairs:
            kind = self.parameters.properties.get(name, {}).get("type")
            values[name] = (
                [*values.get(name, []), text] if kind == "array" else _converted(kind, text)
            )
        return self.parameters.checked(_check_texts(values | in_path))

    def fields(self, data: bytes) -> Json:
        """Return the validated fields of a JSON body."""
        if not self.body:
            return {}
        try:
            values = json.loads(data.strip() or b"{}")
        except (ValueError, RecursionError) as error:
            raise GramError(Code.BAD_MESSAGE, f"the body is not JSON ({error})") from None
        return _check_texts(self.body.checked(values))


def _converted(kind: str | None, text: str) -> object:
    """Convert a query value to its schema's type. An invalid one is left for the validator."""
    if kind == "boolean":
        return {"true": True, "1": True, "false": False, "0": False}.get(text.lower(), text)
    if kind in ("integer", "number") and re.fullmatch(r"-?[0-9]{1,20}", text):
        return int(text)
    if kind == "number" and re.fullmatch(r"[0-9.e+-]{1,40}", text):
        with suppress(ValueError):
            return float(text)
    return text


def _check_texts(values: Json) -> Json:
    """Refuse a NUL or a lone surrogate, which neither a file name nor the store can hold."""
    text = json.dumps(values, ensure_ascii=False)
    if re.search(r"(?<!\\)(\\\\)*\\u0000|[\ud800-\udc7f\udd00-\udfff]", text):
        raise GramError(Code.BAD_MESSAGE, "a value has a NUL or invalid Unicode; remove it")
    return values


def _route(item: Json, operation: Json) -> Route:
    declared = [*item.get("parameters", []), *operation["parameters"]]
    parameters = {
        "properties": {entry["name"]: entry["schema"] for entry in declared},
        "required": [entry["name"] for entry in declared if entry["required"]],
    }
    body = operation.get("requestBody", {}).get("content", {}).get("application/json")
    body_schema = _Schema(body["schema"], "the body") if body else None
    return Route(operation["operationId"], _Schema(parameters, "the query"), body_schema)


_ROUTES = {
    re.compile(re.sub(r"\\\{(\w+)\\\}", r"(?P<\1>[^/]+)", re.escape(path)) + "/?"): {
        method.upper(): _route(item, operation)
        for method, operation in item.items()
        if method != "parameters"
    }
    for path, item in SPEC["paths"].items()
}


def find_route(method: str, path: str) -> tuple[Route, dict[str, str]]:
    """Return a request's route, and the parameters in its path. Raises `NoRoute`."""
    for pattern, routes in _ROUTES.items():
        if match := pattern.fullmatch(path):
            if method not in routes:
                raise NoRoute(f"{quoted(path)} takes {' and '.join(routes)}", list(routes))
            return routes[method], match.groupdict()
    raise NoRoute(f"there is no route {quoted(path)}; /v1/openapi.json lists them", [])
