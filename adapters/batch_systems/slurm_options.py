"""The options of `sbatch` for a job."""

import math
import os
import re
import time

from adapters.base import BatchJob
from adapters.units import minutes

_MAIL_TYPES = {"execution": "BEGIN", "termination": "END", "abort": "FAIL"}
_EXPORT_NONE = re.compile(r"--export[= ] *NONE\b", re.IGNORECASE)
_LISTS = ("gres", "dependency", "mail-type")  # A script's own values are added to gramway's.


def sbatch_options(job: BatchJob) -> list[str]:
    """Return the options. gramway's come last, so that they override those that are passed on."""
    options = _own_options(job)
    for option in job._passed_options:
        if (name := option.name.removeprefix("--")) in _LISTS and options[name]:
            options[name] = f"{options[name]},{option.value}"
    # An unknown option may take the next word for its value, so a spare `--parsable` follows it.
    passed = [*job._passed_words, "--parsable"] if job._passed_options else []
    words = (f"--{name}={value}" for name, value in options.items() if value)
    return [*passed, *words, "--requeue" if job.requeue else "--no-requeue"]


def _own_options(job: BatchJob) -> dict[str, object]:
    # The start time is given relative to now, so that time zones do not matter.
    delay = job.start_time and max(0, round(job.start_time.timestamp() - time.time() + 0.5))
    script, after = job._script, [job_id.partition(";")[0] for job_id in job._after]
    return {
        "job-name": job.name or job.tag,
        "comment": not job._passes("--comment") and job.tag,  # The script's name has the tag too.
        "export": _export(job),
        "chdir": script and job.directory,
        "output": (script and not job._packs and script.stdout) or os.devnull,
        "error": script and not job._packs and script.stderr,
        "open-mode": script and script.appends and "append",
        "array": job._is_native_array and job._pack_range,
        "ntasks": job._has_count and job.count,
        "nodes": job.host_count,
        "ntasks-per-node": job.count_per_host,
        "cpus-per-task": job.cpus,
        "partition": job.queue,
        "account": job.project,
        "qos": job.qos,
        "constraint": job.constraint,
        "reservation": job.reservation,
        "time": job.wall_seconds and minutes(job.wall_seconds),
        "mem": job.host_megabytes and f"{job.host_megabytes}M",
        "mem-per-cpu": job._megabytes and f"{math.ceil(job._megabytes / (job.cpus or 1))}M",
        "gres": job.gpus and ":".join(filter(None, ["gpu", job.gpu_type, str(job.gpus)])),
        "tmp": job.disk_megabytes and f"{job.disk_megabytes}M",
        "licenses": job.requested().get("licenses"),
        "nice": -job.priority,
        "begin": delay and f"now+{delay}",
        # With `afterok`, a job whose parent has failed would stay in the queue for ever.
        "dependency": after and ":".join(["afterany", *after]),
        "mail-user": job.email_address,
        "mail-type": ",".join(sorted(_MAIL_TYPES[event] for event in job.email_on)),
    }


def _export(job: BatchJob) -> str:
    if job._keeps_environment:
        return "ALL"
    # NONE runs the user's login on the node. Before 23.02, NIL does so too.
    return "NONE" if _EXPORT_NONE.search("\n".join(job.directives)) else "NIL"
