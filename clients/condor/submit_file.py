"""The jobs of a submit file, with a warning or an error for each unsupported command."""

import re
from collections.abc import Iterator, Mapping

from clients.broker.bulk_submitter import BulkRequest
from clients.condor.commands import JobCommands
from clients.condor.macros import Macro
from clients.condor.statements import Statement, SubmitContext, queued_jobs
from clients.condor.translator import JobTranslator
from clients.terminal.progress import Notify, without_repeats
from gram.classad.syntax import names_in
from rsl.errors import did_you_mean

SUPPORTED = (
    *("executable", "arguments", "environment", "getenv", "input", "output", "error", "log"),
    *("initialdir", "remote_initialdir", "universe", "machine_count", "jar_files", "java_vm_args"),
    *("grid_resource", "grid_type", "globus_scheduler", "globus_rsl", "requirements", "rank"),
    *("request_cpus", "request_memory", "request_disk", "request_gpus", "image_size", "priority"),
    *("should_transfer_files", "transfer_executable", "transfer_input", "transfer_output"),
    *("transfer_error", "transfer_input_files", "transfer_output_files", "transfer_output_remaps"),
    *("hold", "batch_name", "accounting_group", "notification", "notify_user"),
    *("allowed_job_duration", "allowed_execute_duration"),
)
# A job would behave differently without these commands, so each is an error and not a warning.
# Each key is the hint for its commands. "my.name" is an attribute that a file sets as +Name.
_REFUSED_BY_HINT = {
    "start the container from your script": (
        *("container_image", "docker_image"),
        *("my.singularityimage", "my.containerimage", "my.dockerimage"),
    ),
    "use a DAG with RETRY": (
        *("max_retries", "retry_until", "on_exit_remove", "on_exit_hold", "retry_request_memory"),
        *("my.jobmaxretries", "my.onexitremove", "my.onexithold"),
    ),
    "have your script start the program again after each checkpoint": (
        *("checkpoint_exit_code", "transfer_checkpoint_files", "checkpoint_destination"),
        *("my.successcheckpointexitcode", "my.successcheckpointexitsignal"),
        *("my.checkpointexitcode", "my.wantftoncheckpoint"),
    ),
    "run that command from your script": ("my.precmd", "my.postcmd", "tool_daemon_cmd"),
    "use ulimit in your script": ("stack_size", "core_size"),
    "choose a queue with such GPUs by -x or requirements": (
        *("require_gpus", "cuda_version", "gpus_minimum_capability", "gpus_maximum_capability"),
        *("gpus_minimum_memory", "gpus_minimum_runtime"),
    ),
    "list what the job needs in transfer_input_files": (
        *("use_oauth_services", "use_scitokens", "scitokens_file"),
        *("public_input_files", "transfer_plugins"),
    ),
    "use a DAG with MAXJOBS": ("concurrency_limits", "concurrency_limits_expr"),
    "write it as a command, with no +": (
        *("my.cmd", "my.args", "my.arguments", "my.env", "my.environment", "my.iwd", "my.in"),
        *("my.out", "my.err", "my.transferinput", "my.transferoutput", "my.transferoutputremaps"),
        *("my.requestcpus", "my.requestmemory", "my.requestgpus"),
    ),
    "have your script encrypt its files": ("encrypt_execute_directory",),
    "use PRE_SKIP in a DAG": ("skip_if_dataflow",),
    "use transfer_output_remaps": ("output_directory",),
    "use RSL with start_time": (
        *("deferral_time", "cron_minute", "cron_hour"),
        *("cron_day_of_month", "cron_month", "cron_day_of_week"),
    ),
    "use a DAG with a POST script": ("success_exit_code",),
    "for a time limit, use allowed_execute_duration": (
        *("periodic_remove", "periodic_hold"),
        *("my.periodicremove", "my.periodichold"),
    ),
    "use RSL with file_stage_out": ("output_destination",),
    "list whole folders": ("preserve_relative_paths",),
    "use NOOP in a DAG": ("noop_job",),
}
REFUSED = {name: hint for hint, names in _REFUSED_BY_HINT.items() for name in names}
# These values are accepted silently, because they request what gramway does anyway.
_DEFAULTS = {
    **dict.fromkeys(["stream_input", "stream_output", "stream_error", "nice_user"], "false"),
    **dict.fromkeys(["periodic_remove", "periodic_hold", "on_exit_hold", "noop_job"], "false"),
    **dict.fromkeys(["preserve_relative_paths", "copy_to_spool", "leave_in_queue"], "false"),
    **dict.fromkeys(["max_retries", "success_exit_code"], "0"),
    **dict.fromkeys(["use_scitokens", "encrypt_execute_directory", "skip_if_dataflow"], "false"),
    **dict.fromkeys(["my.periodicremove", "my.periodichold", "my.onexithold"], "false"),
    **dict.fromkeys(["on_exit_remove", "my.onexitremove"], "true"),
    "when_to_transfer_output": "on_exit",
}


def bulk_requests_of(
    statements: list[Statement], context: SubmitContext, notify: Notify
) -> Iterator[BulkRequest]:
    """Yield a request for each queued job, and report each warning once. Raises `GramError`."""
    used, in_ads, notify = set[str](), set[str](), without_repeats(notify)
    defined: Mapping[str, Macro] = {}
    for line, macros in queued_jobs(statements, context, used):
        commands = JobCommands(macros, line, notify)
        for name in (name for name in (*_DEFAULTS, *REFUSED) if name in commands):
            if commands.text(name).lower() in ("", _DEFAULTS.get(name)):
                continue
            if name in REFUSED:
                written = _as_written(macros.table[name].name) if name.startswith("my.") else name
                raise commands.line(name).error(
                    f"{written} is not supported; {REFUSED[name]}, or remove it"
                )
            commands.warn(name, f"{name} is ignored")
        translator = JobTranslator(commands, context)
        yield translator.bulk_request()
        in_ads.update(name for tree in translator.ad.values() for name in names_in(tree))
        defined = macros.table
    for key, macro in defined.items():
        is_custom = key.startswith("my.")
        is_used = key[3:] in in_ads if is_custom else key in used
        if macro.text and macro.line.number and key not in context.before and not is_used:
            hint = "" if key in SUPPORTED or is_custom else did_you_mean(key, SUPPORTED)
            name = _as_written(macro.name)
            notify(
                macro.line.locate(
                    f"{name} is ignored: it is not a supported command, and no macro uses it{hint}"
                )
            )


def _as_written(name: str) -> str:
    return re.sub(r"(?i)^my\.", "+", name)
