"""`gramway check` and `gramway admin check`: steps that stop at the first fault."""

import os
from argparse import Namespace

from gatekeeper.errors import SiteError
from gram.errors import Code, GramError
from gram.steps import Steps
from gsi.errors import GsiError
from rsl.errors import printable


class _Walk:
    _title = ""

    def take(self, steps: Steps) -> int:
        for self._title, step in steps:
            try:
                found = step()
            except (GramError, GsiError, SiteError) as fault:
                self._say("FAIL", str(fault))
                return 1
            except OSError as error:
                self._say("FAIL", f"{error}; restore it, or run this as whoever may read it")
                return 1
            self._say("ok", found)
        return 0

    def warn(self, text: str) -> None:
        self._say("warn", text)

    def trace(self, text: str) -> None:
        self._say("", text)

    def _say(self, verdict: str, text: str) -> None:
        print(printable(f"{verdict:4}  {self._title:11}  {text}"))


def check(given: Namespace) -> int:
    from gramway._cli.diagnosis import Diagnosis

    if not (site := given.site or os.environ.get("GRAMWAY_SITE")):
        raise GramError(Code.BAD_SERVICE_CONTACT, "name a site, or set GRAMWAY_SITE")
    walk = _Walk()
    return walk.take(
        Diagnosis(site, given.relations, given.patience, walk.warn, walk.trace).steps()
    )


def admin_check(given: Namespace) -> int:
    from gatekeeper.admin.site_check import Examination

    walk = _Walk()
    return walk.take(Examination(given.folder, given.account, walk.warn).steps())
