"""The errors of adapters. A refusal must never be confused with an unavailable scheduler."""


class Refused(Exception):
    """The scheduler received the request and refused it. The job's owner sees the message."""


class Unavailable(Exception):
    """The scheduler could not be reached, or its reply was lost. gramway will retry."""


class Unsupported(Refused):
    """A service does not support an attribute. In the message, `detail` follows its name."""

    def __init__(self, attribute: str, detail: str) -> None:
        super().__init__(f"{attribute} {detail}")
        self.attribute, self.detail = attribute, detail


class Misconfigured(Unavailable):
    """A retry will not help until someone has fixed a key or a setting."""


class NotInstalled(Unavailable):
    """One of the scheduler's commands, or the adapter's script, could not be started."""

    def __init__(self, program: object, cause: object) -> None:
        hint = "the site's admin should check the service's PATH, or its script's first line"
        super().__init__(f"cannot run {program} ({cause}); {hint}")
