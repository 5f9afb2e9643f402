"""The translation of GT4's XML job descriptions into RSL."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple, NoReturn
from xml.parsers import expat

from gram.contacts import DEFAULT_SERVICE, HOST, host_and_port
from gram.locations import decode_path, is_url
from gram.states import Hold
from gram.substitutions import GASS_URL, SCRATCH, placeholder_variables
from rsl.errors import RslError, did_you_mean, quoted, too_long_message
from rsl.tree import (
    Boolean,
    Concatenation,
    Literal,
    Relation,
    Request,
    Text,
    Value,
    Variable,
    assignment,
    canonical,
    sequence,
    walk,
)

_SIMPLE_ELEMENTS = {
    **{name: name for name in ("executable", "directory", "stdin", "stdout", "stderr", "count")},
    "project": "project",
    "queue": "queue",
    "hostCount": "host_count",
    "jobType": "job_type",
    "maxTime": "max_time",
    "maxWallTime": "max_wall_time",
    "maxCpuTime": "max_cpu_time",
    "maxMemory": "max_memory",
    "minMemory": "min_memory",
    "localUserId": "username",
}
# These are ignored, because the job's own proxy is used for all of them.
_CREDENTIALS = ("jobCredentialEndpoint", "stagingCredentialEndpoint", "transferCredentialEndpoint")
_JOB_ELEMENTS = (
    *(*_SIMPLE_ELEMENTS, "argument", "environment", "libraryPath", "holdState", "factoryEndpoint"),
    *("fileStageIn", "fileStageOut", "fileCleanUp", "extensions", *_CREDENTIALS),
)
_IGNORED_OPTIONS = ("allOrNone", "maxAttempts", "rftOptions", "deleteOptions", *_CREDENTIALS)
_HOLDS = {
    "stagein": Hold.STAGE_IN,
    "pending": Hold.START,
    "stageout": Hold.STAGE_OUT,
    "cleanup": Hold.CLEAN_UP,
}
_VARIABLES = {
    **{name: name for name in (*placeholder_variables(), GASS_URL) if name.startswith("GLOBUS")},
    "GLOBUS_USER_HOME": "HOME",
    "GLOBUS_USER_NAME": "LOGNAME",
    "GLOBUS_SCRATCH_DIR": SCRATCH,
    "GLOBUS_JOB_ID": "GLOBUS_GRAM_JOB_ID",
}
_FILE_URL = r"(?is)^file:/+(\$\{GLOBUS_(?:USER_HOME|SCRATCH_DIR))?"
_CONTAINER_PORT = "8443"  # GT4's default port, on which no gatekeeper listens


class Gt4Request(NamedTuple):
    request: Request
    contact: str  # from the factoryEndpoint of a single job, or empty


@dataclass
class _Element:
    """An XML element, with its text in pieces and its offset for error messages."""

    name: str
    offset: int
    pieces: list[str] = field(default_factory=list)
    children: list["_Element"] = field(default_factory=list)

    def refuse(self, problem: str) -> NoReturn:
        raise RslError(f"<{quoted(self.name)[1:-1]}> {problem}", self.offset)

    def parts(self, *known: str) -> defaultdict[str, list["_Element"]]:
        """Return the children, grouped by their name as `known` spells it. Refuse any others."""
        spellings, children = {canonical(name): name for name in known}, defaultdict(list)
        if stray := "".join(self.pieces).strip():
            self.refuse(f"holds the text {quoted(stray)}; put it into an element, or remove it")
        for child in self.children:
            if canonical(child.name) not in spellings:
                hint = did_you_mean(child.name, known) or "; remove it"
                child.refuse(f"is not supported in <{self.name}>{hint}")
            children[spellings[canonical(child.name)]].append(child)
        return children

    def only(self, name: str, *others: str) -> "_Element":
        """Return the one child called `name`. Other children must have a name in `others`."""
        children = self.parts(name, *others)[name]
        if len(children) != 1:
            self.refuse(f"takes one <{name}>")
        return children[0]

    def text(self, *, keep_spaces: bool = False) -> str:
        for child in self.children:
            child.refuse(f"is not allowed in <{self.name}>, which takes text; write < as &lt;")
        text = "".join(self.pieces)
        is_laid_out = "\n" in text[: len(text) - len(text.lstrip())]
        return text if keep_spaces and not is_laid_out else text.strip()

    def value(self, text: str | None = None) -> Text:
        """Return the text with `${GLOBUS...}` as RSL variables. Other names are left to a shell."""
        parts: list[Literal | Variable] = []
        pieces = re.split(r"(?i)\$\{(GLOBUS\w*)\}", self.text() if text is None else text)
        for index, piece in enumerate(pieces):
            if index % 2 == 0:
                parts += [Literal(piece)] if piece else []
            elif piece.upper() in _VARIABLES:
                parts.append(Variable(Literal(_VARIABLES[piece.upper()])))
            else:
                hint = did_you_mean(piece, _VARIABLES) or "; remove it"
                self.refuse(f"has the unknown variable {quoted(piece)}{hint}")
        return Concatenation(tuple(parts)) if len(parts) > 1 else parts[0] if parts else Literal("")


def read(text: str, max_length: int, max_depth: int) -> Gt4Request:
    """Translate a `<job>` or a `<multiJob>`, or raise `RslError`."""
    if len(text) > max_length:
        raise RslError(too_long_message(max_length))
    root = _parse_xml(text, max_depth)
    if canonical(root.name) == "job":
        relations, contact = _job(root.parts(*_JOB_ELEMENTS))
        return Gt4Request(Boolean("&", relations, offset=root.offset), contact)
    if canonical(root.name) != "multijob":
        root.refuse("is not a job description; start with <job> or <multiJob>")
    parts = root.parts(*_JOB_ELEMENTS, "job")
    if not parts["job"]:
        root.refuse("has no <job>; add one")
    subjobs = []
    for element in parts["job"]:
        relations, contact = _job(element.parts(*_JOB_ELEMENTS))
        place = [assignment("resource_manager_contact", contact)] if contact else []
        subjobs.append(Boolean("&", (*place, *relations), offset=element.offset))
    shared = (*_job(parts)[0], assignment("subjob_start_type", "no-barrier"))
    return Gt4Request(Boolean("&", (*shared, Boolean("+", tuple(subjobs))), offset=root.offset), "")


def _job(parts: defaultdict[str, list[_Element]]) -> tuple[tuple[Relation, ...], str]:
    """Return the relations and the contact that the children of a `<job>` give."""
    for name in (*_SIMPLE_ELEMENTS, "holdState", "factoryEndpoint"):
        for repeated in parts[name][1:]:
            repeated.refuse("is given twice; remove one")
    relations = [
        _relation(_SIMPLE_ELEMENTS[name], parts[name], [parts[name][0].value()])
        for name in _SIMPLE_ELEMENTS
        if parts[name] and parts[name][0].text()
    ]
    lists: dict[tuple[str, str], list[Value]] = {
        ("arguments", "argument"): [
            element.value(element.text(keep_spaces=True)) for element in parts["argument"]
        ],
        ("environment", "environment"): list(map(_variable, parts["environment"])),
        ("library_path", "libraryPath"): [element.value() for element in parts["libraryPath"]],
        ("hold_state", "holdState"): list(map(_hold, parts["holdState"])),
        ("file_stage_in", "fileStageIn"): [
            sequence(_url(source), _path(destination))
            for source, destination in _transfers(parts["fileStageIn"])
        ],
        ("file_stage_out", "fileStageOut"): [
            sequence(_path(source), _url(destination))
            for source, destination in _transfers(parts["fileStageOut"])
        ],
        ("file_clean_up", "fileCleanUp"): [
            _path(deletion.only("file", *_IGNORED_OPTIONS))
            for element in parts["fileCleanUp"]
            for deletion in element.parts("deletion", *_IGNORED_OPTIONS)["deletion"]
        ],
    }
    relations += [
        _relation(name, parts[tag], values) for (name, tag), values in lists.items() if values
    ]
    for extension in (child for element in parts["extensions"] for child in element.children):
        if extension.children:
            extension.refuse("is not supported; an extension holds one attribute's value")
        # As in GT4, an extension is an attribute that the site defines.
        relations.append(_relation(extension.name, [extension], [extension.value()]))
    if Variable(Literal(SCRATCH)) in walk(Boolean("&", tuple(relations))):
        relations.append(assignment("scratch_dir", "."))
    return tuple(relations), "".join(map(_contact, parts["factoryEndpoint"]))


def _relation(name: str, elements: list[_Element], values: list[Value]) -> Relation:
    return replace(assignment(name, *values), offset=elements[0].offset)


def _variable(element: _Element) -> Value:
    value = element.only("value", "name")
    return sequence(element.only("name", "value").text(), value.value(value.text(keep_spaces=True)))


def _hold(element: _Element) -> Value:
    if not (step := _HOLDS.get(canonical(element.text()))):
        element.refuse("takes StageIn, Pending, StageOut or CleanUp")
    return Literal(step.word)


def _transfers(elements: list[_Element]) -> Iterator[tuple[_Element, _Element]]:
    for element in elements:
        for transfer in element.parts("transfer", *_IGNORED_OPTIONS)["transfer"]:
            source = transfer.only("sourceUrl", "destinationUrl", *_IGNORED_OPTIONS)
            yield source, transfer.only("destinationUrl", "sourceUrl", *_IGNORED_OPTIONS)


def _url(element: _Element) -> Text:
    text = re.sub(_FILE_URL, lambda match: f"file://{match[1] or '/'}", element.text())
    return element.value(text)


def _path(element: _Element) -> Text:
    if match := re.fullmatch(f"{_FILE_URL}(.*)", element.text()):
        return element.value((match[1] or "/") + decode_path(match[2]))
    if is_url(element.text()):
        element.refuse("is a file at the site; write it as file:///path")
    return element.value()


def _contact(endpoint: _Element) -> str:
    address = endpoint.only("Address", "ReferenceProperties", "ReferenceParameters")
    match = re.match(rf"(?i)(?:https?://)?{HOST}(?::(?P<port>\d{{1,5}}))?(/|$)", address.text())
    if not match:
        address.refuse("takes a URL, as in https://host/wsrf/services/ManagedJobFactoryService")
    host, port = (match["host"] or match["ipv6"]).lower(), match["port"] or _CONTAINER_PORT
    place = host_and_port(host, int(port)).removesuffix(f":{_CONTAINER_PORT}")
    kinds = [
        element.only("ResourceID").text().lower()
        for element in endpoint.children
        if element is not address
    ]
    return f"{place}/{DEFAULT_SERVICE}-{kinds[0]}" if kinds else place


def _parse_xml(text: str, max_depth: int) -> _Element:
    """Return the root element. A DOCTYPE is refused, so no entity can be expanded or fetched."""
    body = re.sub(r"(?i)^\ufeff?\s*(<\?xml\b[^>]*>)?", "", text)
    start = len(text) - len(body)
    # Lines are counted as expat counts them. Text from the network may have any line ends.
    line_starts = [start, *(start + match.end() for match in re.finditer(r"\r\n?|\n", body))]
    parser, open_elements = expat.ParserCreate("UTF-8"), [_Element("", 0)]

    def offset() -> int:
        return line_starts[parser.CurrentLineNumber - 1] + parser.CurrentColumnNumber

    def begin(name: str, _attributes: object) -> None:
        element = _Element(name.rpartition(":")[2], offset())
        open_elements[-1].children.append(element)
        open_elements.append(element)
        if len(open_elements) > max_depth:
            element.refuse(f"nests deeper than {max_depth}; flatten the description")

    def refuse_doctype(*_: object) -> None:
        raise RslError(
            "a job description has no DOCTYPE and no entities; remove the DOCTYPE", offset()
        )

    parser.StartElementHandler, parser.StartDoctypeDeclHandler = begin, refuse_doctype
    parser.EndElementHandler = lambda _: open_elements.pop()
    parser.CharacterDataHandler = lambda piece: open_elements[-1].pieces.append(piece)
    try:
        parser.Parse(body.encode(), True)
    except expat.ExpatError as error:
        hint = "close each element, and write & as &amp; and < as &lt;"
        raise RslError(
            f"the XML is malformed ({expat.ErrorString(error.code)}); {hint}", offset()
        ) from None
    except UnicodeEncodeError as error:
        raise RslError("the XML is not UTF-8 text; save it as UTF-8", start + error.start) from None
    return open_elements[0].children[0]
