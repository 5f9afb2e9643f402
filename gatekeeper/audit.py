"""The audit log: one line of JSON for each request that is allowed or denied."""

import json
import logging
from dataclasses import dataclass
from datetime import UTC, datetime
from logging.handlers import WatchedFileHandler
from pathlib import Path

from gatekeeper.accounts import own_account
from gatekeeper.errors import SiteError
from gram.errors import Code, GramError

log = logging.getLogger(__name__)

FORMAT = 1


@dataclass
class Visit:
    """What is known of a request so far."""

    address: str
    identity: str | None = None
    action: str | None = None
    account: str | None = None
    job: int | None = None


class Audit:
    def __init__(self, path: Path) -> None:
        try:
            self._file = WatchedFileHandler(path, encoding="ascii")  # it follows logrotate
        except OSError as error:
            cure = f"let the account {own_account().name} write it, or change audit_log"
            raise SiteError(f"cannot write {path}: {error.strerror}; {cure}") from None

    def record(self, visit: Visit, refusal: GramError | None = None) -> None:
        is_denied = refusal is not None and refusal.code != Code.DRY_RUN
        line = {
            "format": FORMAT,
            "time": datetime.now(UTC).isoformat("T", "milliseconds"),
            "decision": "deny" if is_denied else "allow",
            **vars(visit),
            "code": refusal.code if refusal else None,
            "reason": str(refusal) if refusal else None,
        }
        try:
            self._file.emit(logging.makeLogRecord({"msg": json.dumps(line)}))
        except OSError as error:
            log.error("cannot write the audit log: %s", error.strerror)
        if is_denied:
            log.info("refused %s at %s: %s", visit.identity or "a stranger", visit.address, refusal)
