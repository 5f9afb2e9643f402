"""The audit log: one line of JSON for each request that is allowed or denied."""

import json
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from gatekeeper.errors import SiteError
from gatekeeper.launcher.accounts import own_account
from gram.errors import Code, GramError
from gsi.masking import without_secrets, without_url_secrets

log = logging.getLogger(__name__)

FORMAT = 1


@dataclass
class AuditEntry:
    """The details of one request, which are filled in as they become known."""

    address: str
    identity: str | None = None
    action: str | None = None
    account: str | None = None
    job: int | None = None
    is_recorded: bool = False


class AuditLog:
    """The writer of the audit log. It also logs each denial in the site's ordinary log."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.on_decision: Callable[[str], object] = lambda _: None
        try:
            self._append(b"")
        except OSError as error:
            hint = f"let the account {own_account().name} write it, or change audit_log"
            raise SiteError(f"cannot write {path}: {error.strerror}; {hint}") from None

    @contextmanager
    def recording(self, entry: AuditEntry) -> Iterator[None]:
        """Record a request as denied if `GramError` is raised inside this, or else as allowed."""
        try:
            yield
        except GramError as error:
            self.record(entry, error)
            raise
        except Exception as error:
            is_allowed = isinstance(error, ConnectionError)  # The client has only disconnected.
            self.record(entry, None if is_allowed else GramError(Code.SITE_FAULT))
            raise
        self.record(entry)

    def record(self, entry: AuditEntry, error: GramError | None = None) -> None:
        """Write a request's line, unless it has one already."""
        if entry.is_recorded:
            return
        entry.is_recorded = True
        is_denied = error is not None and error.code != Code.DRY_RUN
        line = {
            "format": FORMAT,
            "time": datetime.now(UTC).isoformat("T", "milliseconds"),
            "decision": "deny" if is_denied else "allow",
            "address": entry.address,
            "identity": entry.identity,
            "action": entry.action and without_url_secrets(entry.action),
            "account": entry.account,
            "job": entry.job,
            "code": error.code if error else None,
            "reason": without_secrets(str(error)) if error else None,
        }
        self.on_decision(str(line["decision"]))
        try:
            self._append(f"{json.dumps(line)}\n".encode())
        except OSError as write_error:
            log.error("cannot write the audit log: %s", write_error.strerror)
        if is_denied:
            prefix = f"job {entry.job}: " if entry.job else ""
            caller = entry.identity or "an unknown caller"
            log.info("%srefused %s at %s: %s", prefix, caller, entry.address, error)

    def _append(self, data: bytes) -> None:
        """Open the file and append to it. That is as cheap as checking for log rotation."""
        descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            os.write(descriptor, data)
        finally:
            os.close(descriptor)
