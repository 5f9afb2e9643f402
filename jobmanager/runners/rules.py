"""The evaluation of a job's rules, such as `periodic_hold`, against what is stored of the job."""

import time
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from gram.attempts import wall_seconds_of
from gram.classad.evaluation import evaluate
from gram.classad.syntax import Constant, Expression, parse
from gram.classad.values import UNDEFINED, Special, Value, truth
from gram.description import JobDescription
from gram.errors import Code
from gram.states import Hold, State
from jobmanager.model.job import Job
from jobmanager.model.record import HoldCode, RuleState, RuleStatus
from jobmanager.model.reports import Report

_SIGNALS = range(129, 160)  # the exit codes that a shell gives for a signal
_LONGEST_PAUSE_SECONDS = 60  # which is also how often HTCondor applies the rules
_SEARCH_SECONDS = 2.0  # the CPU time for working out when a rule will apply
_LOOK_AHEAD_SECONDS = 4 * 3600


class Rules:
    """The rules of a job as it stands now."""

    def __init__(self, job: Job, description: JobDescription) -> None:
        self._job, self._description = job, description
        self._texts, self._now = description.restarts.rules.texts, time.time()

    def value_of(self, rule: str) -> bool | Special:
        return truth(self._evaluate(self._texts[rule], self._now))

    def hold_by(self, rule: str) -> RuleState:
        """Return the job's state once this rule has held it."""
        prefix = rule.replace("_", "")
        reason, subcode = (
            self._evaluate(prefix + name, self._now) for name in ("reason", "subcode")
        )
        return RuleState(
            status=RuleStatus.HELD,
            since=int(self._now),
            holds=self._state.holds + 1,
            hold_code=HoldCode.BY_RULE,
            hold_subcode=subcode if type(subcode) is int else 0,
            hold_reason=reason if reason and isinstance(reason, str) else self._reason(rule),
        )

    def new_state(self) -> RuleState | None:
        """Return the state to store, if the job's status has changed."""
        return None if self._state == self._job.status.rule_state else self._state

    def due_report(self) -> Report | None:
        """Return the report with which a rule takes effect, if one applies now."""
        match next(self._true_at(self._now), None):
            case "periodic_hold":
                state = self.hold_by("periodic_hold")
                if self._job.state is State.PENDING:
                    return Report(rule_state=state, wants_hold=True)
                return Report(rule_state=state, interruption=state.hold_reason)
            case "periodic_release":
                return Report(wants_hold=False)
            case "periodic_remove":
                reason = f"the job was removed, because {self._reason('periodic_remove')}"
                return Report(failure_code=Code.SYSTEM_CANCELLED, reason=reason)
        return None

    def next_time(self) -> float | None:
        """Return when a rule will apply if nothing else changes, so that no manager need poll."""
        if self.new_state():
            return self._now
        texts = *self._texts.values(), *self._description.restarts.rules.ad.values()
        uses_time = "time" in " ".join(texts).lower()  # in the name of an attribute, or as time()
        early, late, give_up_at = 0.0, 0.0, time.process_time() + _SEARCH_SECONDS
        while not any(self._true_at(self._now + late)):
            if time.process_time() > give_up_at:  # A slow rule is polled instead.
                return self._now + _LONGEST_PAUSE_SECONDS
            if late > (_LOOK_AHEAD_SECONDS if uses_time else _LONGEST_PAUSE_SECONDS):
                return self._now + late if uses_time else None
            early, late = late, late + min(1 + late / 20, _LONGEST_PAUSE_SECONDS)
        while late - early > 1:
            middle = (early + late) / 2
            early, late = (
                (early, middle) if any(self._true_at(self._now + middle)) else (middle, late)
            )
        return self._now + late

    def _true_at(self, moment: float) -> Iterator[str]:
        """Yield the periodic rules that apply at a time, in HTCondor's order."""
        state = self._state
        # Rules that keep holding and releasing a job must not keep the site busy.
        if moment < state.since + min(2 ** min(state.holds, 8) - 1, _LONGEST_PAUSE_SECONDS):
            return
        is_held = state.status == RuleStatus.HELD
        rules = ["periodic_release" if is_held else "periodic_hold", "periodic_remove"]
        for rule in rules[1:] if state.hold_code == HoldCode.BY_OWNER else rules:
            if rule in self._texts and truth(self._evaluate(self._texts[rule], moment)) is True:
                yield rule

    def _reason(self, rule: str) -> str:
        return f"its {rule} was true: {self._texts[rule]}"

    @cached_property
    def _state(self) -> RuleState:
        """The stored state, or a new one if the job's status has changed since."""
        job, stored = self._job, self._job.status.rule_state
        status = {State.ACTIVE: RuleStatus.RUNNING, State.SUSPENDED: RuleStatus.SUSPENDED}.get(
            job.state, RuleStatus.HELD if job.held_before else RuleStatus.IDLE
        )
        if stored and stored.status == status:
            return stored
        since = self._now if stored else job.status.started_at or job.status.accepted_at
        state = RuleState(status=status, since=int(since), holds=stored.holds if stored else 0)
        if status is not RuleStatus.HELD:
            return state
        is_first = not stored and Hold.START in self._description.holds
        return replace(
            state,
            holds=state.holds + 1,
            hold_code=HoldCode.AT_SUBMISSION if is_first else HoldCode.BY_OWNER,
        )

    def _evaluate(self, text: str, moment: float) -> Value:
        ad = {**self._ad, "currenttime": Constant(int(moment))}
        if self._is_running and self._current_start:
            seconds = self._earlier_seconds + moment - self._current_start
            ad["remotewallclocktime"] = Constant(float(int(seconds)))
        return evaluate(parse(text), ad)

    @property
    def _is_running(self) -> bool:
        return self._job.state in (State.ACTIVE, State.SUSPENDED)

    @property
    def _current_start(self) -> float | None:
        """When the last attempt started. The script's own log is exact, but may not be read yet."""
        status = self._job.status
        is_logged = len(status.attempts) > (status.earlier_attempts if self._is_running else 0)
        return status.attempts[-1].started_at if is_logged else status.started_at

    @property
    def _earlier_seconds(self) -> float:
        attempts = self._job.status.attempts
        if self._is_running and len(attempts) > self._job.status.earlier_attempts:
            attempts = attempts[:-1]
        return wall_seconds_of(attempts)

    @cached_property
    def _ad(self) -> dict[str, Expression]:
        """The job's own attributes, and those of `gram.job_rules.FACTS`."""
        status, state, policy = self._job.status, self._state, self._description.restarts
        starts = max(len(status.attempts), status.earlier_attempts + self._is_running)
        codes = [one.exit_code for one in status.attempts]
        codes = [code for code in codes if code not in (None, policy.checkpoint_code)]
        exit_code, current = codes[-1] if codes else None, self._current_start
        first = status.attempts[0].started_at if status.attempts else current
        facts: dict[str, Value | None] = {
            "jobstatus": int(state.status),
            # A scheduler may have requeued and started the job since its status was last seen.
            "enteredcurrentstatus": int(max(state.since, current or 0)),
            "qdate": int(status.accepted_at),
            "jobstartdate": first and int(first),
            "jobcurrentstartdate": current and int(current),
            "jobcurrentstartexecutingdate": current and int(current),
            "remotewallclocktime": self._earlier_seconds,
            **dict.fromkeys(["numjobstarts", "jobruncount", "numshadowstarts"], starts),
            "numjobcompletions": len(codes),
            **({} if policy.retries is None else {"jobmaxretries": policy.retries}),
            "exitcode": exit_code,
            "exitbysignal": exit_code in _SIGNALS,
            "exitsignal": exit_code - 128 if exit_code and exit_code in _SIGNALS else None,
            "exitstatus": 0,  # HTCondor never changes it.
            "numholds": state.holds,
            "holdreason": state.hold_reason or None,
            "holdreasoncode": state.hold_code or None,
            "holdreasonsubcode": state.hold_subcode if state.hold_code else None,
        }
        own = {name: parse(text) for name, text in policy.rules.ad.items()}
        return own | {
            name: Constant(UNDEFINED if value is None else value) for name, value in facts.items()
        }
