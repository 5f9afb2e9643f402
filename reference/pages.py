"""Which part goes under which name."""

from pathlib import Path

from reference import commands, limits, settings, tables
from reference.markdown import filled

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
    """With the text that each should have."""
    due = {path: filled(path.read_text(), _PARTS) for path in DOCS.glob("*.md")}
    return {path: text for path, text in due.items() if text != path.read_text()}
