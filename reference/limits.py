"""The tables of limits that no setting changes.

In a text, `{module.NAME}` stands for that constant's value, and `:B` formats the value as bytes.
"""

import pkgutil
import re

from reference.markdown import table

_SIZES = {
    "Destinations of one stream, and patterns in `file_sync_out`": (
        "{gram.file_attributes.MAX_DESTINATIONS}"
    ),
    "Files and folders in the folders of one staging attribute": (
        "{gass.storage.MAX_FILES}, {gass.files.MAX_DEPTH} deep"
    ),
    "Result files and folders of one job": (
        "{gass.storage.MAX_FILES}, {gass.files.MAX_DEPTH} deep"
    ),
    "Inputs that the library or a workflow copies at submission": (
        "{gass.snapshots.MAX_FILE_BYTES:B} a file, and {gass.snapshots.MAX_BYTES:B} in all. Others "
        "are [sent before the program continues](results.md#inputs)."
    ),
    "A WebDAV listing": "{gass.dav.MAX_LISTING_BYTES:B}",
    "Files in an account's cache": "{gass.cache.MAX_ENTRIES}, and then the oldest are evicted",
    "The file of `globus-url-copy -f`": "{clients.globus.url_copy.MAX_LIST_BYTES:B}",
    "A job's progress": (
        "{jobmanager.model.reports.MAX_PROGRESS_NAMES} names of 64 characters, with values of "
        "{jobmanager.model.reports.MAX_PROGRESS_LENGTH}. Only the first and last "
        "{jobmanager.actions.progress._END_BYTES:B} of its file are read, at most once in "
        "{gatekeeper.polling.progress_poller.FRESH_SECONDS} s, and only when someone asks or the job ends."
    ),
    "Stdin that a job has not read": (
        "{jobmanager.actions.live_input._WINDOW} pieces of up to {gram.job_json.MAX_STDIN_BYTES:B}; "
        "more waits"
    ),
    "An HTTPS request": (
        "A header section of {gatekeeper.faces.rest.requests.MAX_HEAD_BYTES:B}, and a body of "
        "{gatekeeper.faces.rest.api._SMALL_BODY_BYTES:B} besides any RSL"
    ),
    "A batch": (
        "{gatekeeper.faces.rest.schemas.MAX_BATCH} jobs and {gatekeeper.faces.rest.api._BATCH_BODY_BYTES:B}"
    ),
    "Unfinished delegations of one identity": (
        "{gatekeeper.auth.delegations._MAX_OFFERS}, "
        "for {gatekeeper.auth.delegations._OFFER_SECONDS} s each"
    ),
    "An argument of a confined identity": (
        "{gatekeeper.config.applications.MAX_ARGUMENT_LENGTH} characters"
    ),
    "An array": (
        "{gram.arrays.MAX_TASKS} tasks, of which {jobmanager.script.worker_script.MAX_POOL_WORKERS} "
        "run at once on fork; {gram.arrays.MAX_INTERLEAVED_TASKS} if its ranges overlap; "
        "{gram.arrays.MAX_TASK_TRANSFERS} files that are staged for single tasks"
    ),
    "The file of `--each`": (
        "{gramway._cli.job_request.MAX_EACH_BYTES:B} within the site's `max_request_bytes`, with "
        "lines of {gram.arrays.MAX_LINE_LENGTH} characters"
    ),
    "Jobs in `depends_on`, and in `runs_after`": "{gram.description.MAX_DEPENDENCIES}",
    "A multi-request": (
        "{duroc.request.MAX_SUBJOBS} subjobs, of {duroc.request.MAX_ALTERNATIVES} alternatives "
        "each, and {duroc.request.MAX_TOTAL_BYTES:B} with what they share; at one site, "
        "{gatekeeper.jobs.group_admission._MAX_EXPANDED_BYTES:B} after substitution, in equal parts"
    ),
    "A subjob's label": "{duroc.request.MAX_LABEL_LENGTH} characters",
    "Processes of one co-allocated job": "{gram.subjob.MAX_WORLD_SIZE}",
    "Messages between processes": (
        "{duroc.routing.MAX_TEXT_BYTES:B} each; 10,000 from one process to another, and 10,000 "
        "exchanges; {duroc.routing.MAX_MESSAGES} out of a subjob"
    ),
    "An index": "{clients.transport.index.MAX_SITES} sites; at a URL, {clients.transport.index.MAX_BYTES:B}",
    "A brokered request": "{clients.broker.matcher._MAX_ALTERNATIVES} alternatives",
    "A submit file": (
        "{rsl.source._MAX_BYTES:B} and {clients.condor.statements.MAX_JOBS} jobs. A value: "
        "{clients.condor.macros.MAX_EXPANSION:B}, with macros "
        "{clients.condor.macros.MAX_DEPTH} deep."
    ),
    "A job's restarts": (
        "{gram.attempts.MAX_ATTEMPTS} attempts, each with "
        "{jobmanager.script.restart_code.MAX_CHECKPOINTS_IN_ATTEMPT} checkpoints; "
        "{gram.restarts.MAX_CHECKPOINT_FILES} names in `checkpoint_files`; "
        "{gram.job_rules.MAX_RULE_BYTES:B} for all of its rules"
    ),
    "Files that one command writes for `stream_output`": (
        "{clients.results.live_output.MAX_STREAMS} at once; the others wait"
    ),
    "A ClassAd expression": (
        "{gram.classad.syntax.MAX_LENGTH:B}, {gram.classad.syntax.MAX_DEPTH} deep"
    ),
    "A DAG, with the files that it includes and splices": (
        "{clients.condor.dag.syntax.MAX_BYTES:B} in {clients.condor.dag.syntax.MAX_FILES} files, "
        "nested {clients.condor.dag.syntax.MAX_DEPTH} deep. A file counts each time that it is named."
    ),
    "A DAG, with its running sub-DAGs": (
        "{clients.condor.dag.parser.MAX_NODES} nodes, and sub-DAGs nested "
        "{clients.condor.dag.sub_dags.MAX_DEPTH} deep; "
        "{clients.condor.dag.scripts.MAX_PARALLEL} PRE scripts at once, and as many POST scripts"
    ),
    "A batch script": (
        "{clients.batch_scripts.reader.MAX_SCRIPT_BYTES:B}, with "
        "{clients.batch_scripts.reader.MAX_DIRECTIVE_BYTES:B} of directives and "
        "{gram.batch_script.MAX_OPTIONS} options that have no attribute"
    ),
    "Patterns in `stage_in_exclude`": "{gram.description.MAX_EXCLUSIONS}",
    "A user's `settings.toml`": "{clients.settings.MAX_BYTES:B}",
    "`licenses` of one job": "{gram.resources.MAX_LICENSES}",
    "Callbacks of one job": "{gatekeeper.jobs.callbacks.MAX_CALLBACKS}",
    "A GRAM message": (
        "A header section of {gram.envelope.MAX_HEAD_BYTES:B}, and a body of "
        "{gram.envelope.MAX_BODY_BYTES:B} unless it is a mapped user's job request"
    ),
    "A handshake token or delegated certificate": "{gsi.framing.MAX_TOKEN_BYTES:B}",
    "`gramway.toml`, an RVF file, a GRAM5 settings file": "{gatekeeper.config.source.MAX_BYTES:B}",
    "A token": (
        "{gsi.tokens.MAX_BYTES:B}, with a subject of "
        "{gatekeeper.auth.token_check.MAX_SUBJECT_LENGTH} characters"
    ),
    "A response of a token's issuer": "{gsi.issuers.MAX_RESPONSE_BYTES:B}",
    "VOMS attribute certificates in one proxy": "{gsi.voms.MAX_CERTIFICATES}",
    "A proxy or key file": "{gsi.credential.MAX_FILE_BYTES:B}",
    "The output of a scheduler's command": "{adapters.commands.MAX_OUTPUT_BYTES:B}",
    "Uses of `-file` in one command line": "{clients.globus.job_line._MAX_FILES}",
    "Connections to a command's listener": "{gsi.listener.MAX_CONNECTIONS} at once; more wait",
    "Requests that wait for the status page or the metrics": (
        "{gatekeeper.faces.monitor.server._MAX_WAITING}"
    ),
}
_WAITS = {
    "For an outgoing connection and its handshake": "{gsi.channel.CONNECT_SECONDS} s",
    "For a site's reply": "{clients.transport.gram_client.REPLY_SECONDS} s",
    "For a token's issuer": "{gsi.issuers.TIMEOUT_SECONDS} s",
    "For the next request on a kept connection": "{gatekeeper.faces.rest.api._IDLE_SECONDS} s",
    "For a command to reconnect after it has lost its connection for a job's files or output": (
        "{gatekeeper.faces.rest.relays._ARRIVAL_SECONDS} s, then a transfer is tried again, "
        "or the output is kept"
    ),
    "For a callback to be accepted": "Pauses of {gatekeeper.jobs.callbacks._RETRY_SECONDS} s between tries",
    "For a broken output stream to work again while the job runs": (
        "Pauses of {jobmanager.staging.streams._RETRY_SECONDS} s. When the job ends, a command's "
        "own stdout gets 2 more tries, and other destinations are retried like any file."
    ),
}


def sizes() -> str:
    return _table(["Input", "Limit"], _SIZES)


def waits() -> str:
    return _table(["Wait", "Time"], _WAITS)


def _table(headings: list[str], rows: dict[str, str]) -> str:
    return table(
        headings,
        ([name, re.sub(r"\{([\w.]+)(:B)?\}", _value, text)] for name, text in rows.items()),
    )


def _value(field: re.Match[str]) -> str:
    value = pkgutil.resolve_name(field[1])
    if field[2]:
        return f"{value >> 20} MiB" if value >> 20 else f"{value >> 10} KiB"
    return ", ".join(
        f"{number:,.10g}" for number in (value if isinstance(value, tuple) else [value])
    )
