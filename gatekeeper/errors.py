"""Faults that an admin must mend."""


class SiteError(Exception):
    """The message names the cause and the cure."""
