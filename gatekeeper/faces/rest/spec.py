"""The OpenAPI description of the HTTPS face. Requests are routed and checked by it."""

from duroc import routing
from duroc.request import MAX_SUBJOBS
from gatekeeper.auth.principal import LIMITED_OVER_HTTPS, Right
from gram import VERSION
from gram.contacts import SERVICE_NAME
from gram.job_json import Json
from gram.results import Results
from gram.states import Hold, State
from gram.subjob import HOSTS, MAX_HOSTS_LENGTH

MAX_BATCH = 1000
MAX_PAGE = 1000
MAX_RESULT_NAMES = 100_000
MAX_WAIT_SECONDS = 60

_TEXT: Json = {"type": "string"}
_FLAG: Json = {"type": "boolean"}
_BYTES: Json = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}


def _whole(least: int = 0, most: int = (1 << 53) - 1, **more: object) -> Json:
    return {"type": "integer", "minimum": least, "maximum": most, **more}


def _word(pattern: str, longest: int) -> Json:
    return {"type": "string", "pattern": f"^{pattern}$", "maxLength": longest}


def _or_null(schema: Json) -> Json:
    return {"anyOf": [schema, {"type": "null"}]}


def _ref(name: str) -> Json:
    return {"$ref": f"#/components/schemas/{name}"}


def _list(items: Json, **more: object) -> Json:
    return {"type": "array", **more, "items": items}  # a length is checked before each item is


def _object(*optional: str, is_closed: bool = False, **properties: Json) -> Json:
    """A request is closed, so that a misspelt key is named. An answer may gain keys."""
    required = [name for name in properties if name not in optional]
    schema = {"type": "object", "properties": properties, "required": required}
    return schema | {"additionalProperties": False} if is_closed else schema


def _said(schema: Json, description: str) -> Json:
    return {**schema, "description": description}


_STATE = {"type": "string", "enum": [state.name for state in State]}
_STEP = {"type": "string", "enum": [step.word for step in Hold]}
_KINDS = _list({"enum": Results(sum(Results)).words}, maxItems=len(Results))
_TIME = {"type": "string", "format": "date-time"}
_SERVICE = _word(SERVICE_NAME, 200)
_ACCOUNT = _said(_word(r"[A-Za-z0-9_.$-]+", 200), "By default, the first that you are mapped to")
_CURSOR = _said(_whole(), "Grows with each change of any of the site's jobs")
_PATH = _said({"type": "string", "maxLength": 4000}, "From the job's directory")
_PEM = {"type": "string", "maxLength": 65536}

_SUBMISSION = _object(
    *("service", "account", "submission_id", "proxy"),
    is_closed=True,
    rsl=_TEXT,
    service={**_SERVICE, "default": "jobmanager"},
    account=_ACCOUNT,
    submission_id=_said(_word("[!-~]+", 128), "Repeating it gives the same job."),
    proxy=_said({"enum": ["limited", "full"]}, "By default, the one that you delegated last"),
)
_SCHEMAS = {
    "Problem": _object(
        *("offset", "not_submitted"),
        code=_said(_whole(1, 255), "GRAM's error number"),
        name=_TEXT,
        message=_TEXT,
        offset=_said(_whole(), "The character of the RSL at fault"),
        not_submitted=_said(_FLAG, "The site is sure that it has not stored the job."),
    ),
    "Error": _object(error=_ref("Problem")),
    "Job": _object(
        id=_TEXT,
        job=_said(_TEXT, "Its contact"),
        service=_TEXT,
        name=_said(_TEXT, "Its name, application or program"),
        command=_said(_TEXT, "Its program and arguments, shortened"),
        account=_TEXT,
        state=_STATE,
        exit_code=_or_null(_whole(0, 255)),
        error_code=_or_null(_whole(1, 255)),
        reason=_or_null(_TEXT),
        held_before=_or_null(_STEP),
        scheduler_id=_or_null(_TEXT),
        priority={"type": "integer"},
        usage={"type": "object", "additionalProperties": {"type": "number"}},
        progress={"type": "object", "additionalProperties": _TEXT},
        barrier=_or_null(
            _object(
                hosts=_or_null(_said(_TEXT, "Once all its processes are there, as in `n1*4 n2`")),
                released=_FLAG,
            )
        ),
        subjobs=_list(_object(label=_TEXT, job=_TEXT)),
        staged_in=_or_null(_ref("Moved")),
        staged_out=_or_null(_ref("Moved")),
        results=_object(
            waiting=_said(_KINDS, "What nobody has fetched or read. It does not expire."),
            directory=_or_null(_said(_TEXT, "Its fresh or scratch directory, while that exists")),
            passed_over=_said(_FLAG, "Whether that holds other files, until the job expires"),
            expects_fetch=_said(_FLAG, "Whether `gramway wait` brings its files"),
            unsent=_said(_FLAG, "Whether it has failed, and had files to stage out"),
            cleaned=_said(_FLAG, "Whether its files and output have been deleted"),
            removed=_said(_KINDS, "What the site deleted although it was waiting"),
            removed_at=_or_null(_TIME),
        ),
        stdout_size=_or_null(_whole()),
        stderr_size=_or_null(_whole()),
        failed_transfer=_or_null(_object(kind=_TEXT, source=_TEXT, destination=_TEXT)),
        interactive=_said(_FLAG, "Whether it takes stdin as it runs"),
        two_phase=_FLAG,
        detached=_said(_FLAG, "Whether its output waits for a restart"),
        history=_list(
            _object(
                state=_STATE,
                time=_TIME,
                step=_whole(1),
                notable=_said(_FLAG, "False if there was no work or waiting in it"),
            )
        ),
        cursor=_CURSOR,
    ),
    "Moved": _object(
        bytes=_whole(),
        total_bytes=_said(_whole(), "It grows as sizes are learned."),
        files=_whole(),
        total_files=_whole(),
    ),
    "Cache": _object(
        entries=_list(_object(url=_TEXT, size=_whole(), used=_TIME, jobs=_whole())),
        limit=_said(_whole(0, 1 << 56), "In bytes"),
        removed=_whole(),
    ),
    "Info": _object(
        version=_TEXT,
        services=_list(
            _object(
                name=_TEXT,
                is_default=_said(_FLAG, "It is the one that `jobmanager` means"),
                scheduler=_TEXT,
                measured=_or_null(_said(_TIME, "When its scheduler last answered")),
                trouble=_or_null(_said(_TEXT, "Why it did not answer the last time")),
                closed=_or_null(_said(_TEXT, "Why it takes no jobs")),
                attributes=_list(_TEXT),
                facts={"type": "object"},
                queues=_list(_ref("Queue")),
            )
        ),
        applications=_list(_object(name=_TEXT, service=_TEXT)),
    ),
    "Queue": _object(
        is_closed=False,
        name=_said(_TEXT, "Empty for jobs that name none"),
        is_default=_FLAG,
        **dict.fromkeys(
            ["total_slots", "free_slots", "waiting_jobs", "hosts", "cpus"], _or_null(_whole())
        ),
        memory=_or_null(_said(_whole(), "Megabytes of the largest host")),
        disk=_or_null(_said(_whole(), "Free megabytes where jobs run")),
        arch=_TEXT,
        opsys=_TEXT,
        limits=_said(
            {"type": "object", "additionalProperties": {"type": "number"}}, "By attribute"
        ),
    ),
    "DryRun": _object(dry_run={"const": True}),
}
_JOB = _ref("Job")
_ID: Json = {
    "name": "id",
    "in": "path",
    "required": True,
    "schema": {
        **_word("[0-9]{4,15}", 15),
        "title": "a job's id, or at least 4 of its first digits",
    },
}
_OFFER: Json = {
    "name": "offer",
    "in": "path",
    "required": True,
    "schema": _word("[0-9a-f]{32}", 32),
}
_READING = {
    "offset": _whole(default=0),
    "lines": _said(_whole(), "Start this many lines before the end, whatever `offset` says."),
    "follow": _said({**_FLAG, "default": False}, "Go on until the job has ended."),
}
_STREAM_READING = {
    **_READING,
    "peek": _said({**_FLAG, "default": False}, "The stream does not count as read."),
}
_CACHE = {"account": _ACCOUNT, "folder": {**_PATH, "description": "As in gass_cache"}}
_PIECES = {
    "description": "The bytes. If they are cut short, ask again from where they stopped.",
    "headers": {"Gramway-Offset": {"schema": _whole(), "description": "Where they start"}},
    "content": _BYTES,
}


def _json(schema: Json, description: str = "Done") -> Json:
    return {"description": description, "content": {"application/json": {"schema": schema}}}


def right_for(operation: str) -> Right:
    """Return the right without which a request is refused before its body is read."""
    if operation in ("describe", "status", "wait"):
        return Right.STATUS
    if operation in ("site", "list_jobs", "events", "request"):
        return Right.FOLLOW
    if operation in ("submit", "submit_many", "offer", "delegate"):
        return Right.SUBMIT
    return Right.CANCEL if operation == "cancel" else Right.CONTROL


def _operation(
    name: str,
    summary: str,
    answers: Json | None = None,
    *,
    query: Json | None = None,
    body: Json | None = None,
    takes_bytes: bool = False,
) -> Json:
    operation: Json = {
        "operationId": name,
        "summary": summary,
        "parameters": [
            {"name": key.rstrip("!"), "in": "query", "required": "!" in key, "schema": schema}
            for key, schema in (query or {}).items()
        ],
        "responses": {**(answers or {"200": _json(_JOB)}), "default": _json(_ref("Error"), "No")},
        "x-limited-proxy": right_for(name) in LIMITED_OVER_HTTPS,
    }
    if body:
        content = {"application/json": {"schema": body}}
        operation["requestBody"] = {"required": bool(body["required"]), "content": content}
    return operation | {"requestBody": {"content": _BYTES}} if takes_bytes else operation


def _order(name: str, summary: str, **body: Json) -> Json:
    optional = (key for key, schema in body.items() if "default" in schema)
    schema = _object(*optional, is_closed=True, **body) if body else None
    return {"post": _operation(name, summary, body=schema)}


_ABOUT_A_JOB = {
    "": {
        "get": _operation("status", "A job's status"),
        "delete": _operation("clean", "Cancel it, and delete its files. Its status stays."),
    },
    "/wait": {
        "get": _operation(
            "wait",
            "Its status, once it has ended or changed, or the time is up",
            query={
                "seconds": {
                    "type": "number",
                    "minimum": 0,
                    "maximum": MAX_WAIT_SECONDS,
                    "default": 30,
                },
                "after": _said(_whole(), "Any change since this cursor ends the wait."),
                "progress": _said({**_FLAG, "default": False}, "Watch its progress meanwhile."),
                "notable": _said(
                    {**_FLAG, "default": False}, "Sit out a state with no work in it."
                ),
            },
        )
    },
    "/request": {
        "get": _operation("request", "Its RSL, as it was sent", {"200": _json(_object(rsl=_TEXT))})
    },
    "/cancel": _order("cancel", "End it"),
    "/hold": _order("hold", "Make it wait before a step", before={**_STEP, "default": "start"}),
    "/release": _order("release", "Lift the hold at which it waits, or else the next"),
    "/suspend": _order("suspend", "Stop it for now"),
    "/resume": _order("resume", "Continue it"),
    "/retry": _order("retry", "Send again the results of a job whose stage-out has failed"),
    "/priority": _order(
        "prioritize", "Change its priority", priority=_whole(-999999999, 999999999)
    ),
    "/commit": _order("commit", "For two_phase", phase={"enum": ["start", "end"]}),
    "/detach": _order("detach", "Have it hold its output and results until a restart"),
    "/outputs": _order("add_output", "Stage one more file out", path=_PATH, url=_PEM),
    "/proxy": _order("renew", "Give it a new proxy", offer=_OFFER["schema"], certificate=_PEM),
    "/lease": _order("renew_lease", "Renew a subjob's lease"),
    "/barrier": _order(
        "let_go",
        "Release a subjob, which also ends its lease",
        subjobs=_list(
            _object(is_closed=True, index=_whole(0, 999_999), hosts=_word(HOSTS, MAX_HOSTS_LENGTH)),
            maxItems=MAX_SUBJOBS,
        ),
        relayed=_said(_FLAG, "Whether you will stay, to carry messages and commit its end"),
    ),
    "/messages": {
        "get": _operation(
            "collect",
            "All that its processes have for other subjobs, until it has ended",
            {
                "200": {
                    "description": "Each line is a list of a message's name and its text.",
                    "content": {"application/x-ndjson": {"schema": _TEXT}},
                }
            },
        ),
        "post": _operation(
            "deliver",
            "Give it messages, by name. A repeat does no harm.",
            {"204": {"description": "Delivered"}},
            body=_object(
                is_closed=True,
                messages={
                    "type": "object",
                    "maxProperties": routing.MAX_BATCH_SIZE,
                    "propertyNames": _word(f"({routing.NAME})", 30),
                    "additionalProperties": {
                        "type": "string",
                        "maxLength": routing.MAX_TEXT_BYTES,
                    },
                },
            ),
        ),
    },
    "/stdout": {"get": _operation("stdout", "Its stdout", {"200": _PIECES}, query=_STREAM_READING)},
    "/stderr": {"get": _operation("stderr", "Its stderr", {"200": _PIECES}, query=_STREAM_READING)},
    "/stdin": {
        "post": _operation(
            "write_stdin",
            "Add up to 1 MiB to an interactive job's stdin. While the job is slow to read, this "
            "waits, and then fails with code 161: try again.",
            {"204": {"description": "Taken"}},
            query={
                "key": _said(
                    _word("[A-Za-z0-9_-]+", 64), "A piece with the last one's key is dropped."
                ),
                "end": {**_FLAG, "default": False},
            },
            takes_bytes=True,
        )
    },
    "/results": {
        "post": _operation(
            "read_results",
            "The result files of a job that has ended. This changes nothing.",
            {
                "200": {
                    "description": "A line of JSON with the totals `files`, `bytes` and `others`, "
                    "and then one for each entry, with `name`, `path` and `kind`. After the line "
                    "of a `file` come its `size` bytes.",
                    "content": _BYTES,
                }
            },
            body=_object(
                *("names", "folders", "skip"),
                is_closed=True,
                names=_said(_list(_PATH, maxItems=MAX_RESULT_NAMES), "By default its `results`"),
                folders=_said({**_FLAG, "default": True}, "Whether `./` includes its folders"),
                skip=_said(_whole(default=0), "Leave out the bytes of so many entries."),
            ),
        )
    },
    "/collected": _order(
        "collect_results",
        "Say that you have these results, so that the site may delete them",
        kinds=_KINDS,
        keep_others=_said(
            {**_FLAG, "default": True}, "Keep the files that it made until the job expires."
        ),
        some_files=_said(
            {**_FLAG, "default": False}, "You have some of its files. It clears `expects_fetch`."
        ),
        files=_said(_whole(default=0), "How many you have fetched, for its status"),
        bytes=_whole(default=0),
    ),
    "/folder": {
        "get": _operation(
            "list_folder",
            "What is in its directory, or in a folder of that",
            {
                "200": _json(
                    _object(
                        entries=_list(
                            _object(
                                name=_TEXT,
                                kind={"enum": ["file", "folder", "link", "other"]},
                                leads_to={"enum": ["file", "folder", "other"]},
                                executable=_FLAG,
                                size=_whole(),
                                modified=_TIME,
                            )
                        )
                    )
                )
            },
            query={"path": {**_PATH, "default": "."}},
        )
    },
    "/file": {
        "get": _operation(
            "read_file", "A file", {"200": _PIECES}, query={"path!": _PATH, **_READING}
        ),
        "put": _operation(
            "write_file",
            "Write a file. It appears only when whole.",
            {"204": {"description": "Written"}},
            query={"path!": _PATH, "executable": {**_FLAG, "default": False}},
            takes_bytes=True,
        ),
    },
}

_PATHS: dict[str, Json] = {
    "/v1": {
        "get": _operation(
            "site",
            "What the site offers you",
            {
                "200": _json(
                    _object(
                        version=_TEXT,
                        identity=_TEXT,
                        services=_list(_TEXT),
                        applications=_list(_TEXT),
                    )
                )
            },
        )
    },
    "/v1/info": {
        "get": _operation(
            "info",
            "Its services, with their queues and the figures that a broker needs",
            {"200": _json(_ref("Info"))},
            query={
                "account": _ACCOUNT,
                "seconds": _said(_whole(0, MAX_WAIT_SECONDS, default=2), "To wait for schedulers"),
                "service": _said(_SERVICE, "Wait only for this one's."),
            },
        )
    },
    "/v1/openapi.json": {"get": _operation("describe", "This", {"200": _json({"type": "object"})})},
    "/v1/delegations": {
        "post": _operation(
            "offer",
            "A key for you to sign a proxy onto, within five minutes",
            {"201": _json(_object(offer=_TEXT, request=_said(_TEXT, "PKCS#10, as PEM")))},
        )
    },
    "/v1/delegations/{offer}": {
        "parameters": [_OFFER],
        "put": _operation(
            "delegate",
            "The signed proxy, for the jobs that you go on to submit with the same certificate",
            {"200": _json(_object(proxy={"enum": ["limited", "full"]}, expires=_TIME))},
            body=_object("account", is_closed=True, certificate=_PEM, account=_ACCOUNT),
        ),
    },
    "/v1/jobs": {
        "post": _operation(
            "submit",
            "Submit a job. Code 29 means that you must delegate first.",
            {
                "201": _json(_JOB, "It is on disk."),
                "200": _json(_ref("DryRun"), "The dry run passed."),
            },
            body=_SUBMISSION,
        ),
        "get": _operation(
            "list_jobs",
            "Your jobs, the newest first",
            {"200": _json(_object(jobs=_list(_JOB), next=_or_null(_said(_TEXT, "For `page`"))))},
            query={
                "state": _list(_STATE, maxItems=64),
                "service": _SERVICE,
                "name": {"type": "string", "maxLength": 200},
                "failed": _said(
                    {**_FLAG, "default": False}, "FAILED, or with a non-zero exit code"
                ),
                "uncollected": _said(
                    {**_FLAG, "default": False},
                    "Only those that may have files waiting, or have lost results",
                ),
                "limit": _whole(1, MAX_PAGE, default=100),
                "page": _word(r"[0-9]{1,12}\.[0-9]{1,20}-[0-9]{1,15}", 60),
            },
        ),
    },
    "/v1/batches": {
        "post": _operation(
            "submit_many",
            "Submit several jobs. Each is taken or refused by itself.",
            {
                "200": _json(
                    _object(results=_list({"anyOf": [_JOB, _ref("Error"), _ref("DryRun")]}))
                )
            },
            body=_object(is_closed=True, jobs=_list(_SUBMISSION, maxItems=MAX_BATCH)),
        )
    },
    "/v1/events": {
        "get": _operation(
            "events",
            "The latest status of each of your jobs that has changed, the earliest change first. "
            "With `Accept: text/event-stream`, they go on coming as server-sent events.",
            {
                "200": {
                    "description": "Each event's id is its job's cursor.",
                    "content": {
                        "application/json": {"schema": _object(jobs=_list(_JOB), cursor=_CURSOR)},
                        "text/event-stream": {"schema": _TEXT},
                    },
                }
            },
            query={
                "after": _said(
                    _whole(), "A cursor; by default the present. Last-Event-ID beats it."
                ),
                "job": _said(_ID["schema"], "Only this job, starting with its status now"),
            },
        )
    },
    "/v1/cache": {
        "get": _operation(
            "list_cache", "Your files in the cache", {"200": _json(_ref("Cache"))}, query=_CACHE
        ),
        "delete": _operation(
            "clear_cache",
            "Remove those that were fetched and are not in use",
            {"200": _json(_ref("Cache"), "What is left")},
            query={**_CACHE, "url": _said(_PEM, "Only this file, or those in this folder")},
        ),
    },
    "/v1/relays/{name}": {
        "parameters": [{**_OFFER, "name": "name"}],
        "post": _operation(
            "relay",
            "Offer this connection to jobs of yours that use https://NAME.relay.invalid. It needs "
            "`Upgrade: gass`.",
            {
                "101": {"description": "A job's HTTP requests follow. Answer them."},
                "204": {"description": "None has come yet. Ask again."},
            },
        ),
    },
    **{
        f"/v1/jobs/{{id}}{tail}": {"parameters": [_ID], **item}
        for tail, item in _ABOUT_A_JOB.items()
    },
}

SPEC: Json = {
    "openapi": "3.1.0",
    "info": {"title": "gramway", "version": VERSION},
    "security": [{"proxy": []}],
    "paths": _PATHS,
    "components": {
        "schemas": _SCHEMAS,
        "securitySchemes": {"proxy": {"type": "mutualTLS", "description": "An RFC 3820 proxy"}},
    },
}
