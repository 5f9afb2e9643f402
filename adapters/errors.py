"""The two ways in which a scheduler fails to do as asked. They must never be confused."""


class Refused(Exception):
    """The scheduler was asked, and said no. The text reaches the job's owner."""


class Unavailable(Exception):
    """The scheduler could not be asked, or its answer was lost. We will ask again."""


class Unsupported(Refused):
    """An attribute that a service cannot honour, and words that read after its name."""

    def __init__(self, attribute: str, complaint: str) -> None:
        super().__init__(f"{attribute} {complaint}")
        self.attribute, self.complaint = attribute, complaint


class Barred(Unavailable):
    """Asking again will not help until someone has mended a key or a setting."""


class NotInstalled(Unavailable):
    def __init__(self, program: object, cause: object) -> None:
        cure = "the site's admin should check the service's PATH, or its script's first line"
        super().__init__(f"cannot run {program} ({cause}); {cure}")
