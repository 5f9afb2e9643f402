"""The error for a problem that the site's admin must fix."""


class SiteError(Exception):
    """A problem with a site's settings, files or host. The message says why, and how to fix it."""
