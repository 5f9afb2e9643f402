"""GT4's XML job descriptions, as RSL."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple, NoReturn
from xml.parsers import expat

from gram.contacts import DEFAULT_SERVICE, HOST, host_and_port
from gram.locations import decode_path, is_url
from gram.states import Hold
from gram.substitutions import GASS_URL, SCRATCH, stand_ins
from rsl.errors import RslError, did_you_mean, quoted, size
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

_PLAIN = {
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
# The job's own proxy does for all of these.
_CREDENTIALS = ("jobCredentialEndpoint", "stagingCredentialEndpoint", "transferCredentialEndpoint")
_OF_A_JOB = (
    *(*_PLAIN, "argument", "environment", "libraryPath", "holdState", "factoryEndpoint"),
    *("fileStageIn", "fileStageOut", "fileCleanUp", "extensions", *_CREDENTIALS),
)
_TUNING = ("allOrNone", "maxAttempts", "rftOptions", "deleteOptions", *_CREDENTIALS)
_HOLDS = {
    "stagein": Hold.STAGE_IN,
    "pending": Hold.START,
    "stageout": Hold.STAGE_OUT,
    "cleanup": Hold.CLEAN_UP,
}
_VARIABLES = {
    **{name: name for name in (*stand_ins(), GASS_URL) if name.startswith("GLOBUS")},
    "GLOBUS_USER_HOME": "HOME",
    "GLOBUS_USER_NAME": "LOGNAME",
    "GLOBUS_SCRATCH_DIR": SCRATCH,
    "GLOBUS_JOB_ID": "GLOBUS_GRAM_JOB_ID",
}
_CONTAINER_PORT = "8443"  # GT4's own, at which no gatekeeper listens


class Description(NamedTuple):
    request: Request
    contact: str  # of a single job's factoryEndpoint, if it has one


@dataclass
class _Element:
    name: str
    offset: int
    pieces: list[str] = field(default_factory=list)
    children: list["_Element"] = field(default_factory=list)

    def refuse(self, complaint: str) -> NoReturn:
        raise RslError(f"<{quoted(self.name)[1:-1]}> {complaint}", self.offset)

    def parts(self, *known: str) -> defaultdict[str, list["_Element"]]:
        """By our spelling of their names."""
        spelt, found = {canonical(each): each for each in known}, defaultdict(list)
        if stray := "".join(self.pieces).strip():
            self.refuse(f"holds the text {quoted(stray)}; put it into an element, or remove it")
        for child in self.children:
            if canonical(child.name) not in spelt:
                cure = did_you_mean(child.name, known) or "; remove it"
                child.refuse(f"cannot be honoured in <{self.name}>{cure}")
            found[spelt[canonical(child.name)]].append(child)
        return found

    def only(self, name: str, *others: str) -> "_Element":
        if len(found := self.parts(name, *others)[name]) != 1:
            self.refuse(f"takes one <{name}>")
        return found[0]

    def text(self, *, keeps_blanks: bool = False) -> str:
        for child in self.children:
            child.refuse(f"has no place in <{self.name}>, which takes text; write < as &lt;")
        text = "".join(self.pieces)
        is_laid_out = "\n" in text[: len(text) - len(text.lstrip())]
        return text if keeps_blanks and not is_laid_out else text.strip()

    def value(self, text: str | None = None) -> Text:
        """Other `${names}` are left for a shell."""
        parts: list[Literal | Variable] = []
        for index, piece in enumerate(
            re.split(r"(?i)\$\{(GLOBUS\w*)\}", self.text() if text is None else text)
        ):
            if index % 2 and piece.upper() not in _VARIABLES:
                cure = did_you_mean(piece, _VARIABLES) or "; remove it"
                self.refuse(f"has the unknown variable {quoted(piece)}{cure}")
            parts += [
                Variable(Literal(_VARIABLES[piece.upper()])) if index % 2 else Literal(piece)
            ] * bool(piece)
        return Concatenation(tuple(parts)) if len(parts) > 1 else parts[0] if parts else Literal("")


def read(text: str, max_length: int, max_depth: int) -> Description:
    """Raises `RslError`."""
    if len(text) > max_length:
        raise RslError(
            f"the request is longer than {size(max_length)}; stage bulky input as a file"
        )
    root = _tree(text, max_depth)
    if canonical(root.name) == "job":
        relations, contact = _job(root.parts(*_OF_A_JOB))
        return Description(Boolean("&", relations, offset=root.offset), contact)
    if canonical(root.name) != "multijob":
        root.refuse("is no job description; start with <job> or <multiJob>")
    parts = root.parts(*_OF_A_JOB, "job")
    if not parts["job"]:
        root.refuse("has no <job>; add one")
    subjobs = []
    for element in parts["job"]:
        relations, contact = _job(element.parts(*_OF_A_JOB))
        place = [assignment("resource_manager_contact", contact)] * bool(contact)
        subjobs.append(Boolean("&", (*place, *relations), offset=element.offset))
    shared = (*_job(parts)[0], assignment("subjob_start_type", "no-barrier"))
    return Description(
        Boolean("&", (*shared, Boolean("+", tuple(subjobs))), offset=root.offset), ""
    )


def _job(parts: defaultdict[str, list[_Element]]) -> tuple[tuple[Relation, ...], str]:
    for name in (*_PLAIN, "holdState", "factoryEndpoint"):
        for second in parts[name][1:]:
            second.refuse("is given twice; remove one")
    found = [
        _relation(_PLAIN[name], parts[name], [parts[name][0].value()])
        for name in _PLAIN
        if parts[name] and parts[name][0].text()
    ]
    lists: dict[tuple[str, str], list[Value]] = {
        ("arguments", "argument"): [
            each.value(each.text(keeps_blanks=True)) for each in parts["argument"]
        ],
        ("environment", "environment"): list(map(_variable, parts["environment"])),
        ("library_path", "libraryPath"): [each.value() for each in parts["libraryPath"]],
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
            _path(deletion.only("file", *_TUNING))
            for each in parts["fileCleanUp"]
            for deletion in each.parts("deletion", *_TUNING)["deletion"]
        ],
    }
    found += [
        _relation(name, parts[tag], values) for (name, tag), values in lists.items() if values
    ]
    for each in (child for element in parts["extensions"] for child in element.children):
        if each.children:
            each.refuse("cannot be honoured; an extension holds one attribute's value")
        found.append(_relation(each.name, [each], [each.value()]))  # as in GT4, a site's own
    if Variable(Literal(SCRATCH)) in walk(Boolean("&", tuple(found))):
        found.append(assignment("scratch_dir", "."))
    return tuple(found), "".join(map(_contact, parts["factoryEndpoint"]))


def _relation(name: str, elements: list[_Element], values: list[Value]) -> Relation:
    return replace(assignment(name, *values), offset=elements[0].offset)


def _variable(element: _Element) -> Value:
    value = element.only("value", "name")
    return sequence(
        element.only("name", "value").text(), value.value(value.text(keeps_blanks=True))
    )


def _hold(element: _Element) -> Value:
    if not (step := _HOLDS.get(canonical(element.text()))):
        element.refuse("takes StageIn, Pending, StageOut or CleanUp")
    return Literal(step.word)


def _transfers(elements: list[_Element]) -> Iterator[tuple[_Element, _Element]]:
    for transfer in (
        each for element in elements for each in element.parts("transfer", *_TUNING)["transfer"]
    ):
        source = transfer.only("sourceUrl", "destinationUrl", *_TUNING)
        yield source, transfer.only("destinationUrl", "sourceUrl", *_TUNING)


def _url(element: _Element) -> Text:
    return element.value(
        re.sub(
            r"(?i)^file:/+(\$\{GLOBUS_(?:USER_HOME|SCRATCH_DIR))?",
            lambda found: f"file://{found[1] or '/'}",
            element.text(),
        )
    )


def _path(element: _Element) -> Text:
    if found := re.fullmatch(
        r"(?is)file:/+(\$\{GLOBUS_(?:USER_HOME|SCRATCH_DIR))?(.*)", text := element.text()
    ):
        return element.value((found[1] or "/") + decode_path(found[2]))
    if is_url(text):
        element.refuse("is a file at the site; write it as file:///path")
    return element.value()


def _contact(endpoint: _Element) -> str:
    references = "ReferenceProperties", "ReferenceParameters"
    address = endpoint.only("Address", *references)
    if not (
        found := re.match(
            rf"(?i)(?:https?://)?{HOST}(?::(?P<port>\d{{1,5}}))?(/|$)", address.text()
        )
    ):
        address.refuse("takes a URL, as in https://host/wsrf/services/ManagedJobFactoryService")
    host, port = (found["host"] or found["ipv6"]).lower(), found["port"] or _CONTAINER_PORT
    place = host_and_port(host, int(port)).removesuffix(f":{_CONTAINER_PORT}")
    kinds = [
        each.only("ResourceID").text().lower() for each in endpoint.children if each is not address
    ]
    return f"{place}/{DEFAULT_SERVICE}-{kinds[0]}" if kinds else place


def _tree(text: str, max_depth: int) -> _Element:
    """With no DOCTYPE there can be no entity to expand or to fetch."""
    start = len(text) - len(body := re.sub(r"(?i)^[\s\ufeff]*(<\?xml\b[^>]*>)?", "", text))
    is_latin = bool(
        re.search(r"(?i)8859-1|latin|1252", text[:start]) and re.search("[\udc80-\udcff]", body)
    )
    line_starts = [start, *(start + found.end() for found in re.finditer(r"\r\n?|\n", body))]
    parser, open_elements = (
        expat.ParserCreate("ISO-8859-1" if is_latin else "UTF-8"),
        [_Element("", 0)],
    )

    def here() -> int:
        return line_starts[parser.CurrentLineNumber - 1] + parser.CurrentColumnNumber

    def begin(name: str, _attributes: object) -> None:
        open_elements[-1].children.append(element := _Element(name.rpartition(":")[2], here()))
        open_elements.append(element)
        if len(open_elements) > max_depth:
            element.refuse(f"nests deeper than {max_depth}; flatten the description")

    def refuse_doctype(*_: object) -> None:
        raise RslError("a job description has no DOCTYPE and no entities; remove it", here())

    parser.StartElementHandler, parser.StartDoctypeDeclHandler = begin, refuse_doctype
    parser.EndElementHandler = lambda _: open_elements.pop()
    parser.CharacterDataHandler = lambda piece: open_elements[-1].pieces.append(piece)
    try:
        parser.Parse(body.encode(errors="surrogateescape"), True)
    except expat.ExpatError as error:
        cure = "close each element, write & as &amp; and < as &lt;, and save it as UTF-8"
        raise RslError(
            f"the XML is malformed ({expat.ErrorString(error.code)}); {cure}", here()
        ) from None
    except UnicodeError:
        raise RslError("the XML holds half a character; save it as UTF-8") from None
    return open_elements[0].children[0]
