"""HTCondor's submit commands, by what gramway does with them. `my.name` is a file's `+Name`."""

import re

from gram.job_rules import RULES

GPU_LIMITS = {
    "gpus_minimum_capability": "Capability >=",
    "gpus_maximum_capability": "Capability <=",
    "gpus_minimum_memory": "GlobalMemoryMb >=",
    "gpus_minimum_runtime": "MaxSupportedVersion >=",
    "cuda_version": "MaxSupportedVersion >=",
}
HOLD_DETAILS = tuple(
    f"{rule}_{detail}"
    for rule in ("on_exit_hold", "periodic_hold")
    for detail in ("reason", "subcode")
)

SUPPORTED = (
    *("executable", "arguments", "environment", "getenv", "input", "output", "error", "log"),
    *("initialdir", "remote_initialdir", "universe", "machine_count", "jar_files", "java_vm_args"),
    *("grid_resource", "grid_type", "globus_scheduler", "globus_rsl", "requirements", "rank"),
    *("request_cpus", "request_memory", "request_disk", "request_gpus", "image_size", "priority"),
    *("should_transfer_files", "transfer_executable", "transfer_input", "transfer_output"),
    *("transfer_error", "transfer_input_files", "transfer_output_files", "transfer_output_remaps"),
    *("hold", "batch_name", "accounting_group", "notification", "notify_user", "shell"),
    *("allowed_job_duration", "allowed_execute_duration", "stream_output", "stream_error"),
    *("container_image", "docker_image", "transfer_container", "batch_queue", "batch_project"),
    *("max_retries", "success_exit_code", "checkpoint_exit_code", "transfer_checkpoint_files"),
    *("require_gpus", *GPU_LIMITS, *RULES, *HOLD_DETAILS),
)
# Most commands can also be written without their underscores. These are the other spellings.
SPELLINGS = {
    "arguments": ("args",),
    "environment": ("env",),
    "input": ("stdin",),
    "output": ("stdout",),
    "error": ("stderr",),
    "initialdir": ("initial_dir", "iwd"),
    "log": ("userlog",),
    "priority": ("prio",),
    "rank": ("preferences",),
    "machine_count": ("node_count",),
    "java_vm_args": ("java_vm_arguments",),
    "batch_name": ("jobbatchname",),
    "transfer_output_files": ("my.transferoutput",),
    "container_image": ("my.containerimage",),
    "docker_image": ("my.dockerimage",),
    "checkpoint_exit_code": ("my.successcheckpointexitcode", "my.checkpointexitcode"),
    **{name: (f"my.{name.replace('_', '')}",) for name in ("require_gpus", *RULES, *HOLD_DETAILS)},
}

# A job would behave differently without these commands, so each is an error and not a warning.
# Each key is the hint for its commands.
_REFUSED_BY_HINT = {
    "raise request_memory": ("retry_request_memory",),
    "have the program exit with checkpoint_exit_code": ("my.successcheckpointexitsignal",),
    "copy checkpoints to a URL with -x and file_sync_out": ("checkpoint_destination",),
    "use periodic_hold with periodic_release": ("periodic_vacate",),
    "run that command from your script": ("my.precmd", "my.postcmd", "tool_daemon_cmd"),
    "use ulimit in your script": ("stack_size", "core_size"),
    "list what the job needs in transfer_input_files": (
        *("use_oauth_services", "use_scitokens", "scitokens_file"),
        *("public_input_files", "transfer_plugins"),
    ),
    "use a DAG with MAXJOBS": ("concurrency_limits", "concurrency_limits_expr"),
    "write it as a command, with no +": (
        *("my.cmd", "my.args", "my.arguments", "my.env", "my.environment", "my.iwd", "my.in"),
        *("my.out", "my.err", "my.transferinput", "my.transferoutputremaps"),
        *("my.requestcpus", "my.requestmemory", "my.requestgpus"),
    ),
    "have your script encrypt its files": ("encrypt_execute_directory",),
    "use PRE_SKIP in a DAG": ("skip_if_dataflow",),
    "use transfer_output_remaps": ("output_directory",),
    "use RSL with start_time": (
        *("deferral_time", "cron_minute", "cron_hour"),
        *("cron_day_of_month", "cron_month", "cron_day_of_week"),
    ),
    "use RSL with file_stage_out": ("output_destination",),
    "list whole folders": ("preserve_relative_paths",),
    "use NOOP in a DAG": ("noop_job",),
}
REFUSED = {name: hint for hint, names in _REFUSED_BY_HINT.items() for name in names}

# These values are accepted silently, because they request what gramway does anyway.
DEFAULTS = {
    **dict.fromkeys(["stream_input", "nice_user", "noop_job", "skip_if_dataflow"], "false"),
    **dict.fromkeys(["preserve_relative_paths", "copy_to_spool", "leave_in_queue"], "false"),
    **dict.fromkeys(["use_scitokens", "encrypt_execute_directory"], "false"),
    **dict.fromkeys(["docker_override_entrypoint", "my.wantftoncheckpoint"], "true"),
    "when_to_transfer_output": "on_exit",
}

# HTCondor's other commands tune HTCondor itself, or are for universes that gramway refuses.
_IGNORED = """
    accounting_group_user append_files compress_files coresize cron_prep_time cron_window
    dagman_log deferral_prep_time deferral_window description dont_encrypt_input_files
    dont_encrypt_output_files email_attributes encrypt_input_files encrypt_output_files
    erase_output_and_error_on_restart fetch_files file_remaps hold_kill_sig job_ad_information_attrs
    job_lease_duration job_machine_attrs job_machine_attrs_history_length job_max_vacate_time
    keep_claim_idle kill_sig kill_sig_timeout load_profile local_files log_xml manifest manifest_dir
    match_list_length materialize_max_idle max_idle max_job_retirement_time max_materialize
    max_transfer_input_mb max_transfer_output_mb next_job_start_delay noop_job_exit_code
    noop_job_exit_signal remove_kill_sig rendezvousdir run_as_owner skip_filechecks starter_debug
    starter_log submit_event_notes ulog_execute_attrs use_x509userproxy want_graceful_removal
    want_io_proxy x509userproxy delegate_job_gsi_credentials_lifetime
"""
_IGNORED_PREFIXES = "(arc|aws|azure|batch|buffer|container|docker|ec2|gce|tool_daemon|vm|xen)_"
_REAL = {name.replace("_", "") for name in [*SUPPORTED, *REFUSED, *DEFAULTS, *_IGNORED.split()]}


def is_real(name: str) -> bool:
    """True if HTCondor has a command of this lower-case name, so that it is no typing error."""
    is_spelling = any(name in spellings for spellings in SPELLINGS.values())
    return name.replace("_", "") in _REAL or is_spelling or bool(re.match(_IGNORED_PREFIXES, name))
