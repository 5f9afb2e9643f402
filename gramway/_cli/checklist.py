"""The list of checks that `gramway check` and `gramway admin check` print."""

from gatekeeper.errors import SiteError
from gram.errors import GramError
from gram.steps import Steps
from gsi.errors import GsiError
from rsl.errors import printable


class Checklist:
    """A runner of checks, which prints a line for each and stops at the first failure."""

    _title = ""  # the title of the current check

    def run(self, steps: Steps) -> int:
        """Run the checks, and return the exit status."""
        for self._title, step in steps:
            try:
                result = step()
            except (GramError, GsiError, SiteError) as error:
                self._print("FAIL", str(error))
                return 1
            except OSError as error:
                self._print(
                    "FAIL", f"{error}; restore the file, or run this as a user who may read it"
                )
                return 1
            self._print("ok", result)
        return 0

    def warn(self, text: str) -> None:
        self._print("warn", text)

    def trace(self, text: str) -> None:
        self._print("", text)

    def _print(self, verdict: str, text: str) -> None:
        print(printable(f"{verdict:4}  {self._title:11}  {text}"))
