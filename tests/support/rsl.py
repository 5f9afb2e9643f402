"""Helpers that write RSL."""

import os
from pathlib import Path

from gram.locations import encode_path

KEPT = "(stdout=$(GLOBUS_CACHED_STDOUT))(stderr=$(GLOBUS_CACHED_STDERR))"


def q(text):
    """Quote for RSL."""
    return '"' + str(text).replace('"', '""') + '"'


def sh(script, more=""):
    """Return the RSL of a job that runs a shell script in the test's own folder."""
    return f"&(executable=/bin/sh)(arguments=-c {q(script)})(directory={q(Path.cwd())}){more}"


def here(name):
    """Return the RSL value for the URL of a file in the test's folder, served by the client."""
    return f"$(GLOBUSRUN_GASS_URL)#{q(encode_path(os.path.join(os.getcwd(), name)))}"
