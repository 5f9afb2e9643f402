"""The end of an attempt, after which the job ends or the site starts it again.

A restart takes the job back to where it waited for its first approval. So each submission happens
at most once, and a job that has asked for no restart has only one.
"""

import time
from dataclasses import replace
from itertools import takewhile
from typing import NoReturn, Protocol

from gram.attempts import Attempt, wall_seconds_of
from gram.errors import Code, GramError
from gram.states import State
from gram.usage import Usage
from jobmanager.model.job import LOST_ID
from jobmanager.model.lifecycle import Event
from jobmanager.model.record import RuleState, RuleStatus
from jobmanager.model.reports import Report
from jobmanager.runners.manager_run import ManagerRun
from jobmanager.workspace.attempt_log import new_attempt, read_attempts
from jobmanager.workspace.exit_record import NO_ATTEMPTS_LEFT, ExitRecord

#: A job with checkpoints fails once it has been interrupted this often without saving one.
MAX_ATTEMPTS_WITHOUT_PROGRESS = 3


class Runner(Protocol):
    @property
    def submissions(self) -> int:
        """How often the job has been submitted."""

    def stop(self) -> bool:
        """Stop the job. Return True if nothing of it is running or can start."""


class Restarts:
    """The decisions about one job's attempts. Each follows from the job and its folder alone."""

    def __init__(self, run: ManagerRun, runner: Runner) -> None:
        self._run, self._runner, self._workspace = run, runner, run.workspace
        self._policy = run.workspace.description.restarts

    @property
    def has_finished(self) -> bool:
        """True if the program has exited by itself, and not at a checkpoint."""
        record = ExitRecord.find(self._workspace)
        return bool(record and record.is_normal_exit and not record.has_checkpoint)

    def note_attempts(self) -> None:
        """Store the attempts of a job that is running, or that its scheduler has requeued."""
        if self._run.job.spec.may_restart:
            self._store(self._logged())

    def note_failure(self) -> None:
        """Store the last attempt of a job that has been stopped for good."""
        if self._run.job.spec.may_restart and (attempts := self._logged()):
            reason = self._run.job.status.reason
            self._store(attempts if reason == NO_ATTEMPTS_LEFT else _ended(attempts, reason))

    def after_exit(self, record: ExitRecord, usage: Usage) -> None:
        """Report the job's exit, or start it again. Raises `GramError` if it has failed."""
        run, policy, exit_code = self._run, self._policy, record.exit_code()
        if not run.job.spec.may_restart:
            run.report_exit(exit_code, usage)
            return
        has_failed = not record.has_checkpoint and exit_code != policy.success_code
        *earlier, last = self._logged() or [self._unlogged()]
        last = replace(last, exit_code=exit_code, has_failed=has_failed)
        self._store((*earlier, replace(last, ended_at=last.ended_at or int(time.time()))))
        usage = usage.after(Usage(wall_seconds=wall_seconds_of(earlier)))
        if record.has_checkpoint and not self._can_restart:
            raise GramError(Code.SYSTEM_CANCELLED, NO_ATTEMPTS_LEFT)
        hold = None if record.has_checkpoint else self._hold_after_exit()
        if not (record.has_checkpoint or hold or self._wants_another_run(has_failed)):
            run.report_exit(exit_code, usage)
        elif not self._can_restart:
            run.report_exit(exit_code, usage, NO_ATTEMPTS_LEFT)
        elif self._runner.stop():  # The attempt may have left processes behind.
            self._restart(usage, hold)

    def after_interruption(self) -> None:
        """Stop an attempt that was killed or held, and start the job again if it may be."""
        run = self._run
        if not self._runner.stop():
            return
        status, state = run.job.status, run.job.status.rule_state
        hold = state if state and state.status == RuleStatus.HELD and state.hold_reason else None
        record = ExitRecord.find(self._workspace)
        if hold and record and self.has_finished:  # The hold has come too late.
            self.after_exit(record, record.usage(None))
            return
        attempts = self._logged() or ((self._unlogged(),) if status.started_at else ())
        has_succeeded = attempts and attempts[-1].exit_code == self._policy.success_code
        may_still_run = status.scheduler_id == LOST_ID and not record
        if attempts and not (has_succeeded or may_still_run):
            # A program that cannot catch its warning would only waste the next attempt too.
            is_futile = record and record.died_of_own_warning and not attempts[-1].checkpoints
            has_failed = not hold and bool(is_futile or not self._has_made_progress(attempts))
            self._store(_ended(attempts, status.interruption, has_failed=has_failed))
            if not has_failed or self._has_retries:
                if not self._can_restart:
                    raise GramError(Code.SYSTEM_CANCELLED, NO_ATTEMPTS_LEFT)
                self._restart(Usage(wall_seconds=wall_seconds_of(self._logged())), hold)
        raise GramError(Code.SYSTEM_CANCELLED, status.interruption)

    def _hold_after_exit(self) -> RuleState | None:
        is_held = self._is("on_exit_hold", True)
        return self._run.rules().hold_by("on_exit_hold") if is_held else None

    def _is(self, rule: str, value: bool) -> bool:
        """True if the job has the rule, and it has this value now."""
        return rule in self._policy.rules.texts and self._run.rules().value_of(rule) is value

    def _wants_another_run(self, has_failed: bool) -> bool:
        """With retries, a rule can only end them early. Without, `on_exit_remove` decides."""
        if self._policy.retries is None:
            return self._is("on_exit_remove", False)
        is_final = self._is("retry_until", True) or self._is("on_exit_remove", True)
        return has_failed and self._has_retries and not is_final

    @property
    def _has_retries(self) -> bool:
        failures = sum(attempt.has_failed for attempt in self._run.job.status.attempts)
        return failures <= (self._policy.retries or 0)

    @property
    def _can_restart(self) -> bool:
        """False at the limit, and after a backup was restored, since attempts may be missing."""
        status = self._run.job.status
        return len(status.attempts) < self._policy.max_attempts and not status.is_restored

    def _has_made_progress(self, latest: tuple[Attempt, ...]) -> bool:
        status = self._run.job.status
        attempts = (*status.attempts[: status.earlier_attempts], *latest)
        in_vain = list(takewhile(lambda attempt: not attempt.checkpoints, reversed(attempts)))
        return bool(self._policy.checkpoint_code) and len(in_vain) < MAX_ATTEMPTS_WITHOUT_PROGRESS

    def _logged(self) -> tuple[Attempt, ...]:
        """Return the attempts of this submission, with what has been decided about the last."""
        status, logged = self._run.job.status, read_attempts(self._workspace)
        stored = status.attempts[status.earlier_attempts :]
        is_decided = stored and len(stored) >= len(logged) and stored[-1].reason
        return stored if is_decided or len(stored) > len(logged) else logged

    def _unlogged(self) -> Attempt:
        """Return an attempt that was stopped before the script could log it."""
        started_at = self._run.job.status.started_at or time.time()
        return new_attempt(int(started_at), self._workspace.stream_sizes())

    def _store(self, attempts: tuple[Attempt, ...]) -> None:
        status = self._run.job.status
        if attempts != status.attempts[status.earlier_attempts :]:
            self._run.report(Report(attempts=attempts, keeps_delay=True))

    def _restart(self, usage: Usage, hold: RuleState | None) -> NoReturn:
        started = [Event.STARTED] if self._run.job.state is State.PENDING else []
        self._workspace.fetch_streams()
        self._run.report(
            Report(
                events=(*started, Event.RESTARTED),
                submissions=self._runner.submissions,
                priority=self._workspace.resources.priority,
                usage=usage,
                rule_state=hold,
                wants_hold=True if hold else None,
            )
        )
        self._run.return_job(time.time())  # A new manager must write the next script.


def _ended(
    attempts: tuple[Attempt, ...], reason: str, *, has_failed: bool = False
) -> tuple[Attempt, ...]:
    """Return the attempts with the last one as interrupted. The reason's hint is left out."""
    *earlier, last = attempts
    if not last.reason:
        ended_at, reason = last.ended_at or int(time.time()), reason.partition("; ")[0]
        last = replace(
            last, ended_at=ended_at, exit_code=None, reason=reason, has_failed=has_failed
        )
    return (*earlier, last)
