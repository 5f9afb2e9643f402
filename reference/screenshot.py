"""The README's picture: a real site's status page, after eight minutes of sample jobs."""

import random
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import gramway
from gatekeeper.admin.site_folder import free_port
from gatekeeper.ca import users
from gatekeeper.config import drains
from gatekeeper.faces.monitor.token import new_token
from lab import browser
from lab.ours import OurSite
from reference.pages import DOCS

_JOBS, _SECONDS = 200, 480
_WORK = """#!/bin/sh
for step in 1 2 3 4 5 6 7 8 9 10; do
  echo "percent=${step}0" >>"$GRAMWAY_PROGRESS"; sleep "$1"
done
exit "$2"
"""


def main() -> None:
    with ExitStack() as stack:
        folder, port = Path(stack.enter_context(tempfile.TemporaryDirectory())), free_port()
        site = stack.enter_context(OurSite(folder, f"monitor_port = {port}\nfork_slots = 12"))
        drains.drain(site.settings, "jobmanager-fork", "back at noon")
        clients = [stack.enter_context(_client(site, name)) for name in ("climate", "genomics")]
        _submit_for_a_while(clients, folder)
        with browser.chromium() as page:
            page.set_window_size(1280, 1150)
            page.get(
                f"http://127.0.0.1:{port}/{new_token(site.settings.state_folder)}/?span=10+minutes"
            )
            page.save_screenshot(DOCS / "status-page.png")
        for job in (job for client in clients for job in client.jobs()):
            job.cancel()


def _client(site: OurSite, name: str) -> gramway.Site:
    users.add_user(site.settings, name)
    proxy = site.environment(name)["X509_USER_PROXY"]
    return gramway.connect(site.address, proxy=proxy, trust=site.settings.trust_folder)


def _submit_for_a_while(clients: list[gramway.Site], folder: Path) -> None:
    generator, programs = (
        random.Random(1),
        [folder / name for name in ("ocean", "align", "assemble")],
    )
    for program in programs:
        program.write_text(_WORK)
        program.chmod(0o755)
    for number in range(_JOBS):
        generator.choice(clients).submit(
            executable=generator.choice(programs),
            arguments=[generator.randint(1, 5), int(number % 17 == 5)],
            max_wall_time=0.1 if number % 12 == 7 else 60,
        )
        time.sleep(_SECONDS / _JOBS)


if __name__ == "__main__":
    main()
