"""Coverage-guided fuzzing of the parsers that users and unauthenticated callers can reach.

    python -m bench.fuzz TARGET [libFuzzer's flags, or a saved input to replay]

A target is a module with the functions `fuzz` and `seeds`. It may refuse its input in the one way
that its callers expect. Any other exception, and any result that does not survive a round trip, is
a finding.
"""

import tempfile
from pathlib import Path

_TEMPORARY = tempfile.TemporaryDirectory(prefix="fuzz-")
FOLDER = Path(_TEMPORARY.name).resolve()
