"""The process that sets up and serves the personal site behind an `ssh://` address.

Started by: a command that needs the site and finds it stopped, with the site's plan as JSON.
Runs as:    the user. It becomes the site's launcher.
Owns:       the lock on `running.json`, which shows that the site runs.
If killed:  jobs go on at the cluster, and the next command starts the site again.

It prints the launcher's "ready" line. If it fails, the last line of its log has the cause.
"""

import fcntl
import json
import os
import shutil
import sys
from pathlib import Path
from typing import Any

from gass.files import atomic_write
from gatekeeper.admin import site_folder
from gatekeeper.admin.site_folder import toml_value
from gatekeeper.ca import users
from gatekeeper.config import settings_file
from gatekeeper.config.settings import FILE_NAME, FORMAT
from gatekeeper.errors import SiteError
from gatekeeper.launcher import process
from gram import ssh_site_files as files
from gram.contacts import THIS_MACHINE, ssh_destination


def main(folder: Path, plan: dict[str, Any]) -> int:
    running = (folder / files.RUNNING).open("a+")
    fcntl.flock(running, fcntl.LOCK_EX)  # An earlier site may be about to exit.
    site, port = folder / files.SITE, site_folder.free_port()
    if not site.exists():
        draft = site.with_suffix(".new")
        shutil.rmtree(draft, ignore_errors=True)
        site_folder.create(draft, port)
        draft.rename(site)
    with atomic_write(site / FILE_NAME, "start") as file:
        file.write(_settings_text(plan, port).encode())
    users.renew_due_users(settings_file.load(site))
    running.truncate(0)
    state = {"format": files.FORMAT, "port": port, "pid": os.getpid(), "plan": plan}
    running.write(json.dumps(state))
    running.flush()
    return process.serve(site)


def _settings_text(plan: dict[str, Any], port: int) -> str:
    """Return a gramway.toml with a service for each of the cluster's schedulers, and for fork."""
    cluster = plan["cluster"]
    top_level = {
        "format": FORMAT,
        "port": port,
        "ssh_address": plan["address"],
        "idle_seconds": plan["idle_seconds"],
        "login_seconds": plan["login_seconds"],
        **{
            name: settings_file.BOUNDS[name][1]
            for name in ("max_count", *settings_file.SIZE_LIMITS)
        },
        **({"default_service": cluster["schedulers"][0]} if cluster["schedulers"] else {}),
    }
    ssh = {"host": ssh_destination(plan["address"])[1], **{k: cluster[k] for k in ("user", "home")}}
    if scratch := cluster["scratch"]:
        ssh |= {"scratch": scratch, "jobs_folder": f"{scratch}/.gramway/remote"}
    service: dict[str, Any] = {"ssh": ssh}
    if runtime := cluster.get("runtime"):
        service["container"] = {"runtime": runtime}
    if plan["address"] == THIS_MACHINE:
        top_level["default_service"], service = "fork", {}
    for adapter in [*cluster["schedulers"], "fork"]:
        top_level[f"services.{adapter}"] = {"adapter": adapter, **service}
    lines = (f"{key} = {toml_value(value)}\n" for key, value in top_level.items())
    return "# gramway rewrites this file each time that it starts the site.\n" + "".join(lines)


if __name__ == "__main__":
    try:
        sys.exit(main(Path(sys.argv[1]), json.loads(sys.argv[2])))
    except (SiteError, OSError) as error:
        sys.exit(str(error))
