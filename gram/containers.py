"""The image in which a job runs, and the images that a service allows."""

import os
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from gram.file_attributes import FileAttributes
from gram.locations import CacheUrl, Url
from rsl.errors import is_plain_text

#: The runtime fetches an image with one of these schemes itself.
REGISTRY_SCHEMES = ("docker://", "oras://", "library://")
#: Apptainer puts the command that an image runs by default at this path.
DEFAULT_PROGRAM = "/.singularity.d/runscript"
#: A file with this suffix is an image's folder, packed for sending.
PACKED_SUFFIX = ".tar"
#: In a service's list of images, this word allows those that the site fetches for a job.
SENT = "sent"

Image = str | Path | Url  # a name in a registry, a path at the site, or a file to fetch


def is_in_registry(text: str) -> bool:
    return text.lower().startswith(REGISTRY_SCHEMES)


def read_image(files: FileAttributes) -> Image | None:
    """Return the image of a request, if it has one, or raise `GramError`."""
    attributes, name = files.attributes, "container_image"
    if (text := attributes.text(name)) is None:
        return None
    if is_in_registry(text.strip()):
        scheme, _, rest = text.strip().partition("://")
        if not (rest and is_plain_text(rest)) or " " in rest:
            attributes.refuse(name, "is not the name of an image; write docker://NAME:TAG")
        return f"{scheme.lower()}://{rest}"
    image = files.one_file(name, text)
    if isinstance(image, CacheUrl):
        attributes.refuse(name, "cannot be in the cache; give a path, a URL or docker://NAME")
    return Path(os.path.normpath(image)) if isinstance(image, Path) else image


def is_allowed(image: Image, patterns: Iterable[str]) -> bool:
    """True if a service with these patterns for its images runs this one."""
    name = SENT if isinstance(image, Url) else str(image)
    leads_out = ".." in name.split("/")
    return any(
        pattern == "*" or (fnmatchcase(name, pattern) and not leads_out) for pattern in patterns
    )
