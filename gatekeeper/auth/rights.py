"""The kinds of operation, and which of them a proxy or a token allows."""

import enum

from gatekeeper.config.mapping import Caller


class Right(enum.Enum):
    """A kind of operation, with its words for a refusal and the scope that a token needs for it."""

    ASK = "ask about the site", None  # Any scope of the others is enough.
    STATUS = "read a job's status", "compute.read"
    FOLLOW = "list or follow jobs", "compute.read"
    OUTPUT = "read a job's output", "compute.read"
    READ_FILES = "read a job's files", "compute.read"
    CANCEL = "cancel a job", "compute.cancel"
    CLEAN = "clean a job", "compute.cancel"
    CONTROL = "change a job", "compute.modify"
    COLLECT = "confirm that you have a job's results", "compute.modify"
    CHANGE_FILES = "change a job's files", "compute.modify"
    REDIRECT = "redirect output", "compute.modify"
    SUBMIT = "submit jobs", "compute.create"

    def __init__(self, words: str, scope: str | None) -> None:
        self.words, self.scope = words, scope

    @property
    def acts_as_account(self) -> bool:
        """True if owning the job is not enough: the owner must still be mapped to its account."""
        return self not in (Right.STATUS, Right.CANCEL, Right.FOLLOW)


ALL_RIGHTS = frozenset(Right)

# Every job holds a limited proxy. Stock Globus allows it nearly everything over GRAM, but it must
# not be able to start other jobs or to have files written.
LIMITED_OVER_GRAM = ALL_RIGHTS - {Right.SUBMIT, Right.REDIRECT}
LIMITED_OVER_HTTPS = frozenset({Right.STATUS, Right.CANCEL})

_SCITOKENS_SCOPES = {
    "condor:/READ": ("compute.read",),
    "condor:/WRITE": ("compute.create", "compute.modify", "compute.cancel"),
}


def rights_of_token(caller: Caller) -> frozenset[Right]:
    """Return what a token allows. If it has any capability, even for storage, scopes decide."""
    if not caller.has_capability:
        return ALL_RIGHTS if caller.groups or not caller.is_from_grid else frozenset()
    scopes = {name for scope in caller.scopes for name in _SCITOKENS_SCOPES.get(scope, [scope])}
    rights = frozenset(right for right in Right if right.scope in scopes)
    return rights | {Right.ASK} if rights else rights
