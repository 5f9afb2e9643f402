"""A principal: who makes a request, and what they may do, however they have logged in."""

from dataclasses import dataclass

from gatekeeper.auth.audit import AuditEntry
from gatekeeper.auth.rights import Right
from gatekeeper.config.mapping import Caller
from gatekeeper.net.connection import SecureConnection
from gsi.credential import Credential
from gsi.trust import Peer


@dataclass(frozen=True)
class Principal:
    caller: Caller
    rights: frozenset[Right]
    connection: SecureConnection
    audit_entry: AuditEntry  # for the request that the principal is making
    peer: Peer | None = None  # the certificates with which it has logged in, if any
    account: str | None = None  # the account that it asks for, if not its default one
    credential: Credential | None = None  # the proxy that it delegates to a new job, if any
    storage_token: str = ""  # the token that it gives to a new job, if any

    @property
    def identity(self) -> str:
        return self.caller.identity
