"""A submit file's jobs, with a word on each command that is not honoured."""

import re
from collections.abc import Callable, Iterator

from clients.condor.classad.syntax import names_in
from clients.condor.commands import Commands
from clients.condor.macros import Macro
from clients.condor.statements import Setting, Statement, queued
from clients.condor.translator import Translation
from clients.jobs.bulk_submitter import Order
from clients.lines import Line
from clients.terminal.progress import once_each
from rsl.errors import did_you_mean
from rsl.tree import Request

HONOURED = (
    *("executable", "arguments", "environment", "getenv", "input", "output", "error", "log"),
    *("initialdir", "remote_initialdir", "universe", "machine_count", "jar_files", "java_vm_args"),
    *("grid_resource", "grid_type", "globus_scheduler", "globus_rsl", "requirements", "rank"),
    *("request_cpus", "request_memory", "request_disk", "request_gpus", "image_size", "priority"),
    *("should_transfer_files", "transfer_executable", "transfer_input", "transfer_output"),
    *("transfer_error", "transfer_input_files", "transfer_output_files", "transfer_output_remaps"),
    *("hold", "batch_name", "accounting_group", "notification", "notify_user"),
    *("allowed_job_duration", "allowed_execute_duration"),
)
_PERIODS = ("minute", "hour", "day_of_month", "month", "day_of_week")


def _attributes(*names: str) -> list[str]:
    """Return the keys of attributes that a file sets as `+Name` or `MY.Name`."""
    return [f"my.{name.lower()}" for name in names]


# Without these a job would do something else, so that a notice is not enough.
REFUSED = {
    **dict.fromkeys(
        [
            "container_image",
            "docker_image",
            *_attributes("SingularityImage", "ContainerImage", "DockerImage"),
        ],
        "start the container from your script",
    ),
    **dict.fromkeys(
        [
            "max_retries",
            "retry_until",
            "on_exit_remove",
            "on_exit_hold",
            "retry_request_memory",
            *_attributes("JobMaxRetries", "OnExitRemove", "OnExitHold"),
        ],
        "use a DAG with RETRY",
    ),
    **dict.fromkeys(
        [
            "checkpoint_exit_code",
            "transfer_checkpoint_files",
            "checkpoint_destination",
            *_attributes(
                "SuccessCheckpointExitCode",
                "SuccessCheckpointExitSignal",
                "CheckpointExitCode",
                "WantFTOnCheckpoint",
            ),
        ],
        "have your script start the program again after each checkpoint",
    ),
    **dict.fromkeys(
        [*_attributes("PreCmd", "PostCmd"), "tool_daemon_cmd"], "run that command from your script"
    ),
    **dict.fromkeys(["stack_size", "core_size"], "use ulimit in your script"),
    **dict.fromkeys(
        [
            "require_gpus",
            "cuda_version",
            "gpus_minimum_capability",
            "gpus_maximum_capability",
            "gpus_minimum_memory",
            "gpus_minimum_runtime",
        ],
        "choose a queue with such GPUs by -x or requirements",
    ),
    **dict.fromkeys(
        [
            "use_oauth_services",
            "use_scitokens",
            "scitokens_file",
            "public_input_files",
            "transfer_plugins",
        ],
        "list what the job needs in transfer_input_files",
    ),
    **dict.fromkeys(["concurrency_limits", "concurrency_limits_expr"], "use a DAG with MAXJOBS"),
    **dict.fromkeys(
        _attributes(
            "Cmd",
            "Args",
            "Arguments",
            "Env",
            "Environment",
            "Iwd",
            "In",
            "Out",
            "Err",
            "TransferInput",
            "TransferOutput",
            "TransferOutputRemaps",
            "RequestCpus",
            "RequestMemory",
            "RequestGpus",
        ),
        "write it as a command, with no +",
    ),
    "encrypt_execute_directory": "have your script encrypt its files",
    "skip_if_dataflow": "use PRE_SKIP in a DAG",
    "output_directory": "use transfer_output_remaps",
    **dict.fromkeys(
        ["deferral_time", *(f"cron_{each}" for each in _PERIODS)], "use RSL with start_time"
    ),
    "success_exit_code": "use a DAG with a POST script",
    **dict.fromkeys(
        ["periodic_remove", "periodic_hold", *_attributes("PeriodicRemove", "PeriodicHold")],
        "for a limit of time, use allowed_execute_duration",
    ),
    "output_destination": "use RSL with file_stage_out",
    "preserve_relative_paths": "list whole folders",
    "noop_job": "use NOOP in a DAG",
}
# What these values ask for happens anyway.
_USUAL = {
    **dict.fromkeys(["stream_input", "stream_output", "stream_error", "nice_user"], "false"),
    **dict.fromkeys(["periodic_remove", "periodic_hold", "on_exit_hold", "noop_job"], "false"),
    **dict.fromkeys(["preserve_relative_paths", "copy_to_spool", "leave_in_queue"], "false"),
    **dict.fromkeys(["max_retries", "success_exit_code"], "0"),
    **dict.fromkeys(["use_scitokens", "encrypt_execute_directory", "skip_if_dataflow"], "false"),
    **dict.fromkeys(_attributes("PeriodicRemove", "PeriodicHold", "OnExitHold"), "false"),
    **dict.fromkeys(["on_exit_remove", *_attributes("OnExitRemove")], "true"),
    "when_to_transfer_output": "on_exit",
}


def orders_of(
    statements: list[Statement],
    setting: Setting,
    tell: Callable[[str], object],
    *,
    checks_files: bool = True,
    more: tuple[Request, ...] = (),
) -> Iterator[Order]:
    """Raises `GramError`. `tell` hears each notice once."""
    used, in_ads, tell = set[str](), set[str](), once_each(tell)

    def notice(line: Line, words: str) -> None:
        tell(line.says(words))

    defined: dict[str, Macro] = {}
    for line, macros in queued(statements, setting, used):
        given = Commands(macros, line)
        for name in (name for name in (*_USUAL, *REFUSED) if name in given):
            if given.text(name).lower() in ("", _USUAL.get(name)):
                continue
            if name in REFUSED:
                line = given.line(name)
                written = _as_written(macros.table[name].name) if name.startswith("my.") else name
                raise line.fault(f"{written} cannot be honoured; {REFUSED[name]}, or remove it")
            notice(given.line(name), f"{name} is not honoured")
        translation = Translation(
            given, setting.folder, notice, checks_files=checks_files, more=more
        )
        yield translation.order()
        in_ads.update(
            name for each in translation.ad.attributes.values() for name in names_in(each)
        )
        defined = macros.table  # type: ignore[assignment]
    for key, macro in defined.items():
        is_custom = key.startswith("my.")
        if (
            macro.text
            and macro.line.number
            and key not in setting.before
            and (key[3:] not in in_ads if is_custom else key not in used)
        ):
            hint = "" if key in HONOURED or is_custom else did_you_mean(key, HONOURED)
            name = _as_written(macro.name)
            notice(macro.line, f"{name} is not honoured here, and nothing refers to it{hint}")


def _as_written(name: str) -> str:
    return re.sub(r"(?i)^my\.", "+", name)
