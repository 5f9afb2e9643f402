"""A principal: who makes a request, and what they may do, however they have logged in."""

import enum
from dataclasses import dataclass

from gatekeeper.auth.audit import AuditEntry
from gatekeeper.net.connection import SecureConnection
from gsi.credential import Credential
from gsi.trust import Peer


class Right(enum.Enum):
    """A kind of operation. The value describes it, for the message of a refusal."""

    STATUS = "read a job's status"
    CANCEL = "cancel a job"
    FOLLOW = "list or follow jobs"
    CONTROL = "change a job or read its output"
    FILES = "read or write a job's files"
    REDIRECT = "redirect output"
    SUBMIT = "submit jobs"

    @property
    def acts_as_account(self) -> bool:
        """True if owning the job is not enough: the owner must still be mapped to its account."""
        return self not in (Right.STATUS, Right.CANCEL, Right.FOLLOW)


ALL_RIGHTS = frozenset(Right)

# Every job holds a limited proxy. Stock Globus allows it nearly everything over GRAM, but it must
# not be able to start other jobs or to have files written.
LIMITED_OVER_GRAM = ALL_RIGHTS - {Right.SUBMIT, Right.REDIRECT}
LIMITED_OVER_HTTPS = frozenset({Right.STATUS, Right.CANCEL})


@dataclass(frozen=True)
class Principal:
    identity: str
    rights: frozenset[Right]
    connection: SecureConnection
    audit_entry: AuditEntry  # for the request that the principal is making
    peer: Peer | None = None  # the certificates with which it has logged in, if any
    account: str | None = None  # the account that it asks for, if not its default one
    credential: Credential | None = None  # the proxy that it delegates to a new job, if any
