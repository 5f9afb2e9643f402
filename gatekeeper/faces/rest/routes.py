"""Finding a request's operation in the OpenAPI description, and holding the request to it."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl

from jsonschema import Draft202012Validator
from jsonschema.exceptions import ValidationError

from gatekeeper.faces.rest.spec import SPEC
from gram.errors import Code, GramError
from gram.job_json import Json
from rsl.errors import did_you_mean, printable, quoted

_MAX_PARAMETERS = 100


class NoRoute(GramError):
    def __init__(self, message: str, allowed: list[str]) -> None:
        super().__init__(Code.UNKNOWN_COMMAND, message)
        self.allowed = allowed  # the methods that the path does have


class _Schema:
    def __init__(self, schema: Json, what: str) -> None:
        self.properties: Json = schema["properties"]
        self._validator, self._what = Draft202012Validator(schema), what
        self._required = set(schema["required"])
        self._parts = {name: Draft202012Validator(each) for name, each in self.properties.items()}
        self._defaults = {
            name: each["default"] for name, each in self.properties.items() if "default" in each
        }

    def checked(self, values: Any) -> Json:
        """With its defaults."""
        if not self._fits(values):
            self._explain(values)
        return self._defaults | dict(values)

    def _fits(self, values: Any) -> bool:
        """Part by part is several times as quick as the whole."""
        is_shaped = (
            isinstance(values, dict) and self._required <= values.keys() <= self._parts.keys()
        )
        return is_shaped and all(self._parts[name].is_valid(each) for name, each in values.items())

    def _explain(self, values: Any) -> None:
        for name in values if isinstance(values, dict) else ():
            if name not in self.properties:
                cure = did_you_mean(name, self.properties) or "; remove it"
                raise GramError(Code.BAD_MESSAGE, f"{self._what} cannot have {quoted(name)}{cure}")
        if error := next(self._validator.iter_errors(values), None):  # there may be millions
            place = ".".join(map(str, error.absolute_path)) or self._what
            raise GramError(Code.BAD_MESSAGE, printable(f"{place}: {_complaint(error)}"))


def _complaint(error: ValidationError) -> str:
    if error.validator == "maxItems":
        return f"give at most {error.validator_value}"
    if isinstance(error.schema, dict) and "title" in error.schema:
        return f"give {error.schema['title']}"
    return error.message[-300:]


@dataclass(frozen=True)
class Route:
    name: str
    parameters: _Schema
    body: _Schema | None

    def arguments(self, in_path: dict[str, str], query: str) -> Json:
        if not query:
            return self.parameters.checked(in_path)
        try:
            pairs = parse_qsl(query, True, errors="surrogateescape", max_num_fields=_MAX_PARAMETERS)
        except ValueError:
            raise GramError(Code.BAD_MESSAGE, "the query has too many parameters") from None
        values: Json = {}
        for name, text in pairs:
            kind = self.parameters.properties.get(name, {}).get("type")
            values[name] = [*values.get(name, []), text] if kind == "array" else _typed(kind, text)
        return self.parameters.checked(_sound(values | in_path))

    def fields(self, data: bytes) -> Json:
        if not self.body:
            return {}
        try:
            values = json.loads(data.strip() or b"{}")
        except (ValueError, RecursionError) as error:
            raise GramError(Code.BAD_MESSAGE, f"the body is not JSON ({error})") from None
        return _sound(self.body.checked(values))


def _typed(kind: str | None, text: str) -> object:
    if kind == "boolean":
        return {"true": True, "1": True, "false": False, "0": False}.get(text.lower(), text)
    if kind in ("integer", "number") and re.fullmatch(r"-?[0-9]{1,20}", text):
        return int(text)
    if kind == "number" and re.fullmatch(r"[0-9.e+-]{1,40}", text):
        with suppress(ValueError):
            return float(text)
    return text


def _sound(values: Json) -> Json:
    """No file's name, and no stored text, can hold these."""
    text = json.dumps(values, ensure_ascii=False)
    if re.search(r"(?<!\\)(\\\\)*\\u0000|[\ud800-\udc7f\udd00-\udfff]", text):
        raise GramError(Code.BAD_MESSAGE, "a text holds a NUL or half a character; remove it")
    return values


def _route(item: Json, operation: Json) -> Route:
    declared = [*item.get("parameters", []), *operation["parameters"]]
    parameters = {
        "properties": {each["name"]: each["schema"] for each in declared},
        "required": [each["name"] for each in declared if each["required"]],
    }
    body = operation.get("requestBody", {}).get("content", {}).get("application/json")
    return Route(
        operation["operationId"],
        _Schema(parameters, "the query"),
        body and _Schema(body["schema"], "the body"),
    )


_ROUTES = {
    re.compile(re.sub(r"\\\{(\w+)\\\}", r"(?P<\1>[^/]+)", re.escape(path)) + "/?"): {
        method.upper(): _route(item, each)
        for method, each in item.items()
        if method != "parameters"
    }
    for path, item in SPEC["paths"].items()
}


def find_route(method: str, path: str) -> tuple[Route, dict[str, str]]:
    for pattern, routes in _ROUTES.items():
        if found := pattern.fullmatch(path):
            if method not in routes:
                raise NoRoute(f"{quoted(path)} takes {' and '.join(routes)}", list(routes))
            return routes[method], found.groupdict()
    raise NoRoute(f"there is no route {quoted(path)}; /v1/openapi.json lists them", [])
