"""The OpenAPI description of the REST API, with its paths. Requests are routed and checked by it.

Users read the summaries and descriptions, in /v1/openapi.json and in the manual.
"""

import re

from gatekeeper.auth.rights import LIMITED_OVER_HTTPS, Right
from gatekeeper.faces.rest import schemas
from gram import VERSION
from gram.job_json import Json

# Each key is a method and a path. Its value is the operation's id and its summary.
# `schemas` has the operation's query, body and responses under that id.
_OPERATIONS = {
    "GET /v1": ("site", "List the services and applications that the site offers you."),
    "GET /v1/login": ("login", "List the issuers whose tokens the site takes. It needs no login."),
    "GET /v1/info": (
        "info",
        "Describe the site's services, with their queues and the figures that a broker needs. "
        "With `Accept: application/ld+json`, the description is JSON-LD in the terms of GLUE 2.0.",
    ),
    "GET /v1/openapi.json": ("describe", "Get this OpenAPI description of the API."),
    "POST /v1/delegations": (
        "offer",
        "Start a delegation: get a key, for which you must sign a proxy within five minutes.",
    ),
    "PUT /v1/delegations/{offer}": (
        "delegate",
        "Send the signed proxy. Jobs that you then submit with the same certificate use it.",
    ),
    "POST /v1/jobs": (
        "submit",
        "Submit a job. With a token, this one request is enough. With a proxy, code 29 means that "
        "you must delegate one first.",
    ),
    "GET /v1/jobs": ("list_jobs", "List your jobs, the newest first."),
    "POST /v1/batches": (
        "submit_many",
        "Submit several jobs. Each job is accepted or refused separately.",
    ),
    "POST /v1/cancellations": (
        "cancel_many",
        "Cancel your newest 1,000 jobs that have not ended. The last page waits "
        "for its jobs' ends. "
        "To cancel all, repeat this with each response's `next` as the `page`. A token also needs "
        "the scope to cancel a job.",
    ),
    "GET /v1/events": (
        "events",
        "Get the latest status of each of your jobs that has changed, the earliest change first. "
        "With `Accept: text/event-stream`, later changes follow as server-sent events.",
    ),
    "GET /v1/cache": ("list_cache", "List your files in the site's cache."),
    "DELETE /v1/cache": (
        "clear_cache",
        "Remove your cached files that were downloaded and are not in use.",
    ),
    "POST /v1/relays/{name}": (
        "relay",
        "Offer this connection to your jobs that use https://NAME.relay.invalid. The request needs "
        "the header `Upgrade: gass`.",
    ),
    "GET /v1/jobs/{id}": ("status", "Get the job's status."),
    "DELETE /v1/jobs/{id}": ("clean", "Cancel the job, and delete its files. Its status is kept."),
    "GET /v1/jobs/{id}/wait": (
        "wait",
        "Get the job's status once the job has ended or changed, or the wait has timed out.",
    ),
    "GET /v1/jobs/{id}/request": ("request", "Get the job's RSL, as it was sent."),
    "POST /v1/jobs/{id}/cancel": ("cancel", "Cancel the job."),
    "POST /v1/jobs/{id}/hold": ("hold", "Make the job wait before a step."),
    "POST /v1/jobs/{id}/release": (
        "release",
        "Remove the hold at which the job waits, or else its next hold.",
    ),
    "POST /v1/jobs/{id}/suspend": ("suspend", "Suspend the job."),
    "POST /v1/jobs/{id}/resume": ("resume", "Resume a suspended job."),
    "POST /v1/jobs/{id}/retry": ("retry", "Send the job's results again after a failed stage-out."),
    "POST /v1/jobs/{id}/priority": ("prioritize", "Change the job's priority."),
    "POST /v1/jobs/{id}/commit": ("commit", "Commit the start or the end of a `two_phase` job."),
    "POST /v1/jobs/{id}/detach": (
        "detach",
        "Make the job keep its output and results until a restart.",
    ),
    "POST /v1/jobs/{id}/outputs": ("add_output", "Add a file to those that the job stages out."),
    "POST /v1/jobs/{id}/proxy": ("renew", "Give the job a new proxy."),
    "POST /v1/jobs/{id}/token": ("renew_storage_token", "Give the job a new token for storage."),
    "POST /v1/jobs/{id}/lease": ("renew_lease", "Renew a subjob's lease."),
    "POST /v1/jobs/{id}/barrier": (
        "let_go",
        "Release a subjob from the barrier, and end its lease.",
    ),
    "GET /v1/jobs/{id}/messages": (
        "collect",
        "Read the messages that a subjob sends to other subjobs, until it has ended.",
    ),
    "POST /v1/jobs/{id}/messages": (
        "deliver",
        "Deliver messages to a subjob, by their names. The request is safe to repeat.",
    ),
    "GET /v1/jobs/{id}/stdout": ("stdout", "Read the job's stdout."),
    "GET /v1/jobs/{id}/stderr": ("stderr", "Read the job's stderr."),
    "POST /v1/jobs/{id}/stdin": (
        "write_stdin",
        "Add up to 1 MiB to an interactive job's stdin. If the job reads too slowly, the request "
        "waits and then fails with code 161, and you should retry it.",
    ),
    "POST /v1/jobs/{id}/results": (
        "read_results",
        "Download the result files of a job that has ended. This changes nothing at the site.",
    ),
    "POST /v1/jobs/{id}/collected": (
        "collect_results",
        "Confirm that you have these results, so that the site may delete them.",
    ),
    "GET /v1/jobs/{id}/tasks": ("list_tasks", "List the tasks of an array, by index."),
    "POST /v1/jobs/{id}/tasks/results": (
        "read_task_results",
        "Download the results of an array's tasks that have ended, in the order of their ends. "
        "Repeat this with the response's cursor until it has no tasks.",
    ),
    "POST /v1/jobs/{id}/tasks/collected": (
        "collect_task_results",
        "Confirm that you have the results of these tasks, so that the site deletes them.",
    ),
    "GET /v1/jobs/{id}/folder": ("list_folder", "List the job's directory, or a folder in it."),
    "GET /v1/jobs/{id}/file": ("read_file", "Read one of the job's files."),
    "PUT /v1/jobs/{id}/file": (
        "write_file",
        "Write a file for the job. The file appears only when it is complete.",
    ),
}

TAKE_BYTES = ("write_file", "write_stdin")  # The body of these operations is not JSON.
PUBLIC = "login"  # the one operation that needs no login

_NEED_PROXY = ("offer", "delegate", "renew")

# Every other operation needs `Right.CONTROL`.
_RIGHTS = {
    **dict.fromkeys(["describe", "status", "wait"], Right.STATUS),
    **dict.fromkeys(["site", "info"], Right.ASK),
    **dict.fromkeys(["list_jobs", "events", "request", "cancel_many"], Right.FOLLOW),
    **dict.fromkeys(["stdout", "stderr", "collect", "list_cache"], Right.OUTPUT),
    **dict.fromkeys(["read_file", "list_folder", "read_results"], Right.OUTPUT),
    **dict.fromkeys(["list_tasks", "read_task_results"], Right.OUTPUT),
    **dict.fromkeys(["submit", "submit_many", "offer", "delegate", "relay"], Right.SUBMIT),
    "cancel": Right.CANCEL,
    "clean": Right.CLEAN,
    "collect_results": Right.COLLECT,
}


def right_for(operation: str) -> Right:
    """Return the right without which a request is refused before its body is read."""
    return _RIGHTS.get(operation, Right.CONTROL)


def _operation(name: str, summary: str) -> Json:
    responses = schemas.RESPONSES.get(name, {"200": schemas.JOB_RESPONSE})
    operation: Json = {
        "operationId": name,
        "summary": summary,
        "parameters": [
            _parameter(*item, "query") for item in schemas.QUERIES.get(name, {}).items()
        ],
        "responses": {**responses, "default": schemas.ERROR_RESPONSE},
        "security": _security(name),
        "x-limited-proxy": name == PUBLIC or right_for(name) in LIMITED_OVER_HTTPS,
    }
    if name in TAKE_BYTES:
        operation["requestBody"] = {"content": schemas.BYTES}
    elif body := schemas.BODIES.get(name):
        content = {"application/json": {"schema": body}}
        operation["requestBody"] = {"required": bool(body["required"]), "content": content}
    return operation


def _security(operation: str) -> list[Json]:
    """Return the logins that an operation takes, with the scope that a token needs."""
    if operation == PUBLIC:
        return []
    scope = right_for(operation).scope
    by_token = [{"token": [scope] if scope else []}]
    return [{"proxy": []}, *([] if operation in _NEED_PROXY else by_token)]


def _parameter(name: str, schema: Json, place: str) -> Json:
    """Describe a parameter. In a query, only the `path` of a file is required."""
    is_required = place == "path" or (name == "path" and "default" not in schema)
    return {"name": name, "in": place, "required": is_required, "schema": schema}


def _paths() -> Json:
    paths: Json = {}
    for key, (name, summary) in _OPERATIONS.items():
        method, path = key.split()
        item = paths.setdefault(path, {})
        if variable := re.search(r"\{(\w+)\}", path):
            schema = schemas.JOB_OR_TASK if variable[1] == "id" else schemas.RANDOM_NAME
            item["parameters"] = [_parameter(variable[1], schema, "path")]
        item[method.lower()] = _operation(name, summary)
    return paths


SPEC: Json = {
    "openapi": "3.1.0",
    "info": {"title": "gramway", "version": VERSION},
    "security": [{"proxy": []}, {"token": []}],
    "paths": _paths(),
    "components": {
        "schemas": schemas.COMPONENTS,
        "securitySchemes": {
            "proxy": {"type": "mutualTLS", "description": "Log in with an RFC 3820 proxy."},
            "token": {
                "type": "http",
                "scheme": "bearer",
                "bearerFormat": "JWT",
                "description": "Send a WLCG token, a SciToken or an RFC 9068 access token from an "
                "issuer in /v1/login. It needs no client certificate and no delegation.",
            },
        },
    },
}
