"""The JSON schemas of the REST API: of its parameters, its request bodies and its responses.

Users read the descriptions, in /v1/openapi.json and in the manual.
"""

from duroc import routing
from duroc.request import MAX_SUBJOBS
from gram.contacts import SERVICE_NAME, SHORT_ID
from gram.job_json import Json
from gram.json_ld import JSON_LD
from gram.results import Results
from gram.states import Hold, State
from gram.subjob import HOSTS, MAX_HOSTS_LENGTH
from gram.tasks import TaskState
from gsi import tokens

MAX_BATCH = 1000
MAX_PAGE = 1000
MAX_RESULT_NAMES = 100_000
MAX_WAIT_SECONDS = 60


def _doc(schema: Json, description: str) -> Json:
    return {**schema, "description": description} if description else schema


def _text(description: str = "", **keywords: object) -> Json:
    return _doc({"type": "string", **keywords}, description)


def _flag(description: str = "", **keywords: object) -> Json:
    return _doc({"type": "boolean", **keywords}, description)


def _option(description: str = "") -> Json:
    """Return the schema of a flag in a request that is off by default."""
    return _flag(description, default=False)


def _integer(description: str = "", low: int = 0, high: int = 2**53 - 1, **more: object) -> Json:
    return _doc({"type": "integer", "minimum": low, "maximum": high, **more}, description)


def _matching(pattern: str, title: str, max_length: int, description: str = "") -> Json:
    """Return the schema of a text. An error shows its `title`, which says the pattern in words."""
    return _text(description, title=title, pattern=f"^{pattern}$", maxLength=max_length)


def _or_null(schema: Json) -> Json:
    return {"anyOf": [schema, {"type": "null"}]}


def _list(items: Json, **keywords: object) -> Json:
    # `items` comes last, so that the validator checks the length before it checks each item.
    return {"type": "array", **keywords, "items": items}


def _map(values: Json, **keywords: object) -> Json:
    return {"type": "object", **keywords, "additionalProperties": values}


def _object(*optional: str, **properties: Json) -> Json:
    """Return the schema of an object in a response. A later version may add keys to it.

    A key is required unless it is listed in `optional` or has a default.
    """
    optional += tuple(name for name, schema in properties.items() if "default" in schema)
    required = [name for name in properties if name not in optional]
    return {"type": "object", "properties": properties, "required": required}


def _body(*optional: str, **properties: Json) -> Json:
    """Return the schema of an object in a request, in which a misspelt key is an error."""
    return _object(*optional, **properties) | {"additionalProperties": False}


def _ref(name: str) -> Json:
    return {"$ref": f"#/components/schemas/{name}"}


def _json(schema: Json, description: str = "The request succeeded.") -> Json:
    """Return the description of a response that has a JSON body."""
    return {"description": description, "content": {"application/json": {"schema": schema}}}


# Single values

_TEXT = _text()
BYTES = {"application/octet-stream": {"schema": _text(format="binary")}}
JOB_ID = _matching("[0-9]{4,15}", "a job's id, or at least 4 of its first digits", 15)
JOB_OR_TASK = _matching(SHORT_ID, JOB_ID["title"], 25, "`ID_7` names the task 7 of an array.")
RANDOM_NAME = _matching("[0-9a-f]{32}", "32 hexadecimal digits in lower case", 32)

_STATE = _text(enum=[state.name for state in State])
_TASK_STATE = _text(enum=list(map(str, TaskState)))
_STEP = _text(enum=[step.word for step in Hold])
_KINDS = _list({"enum": Results(sum(Results)).words}, maxItems=len(Results))
_TIME = _text(format="date-time")
_SERVICE = _matching(SERVICE_NAME, "a service's name, such as jobmanager-slurm", 200)
_ACCOUNT = _matching(
    r"[A-Za-z0-9_.$-]+",
    "the name of a Unix account",
    200,
    "The default is your first mapped account.",
)
_CURSOR = _integer("This number grows with each change of any job at the site.")
_PATH = _text("A relative path starts at the job's directory.", maxLength=4000)
_LONG_TEXT = _text(maxLength=65536)
_PROXY_KIND = {"enum": ["limited", "full"]}
_COUNT_OR_NULL = _or_null(_integer())

# Query parameters

_PART_QUERY = {
    "offset": _integer(default=0),
    "lines": _integer("Start this many lines before the end. This overrides `offset`."),
    "follow": _option("Keep sending new bytes until the job has ended."),
}
_STREAM_QUERY = _PART_QUERY | {"peek": _option("Do not mark the stream as read.")}
_CACHE_QUERY = {
    "account": _ACCOUNT,
    "folder": _doc(_PATH, "Use this cache folder, as with the attribute `gass_cache`."),
}

_PAGE = _matching(
    r"[0-9]{1,12}\.[0-9]{1,20}-[0-9]{1,15}", "the value of `next` in the previous response", 60
)
_NEXT_PAGE = _or_null(_text("Send this as `page` for the next page."))

# The query parameters of each operation that has any, by the operation's id.
QUERIES: dict[str, Json] = {
    "stdout": _STREAM_QUERY,
    "stderr": _STREAM_QUERY,
    "wait": {
        "seconds": {"type": "number", "minimum": 0, "maximum": MAX_WAIT_SECONDS, "default": 30},
        "after": _integer("Any change after this cursor ends the wait."),
        "progress": _option("Keep reading the job's progress during the wait."),
        "notable": _option("Keep waiting through states in which the job has no work."),
    },
    "write_stdin": {
        "key": _matching(
            "[A-Za-z0-9_-]+",
            "only letters, digits, _ and -",
            64,
            "A piece with the previous piece's key is ignored.",
        ),
        "end": _option(),
    },
    "list_tasks": {
        "state": _list(_TASK_STATE, maxItems=64),
        "first": _integer("Start at this index.", default=0),
        "limit": _integer(
            "With 0, the response has `indices` instead.", high=MAX_PAGE, default=100
        ),
    },
    "list_folder": {"path": _PATH | {"default": "."}},
    "read_file": {"path": _PATH, **_PART_QUERY},
    "write_file": {"path": _PATH, "executable": _option()},
    "info": {
        "account": _ACCOUNT,
        "seconds": _integer("Wait this long for the schedulers.", high=MAX_WAIT_SECONDS, default=2),
        "service": _doc(_SERVICE, "Wait only for the scheduler of this service."),
    },
    "list_jobs": {
        "state": _list(_STATE, maxItems=64),
        "service": _SERVICE,
        "name": _text(maxLength=200),
        "failed": _option("List only FAILED jobs, and jobs with a non-zero exit code."),
        "uncollected": _option(
            "List only jobs that may have unfetched files, or have lost results."
        ),
        "limit": _integer(low=1, high=MAX_PAGE, default=100),
        "page": _PAGE,
    },
    "cancel_many": {"page": _PAGE},
    "events": {
        "after": _integer("Start after this cursor (default: now). Last-Event-ID overrides it."),
        "job": _doc(JOB_ID, "Report only this job, and start with its current status."),
    },
    "clear_cache": {
        **_CACHE_QUERY,
        "url": _doc(_LONG_TEXT, "Remove only this file, or the files in this folder."),
    },
    "list_cache": _CACHE_QUERY,
}

# Request bodies

_STORAGE_TOKEN = _matching(
    tokens.SYNTAX,
    "one token and nothing else",
    tokens.MAX_BYTES,
    "The job uses this token for storage. It must not be your login.",
)
_SUBMISSION = _body(
    *("account", "submission_id", "proxy", "storage_token"),
    storage_token=_STORAGE_TOKEN,
    rsl=_TEXT,
    service=_SERVICE | {"default": "jobmanager"},
    account=_ACCOUNT,
    submission_id=_matching(
        "[!-~]+",
        "printable ASCII without spaces",
        128,
        "A repeat with the same id returns the same job.",
    ),
    proxy=_doc(_PROXY_KIND, "The default is the proxy that you delegated last."),
)
_SUBJOB = _body(
    index=_integer(high=999_999),
    hosts=_matching(HOSTS, "host names with a space between them", MAX_HOSTS_LENGTH),
)
_MESSAGE = _text(maxLength=routing.MAX_TEXT_BYTES)
_MESSAGE_NAME = _matching(f"({routing.NAME})", "the name of a message", 30)
_RESULT_NAMES = _doc(_list(_PATH, maxItems=MAX_RESULT_NAMES), "The default is the job's `results`.")
_WITH_FOLDERS = _flag("True if `./` includes the folders in the job's directory.", default=True)

# The JSON body of each operation that takes one, by the operation's id.
BODIES: dict[str, Json] = {
    "submit": _SUBMISSION,
    "submit_many": _body(jobs=_list(_SUBMISSION, maxItems=MAX_BATCH)),
    "delegate": _body("account", certificate=_LONG_TEXT, account=_ACCOUNT),
    "renew": _body(offer=RANDOM_NAME, certificate=_LONG_TEXT),
    "renew_storage_token": _body(storage_token=_STORAGE_TOKEN),
    "hold": _body(before=_STEP | {"default": "start"}),
    "prioritize": _body(priority=_integer(low=-999999999, high=999999999)),
    "commit": _body(phase={"enum": ["start", "end"]}),
    "add_output": _body(path=_PATH, url=_LONG_TEXT),
    "let_go": _body(
        subjobs=_list(_SUBJOB, maxItems=MAX_SUBJOBS),
        relayed=_flag("True if you will stay, to pass on messages and to commit the subjob's end."),
    ),
    "deliver": _body(
        messages=_map(_MESSAGE, maxProperties=routing.MAX_BATCH_SIZE, propertyNames=_MESSAGE_NAME)
    ),
    "read_results": _body(
        "names",
        names=_RESULT_NAMES,
        folders=_WITH_FOLDERS,
        skip=_integer("Leave out the bytes of this many entries at the start.", default=0),
    ),
    "read_task_results": _body(
        *("names", "index"),
        names=_RESULT_NAMES,
        folders=_WITH_FOLDERS,
        after=_integer("Start after the `cursor` of an earlier response.", default=0),
        streams=_option("Also send each task's stdout and stderr, even if it has no files."),
        index=_integer("Send only this task."),
    ),
    "collect_task_results": _body(
        "names",
        indices=_text("Name the tasks as in `array`.", maxLength=65536),
        names=_RESULT_NAMES,
        folders=_WITH_FOLDERS,
    ),
    "collect_results": _body(
        kinds=_KINDS,
        keep_others=_flag("Keep the files that the job made until the job expires.", default=True),
        some_files=_option("You have only some of the files. This clears `expects_fetch`."),
        files=_integer("The job's status shows this as the number of files fetched.", default=0),
        bytes=_integer(default=0),
    ),
}

# Responses

_JOB = _ref("Job")
_FOLDER_ENTRY = _object(
    name=_TEXT,
    kind={"enum": ["file", "folder", "link", "other"]},
    leads_to={"enum": ["file", "folder", "other"]},
    executable=_flag(),
    size=_integer(),
    modified=_TIME,
)

_ISSUER = _object(
    name=_TEXT,
    url=_TEXT,
    audiences=_doc(_list(_TEXT), "A token must have one of these audiences."),
    client_id=_or_null(_text("This is the client for a login by the device flow.")),
    scopes=_doc(_list(_TEXT), "Such a login asks for these scopes."),
)
_BARRIER = _object(
    hosts=_or_null(_text("The hosts, as in `n1*4 n2`, are set once all processes have arrived.")),
    released=_flag(),
)
_RESULTS = _object(
    waiting=_doc(_KINDS, "Nobody has fetched or read these results. They do not expire."),
    directory=_or_null(_text("This is the job's fresh or scratch directory, while it exists.")),
    passed_over=_flag("True if the directory holds other files, which stay until the job expires."),
    expects_fetch=_flag("True if `gramway wait` fetches the job's files."),
    unsent=_flag("True if the job has failed, and had files to stage out."),
    cleaned=_flag("True if the job's files and output have been deleted."),
    removed=_doc(_KINDS, "The site deleted these results before anybody fetched them."),
    removed_at=_or_null(_TIME),
)
_TASK_COUNTS = _object(
    total=_integer(),
    done=_integer("The programs of these tasks have exited with 0."),
    failed=_integer(),
    never_started=_integer(),
    running=_integer(),
    waiting=_integer(),
    held_back=_integer("The scheduler has no room yet for this many of the waiting tasks."),
)
_NOTABLE = _flag("False if the job neither worked nor waited in this state.")
_SERVICE_INFO = _object(
    name=_TEXT,
    is_default=_flag("True if the name `jobmanager` means this service."),
    scheduler=_TEXT,
    measured=_or_null(_doc(_TIME, "The scheduler last replied at this time.")),
    trouble=_or_null(_text("This says why the last query of the scheduler failed.")),
    closed=_or_null(_text("This says why the service takes no jobs.")),
    attributes=_list(_TEXT),
    images=_doc(_list(_TEXT), "The service runs the container images that match these patterns."),
    facts={"type": "object"},
    queues=_list(_ref("Queue")),
)

# The schemas that `_ref` can name.
COMPONENTS = {
    "Problem": _object(
        *("offset", "not_submitted"),
        code=_integer("This is GRAM's error code.", low=1, high=255),
        name=_TEXT,
        message=_TEXT,
        offset=_integer("The error is at this character of the RSL."),
        not_submitted=_flag("True if the site is sure that it has not stored the job."),
    ),
    "Error": _object(error=_ref("Problem")),
    "Job": _object(
        id=_TEXT,
        job=_text("This is the job's contact."),
        service=_TEXT,
        name=_text("This is the job's name, or else its application or its program."),
        command=_text("This is the job's program and its arguments, shortened."),
        account=_TEXT,
        state=_STATE,
        exit_code=_or_null(_integer(high=255)),
        error_code=_or_null(_integer(low=1, high=255)),
        reason=_or_null(_TEXT),
        held_before=_or_null(_STEP),
        scheduler_id=_or_null(_TEXT),
        priority={"type": "integer"},
        usage=_map({"type": "number"}),
        progress=_map(_TEXT),
        tasks=_or_null(_TASK_COUNTS),
        task=_or_null(_ref("Task")),
        barrier=_or_null(_BARRIER),
        subjobs=_list(_object(label=_TEXT, job=_TEXT)),
        attempts=_doc(_list(_ref("Attempt")), "Only a job that may be started again lists these."),
        staged_in=_or_null(_ref("Moved")),
        staged_out=_or_null(_ref("Moved")),
        results=_RESULTS,
        stdout_size=_COUNT_OR_NULL,
        stderr_size=_COUNT_OR_NULL,
        failed_transfer=_or_null(_object(kind=_TEXT, source=_TEXT, destination=_TEXT)),
        interactive=_flag("True if the job takes stdin while it runs."),
        two_phase=_flag(),
        detached=_flag("True if the job sends no output until a restart."),
        history=_list(_object(state=_STATE, time=_TIME, step=_integer(low=1), notable=_NOTABLE)),
        cursor=_CURSOR,
    ),
    "Task": _object(
        index=_integer(),
        state=_TASK_STATE,
        input=_text("`{}` stands for this text."),
        exit_code=_or_null(_integer(high=255)),
        reason=_TEXT,
        stdout_size=_integer(),
        stderr_size=_integer(),
    ),
    "Attempt": _object(
        started_at=_TIME,
        ended_at=_or_null(_TIME),
        exit_code=_or_null(_integer(high=255)),
        reason=_text("This says why the attempt was interrupted."),
        has_failed=_flag("True if the attempt has used up one of the job's retries."),
        checkpoints=_integer(),
        stdout_start=_integer("The attempt's output starts at this byte of the job's stdout."),
        stderr_start=_integer(),
        stdout_saved=_integer("The job's stdout had this size at the attempt's last checkpoint."),
        stderr_saved=_integer(),
    ),
    "Moved": _object(
        bytes=_integer(),
        total_bytes=_integer("This total grows as the sizes of files become known."),
        files=_integer(),
        total_files=_integer(),
    ),
    "Cache": _object(
        entries=_list(_object(url=_TEXT, size=_integer(), used=_TIME, jobs=_integer())),
        limit=_integer("The cache may hold this many bytes.", high=1 << 56),
        removed=_integer(),
    ),
    "Info": _object(
        version=_TEXT,
        services=_list(_SERVICE_INFO),
        applications=_list(_object(name=_TEXT, service=_TEXT)),
    ),
    "Queue": _object(
        name=_text("The name is empty for the queue of jobs that name no queue."),
        is_default=_flag(),
        **dict.fromkeys(
            ["total_slots", "free_slots", "waiting_jobs", "hosts", "cpus"], _COUNT_OR_NULL
        ),
        memory=_or_null(_integer("The largest host has this many megabytes of memory.")),
        disk=_or_null(_integer("This many megabytes of disk are free where jobs run.")),
        arch=_TEXT,
        opsys=_TEXT,
        os_name=_TEXT,
        os_version=_TEXT,
        limits=_doc(_map({"type": "number"}), "This gives the highest value of each attribute."),
    ),
    "DryRun": _object(dry_run={"const": True}),
}

_STREAM = {
    "description": "The body is the bytes. If it is cut off, request the rest with `offset`.",
    "headers": {
        "Gramway-Offset": {"schema": _integer(), "description": "The body starts at this byte."}
    },
    "content": BYTES,
}
ERROR_RESPONSE = _json(_ref("Error"), "The request was refused, or it failed.")
JOB_RESPONSE = _json(_JOB)
_GRAPH = _object(**{"@context": _map(_TEXT), "@graph": _list({"type": "object"})})
_INFO_FORMATS = {"application/json": {"schema": _ref("Info")}, JSON_LD: {"schema": _GRAPH}}
_VARY = {"Vary": {"required": True, "schema": _text(const="Accept")}}

# The responses of each operation, by its id. Any other operation responds with a job's status.
RESPONSES: dict[str, Json] = {
    "site": {
        "200": _json(
            _object(
                version=_TEXT,
                identity=_TEXT,
                groups=_doc(_list(_TEXT), "These are your token's groups, or your verified FQANs."),
                accounts=_doc(_list(_TEXT), "A pool's account is listed once you have leased it."),
                services=_list(_TEXT),
                applications=_list(_TEXT),
            )
        )
    },
    "login": {
        "200": _json(
            _object(
                address=_text("The contacts of jobs have this HOST:PORT."), issuers=_list(_ISSUER)
            )
        )
    },
    "info": {"200": _json(_ref("Info")) | {"content": _INFO_FORMATS, "headers": _VARY}},
    "describe": {"200": _json({"type": "object"})},
    "offer": {
        "201": _json(
            _object(offer=_TEXT, request=_text("This is a PKCS#10 certificate request, as PEM."))
        )
    },
    "delegate": {"200": _json(_object(proxy=_PROXY_KIND, expires=_TIME))},
    "submit": {
        "201": _json(_JOB, "The job is stored on disk."),
        "200": _json(_ref("DryRun"), "The dry run passed."),
    },
    "list_jobs": {"200": _json(_object(jobs=_list(_JOB), next=_NEXT_PAGE))},
    "cancel_many": {
        "200": _json(
            _object(cancelled=_list(_text()), next=_NEXT_PAGE),
            "The response has the contacts of the cancelled jobs. Some may not have ended yet.",
        )
    },
    "submit_many": {
        "200": _json(_object(results=_list({"anyOf": [_JOB, _ref("Error"), _ref("DryRun")]})))
    },
    "events": {
        "200": {
            "description": "Each event's id is its job's cursor.",
            "content": {
                "application/json": {"schema": _object(jobs=_list(_JOB), cursor=_CURSOR)},
                "text/event-stream": {"schema": _TEXT},
            },
        }
    },
    "list_cache": {"200": _json(_ref("Cache"))},
    "clear_cache": {"200": _json(_ref("Cache"), "The response lists the files that are left.")},
    "relay": {
        "101": {"description": "A job's HTTP requests follow, and you must serve them."},
        "204": {"description": "No job has needed the connection yet. Offer it again."},
    },
    "request": {"200": _json(_object(rsl=_TEXT))},
    "collect": {
        "200": {
            "description": "Each line is a list of a message's name and its text.",
            "content": {"application/x-ndjson": {"schema": _TEXT}},
        }
    },
    "deliver": {"204": {"description": "The messages were delivered."}},
    "stdout": {"200": _STREAM},
    "stderr": {"200": _STREAM},
    "write_stdin": {"204": {"description": "The input was accepted."}},
    "read_results": {
        "200": {
            "description": "The first line is JSON with the totals `files`, `bytes` and `others`. "
            "Then each entry has a line with `name`, `path` and `kind`. The line of a `file` is "
            "followed by its `size` bytes.",
            "content": BYTES,
        }
    },
    "list_tasks": {
        "200": _json(
            _object(
                "indices",
                tasks=_list(_ref("Task")),
                next=_or_null(_integer("Send this as `first` for the next page.")),
                indices=_text("This names all of the tasks, as in `array`."),
            )
        )
    },
    "read_task_results": {
        "200": {
            "description": "This is like a job's results, with a `cursor` among the totals. Each "
            "task's entries follow one of the kind `task`. A `stream` has bytes like a `file`.",
            "content": BYTES,
        }
    },
    "list_folder": {"200": _json(_object(entries=_list(_FOLDER_ENTRY)))},
    "read_file": {"200": _STREAM},
    "write_file": {"204": {"description": "The file was written."}},
}
