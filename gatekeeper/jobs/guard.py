"""The permission checks before every operation, and the operation's line in the audit log."""

import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager
from dataclasses import dataclass

from gatekeeper.auth.audit import AuditLog
from gatekeeper.auth.authorization import Authorizer
from gatekeeper.auth.open_requests import OpenRequests
from gatekeeper.auth.principal import Principal
from gatekeeper.auth.rights import Right
from gatekeeper.config.settings import Settings
from gatekeeper.launcher.accounts import Account
from gatekeeper.store.errors import as_gram_errors
from gatekeeper.store.job_rows import NoSuchJob
from gatekeeper.store.store import Store
from gram.errors import Code, GramError
from jobmanager.model.job import ID_DIGITS, Job
from jobmanager.model.record import Files

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Guard:
    """The permission checks. An operation runs inside an `on_` method, which may refuse it."""

    settings: Settings
    store: Store
    authorizer: Authorizer
    open_requests: OpenRequests
    audit: AuditLog

    @asynccontextmanager
    async def on_job(self, principal: Principal, right: Right, job_id: int) -> AsyncIterator[Job]:
        """Allow an operation on one of the principal's jobs."""
        with self.audit.recording(principal.audit_entry), _as_site_fault(), as_gram_errors():
            job = await self.check_job(principal, right, job_id)
            self.audit.record(principal.audit_entry)  # The operation may take hours.
            account = job.spec.account if _uses_account(right, job) else None
            with self.watching(principal, account):
                yield job

    @asynccontextmanager
    async def on_site(self, principal: Principal, right: Right) -> AsyncIterator[None]:
        """Allow an operation that needs no particular job and no account."""
        entry = principal.audit_entry
        with self.audit.recording(entry), _as_site_fault(), as_gram_errors():
            self.check_site(principal, right)
            self.audit.record(entry)
            with self.watching(principal):
                yield

    @asynccontextmanager
    async def on_account(self, principal: Principal, right: Right) -> AsyncIterator[Account]:
        """Allow an operation as the principal's account. The audit log gets its outcome."""
        entry = principal.audit_entry
        with self.audit.recording(entry), _as_site_fault(), as_gram_errors():
            account = await self.account_for(principal, right)
            entry.account = account.name
            with self.watching(principal):
                yield account

    def watching(
        self, principal: Principal, account: str | None = None
    ) -> AbstractContextManager[None]:
        """Return a context that disconnects the principal if it is banned or loses the account."""
        return self.open_requests.watch(principal.connection, principal.caller, account)

    async def account_for(self, principal: Principal, right: Right) -> Account:
        """Return the account under which the principal's new jobs would run."""
        check_right(principal, right)
        reserves = right is Right.SUBMIT
        return await self.authorizer.account_for(
            principal.caller, principal.account, reserves=reserves
        )

    async def check_job(self, principal: Principal, right: Right, job_id: int) -> Job:
        """Return a job if the principal owns it and has this right to it."""
        job, entry = self.owned_job(principal.identity, job_id), principal.audit_entry
        entry.job, entry.account = job.id, job.spec.account
        check_right(principal, right)
        if _uses_account(right, job):
            await self.authorizer.check_may_act_as(principal.caller, job.spec.account)
        if right in (Right.READ_FILES, Right.COLLECT, Right.CHANGE_FILES):
            self.settings.check_confinement(job)
        return job

    def check_site(self, principal: Principal, right: Right) -> None:
        """Refuse a principal who lacks a right, or who has neither an account nor any job."""
        check_right(principal, right)
        try:
            self.authorizer.targets_of(principal.caller)
        except GramError:
            if not self.store.list_jobs(principal.identity):
                raise

    def owned_job(self, identity: str, job_id: int) -> Job:
        try:
            job = self.store.job(job_id)
        except NoSuchJob:
            raise GramError(
                Code.UNKNOWN_JOB,
                f"the job was not found at the site; check the contact (an ended job with no "
                f"results waiting is kept for {self.settings.keep_days:g} days)",
            ) from None
        if job.spec.identity != identity:
            hint = "use the proxy or the token that submitted it (GRAMWAY_LOGIN chooses one)"
            raise GramError(
                Code.NOT_THE_OWNER, f"the job is someone else's, not {identity}'s; {hint}"
            )
        return job

    def named_job(self, identity: str, digits: str) -> Job:
        """Return the one job of an identity whose id starts with these digits."""
        digits = digits.strip()
        lowest, highest = (int(digits.ljust(ID_DIGITS, filler)) for filler in "09")
        ids = [lowest] if lowest == highest else self.store.ids_between(identity, lowest, highest)
        if len(ids) > 1:
            message = f"several of your jobs have ids that start with {digits}; give more digits"
            raise GramError(Code.BAD_JOB_CONTACT, message)
        if not ids:
            message = f"no job of yours has an id that starts with {digits}"
            raise GramError(Code.UNKNOWN_JOB, message)
        return self.owned_job(identity, ids[0])


@contextmanager
def _as_site_fault() -> Iterator[None]:
    """Turn a bug into an error for the client. If its connection only closed, it would retry."""
    try:
        yield
    except (GramError, ConnectionError):
        raise
    except Exception:
        log.exception("unexpected error")
        message = "the site met an internal error, and may not have finished the request"
        raise GramError(Code.SITE_FAULT, f"{message}; tell its admin") from None


def _uses_account(right: Right, job: Job) -> bool:
    """True if an operation acts as the job's account, to which the owner must then be mapped."""
    if right in (Right.COLLECT, Right.CLEAN):  # Without files, these change only the job's record.
        return job.status.files is not Files.GONE or bool(job.subjobs)
    return right.acts_as_account


def check_right(principal: Principal, right: Right) -> None:
    if right in principal.rights:
        return
    if not principal.peer:
        scope = f"the scope {right.scope}" if right.scope else "a compute scope"
        message = f"your token needs {scope} to {right.words}; get a token that has it"
        raise GramError(Code.NOT_AUTHORIZED, message)
    code = Code.NOT_THE_OWNER if right is Right.REDIRECT else Code.NOT_AUTHORIZED
    raise GramError(
        code, f"a limited proxy cannot {right.words}; run grid-proxy-init for a full one"
    )
