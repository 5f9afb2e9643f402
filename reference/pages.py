"""The generated parts by the names of their blocks, and the pages that need rewriting."""

from pathlib import Path

from reference import commands, limits, settings, tables
from reference.markdown import fill_blocks

DOCS = Path(__file__).parent.parent / "docs"

_PARTS = {
    "attributes": tables.attributes,
    "commands": commands.reference,
    "errors": tables.errors,
    "lifecycle": tables.lifecycle,
    "metrics": tables.metrics,
    "settings": settings.reference,
    "sizes": limits.sizes,
    "waits": limits.waits,
}


def outdated() -> dict[Path, str]:
    """Return the pages whose generated parts are out of date, each with its correct text."""
    pages = {path: fill_blocks(path.read_text(), _PARTS) for path in DOCS.glob("*.md")}
    return {path: text for path, text in pages.items() if text != path.read_text()}
