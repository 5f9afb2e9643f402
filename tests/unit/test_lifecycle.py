"""A job's states under any reports and commands, and the back-off of its managers."""

import json
from contextlib import suppress
from dataclasses import replace
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from adapters.base import Phase, Sighting
from gatekeeper.managers.backoff import NO_BACKOFF
from gram.errors import Code, GramError
from gram.moved import Moved
from gram.states import Hold, State
from jobmanager.model import controls, protocol
from jobmanager.model.columns import with_columns
from jobmanager.model.job import Job
from jobmanager.model.lifecycle import INITIAL, TRANSITIONS, Event, IllegalEvent, advance
from jobmanager.model.record import Files, JobSpec
from jobmanager.model.reports import Report, apply
from rsl.errors import is_plain_text

TEXTS = "contact identity account service home folder cache"
NEW = Job(id=1, spec=JobSpec(adapter="fork", **dict.fromkeys(TEXTS.split(), ""))).with_control(
    approved_at=0
)


def changed(job, **columns):
    return with_columns(job, columns)


def test_every_state_is_reachable_and_every_unfinished_one_can_fail():
    assert {INITIAL, *TRANSITIONS.values()} == set(State)
    for state in State:
        assert ((state, Event.FAILED) in TRANSITIONS) != state.is_final


reports = st.builds(
    Report,
    events=st.lists(st.sampled_from(sorted(set(Event) - {Event.RETRIED})), max_size=2).map(tuple),
    exit_code=st.none() | st.integers(0, 255),
    failure_code=st.sampled_from([0, 0, 0, 9]),
)
# The events of a job that succeeds, in their order.
EVENTS = [Event.BEGUN, Event.QUEUED, Event.STARTED, Event.EXITED, Event.DELIVERED]


@given(st.integers(0, 5), st.lists(reports | st.just("cancel"), max_size=30))
def test_no_sequence_of_reports_breaks_the_rules(first_steps, steps):
    job, history = apply(NEW, Report(events=tuple(EVENTS[:first_steps])), 0)
    for step in steps:
        before = job
        try:
            job, passed = (
                (job.with_failure(8, "cancelled"), []) if step == "cancel" else apply(job, step, 1)
            )
        except IllegalEvent:
            continue
        history += passed
        if before.state.is_final:
            assert job == before
        assert before.status.failure_code in (0, job.status.failure_code)
        assert before.status.exit_code in (None, job.status.exit_code)
        assert job.state.is_final == (job.status.ended_at is not None)
        if job.state.is_final:
            assert (job.state is State.FAILED) == bool(job.status.failure_code)
    assert history.count(State.STAGE_IN) <= 1
    if job.state is State.DONE:
        assert history[:2] + history[-2:] == [
            State.STAGE_IN,
            State.PENDING,
            State.STAGE_OUT,
            State.DONE,
        ]


def test_a_cancel_that_is_stored_before_the_end_fails_the_job():
    job, _ = apply(NEW, Report(events=tuple(EVENTS[:-1])), 0)
    job, _ = apply(
        job.with_failure(Code.USER_CANCELLED, "cancelled"), Report(events=(EVENTS[-1],)), 0
    )
    assert (job.state, job.status.failure_code) == (State.FAILED, 8)


@pytest.mark.parametrize("steps", range(6))
@pytest.mark.parametrize("code", [Code.STAGING_OUT, Code.USER_CANCELLED])
def test_only_a_failed_stage_out_can_be_retried_and_not_by_a_manager(steps, code):
    ended = Report(events=tuple(EVENTS[:steps]), exit_code=0 if steps > 3 else None)
    job, retry = apply(NEW, ended, 0)[0].with_failure(code, "why"), Report(events=(Event.RETRIED,))
    while job.needs_manager:
        job = take_a_step(job)
    if (steps, code) == (4, Code.STAGING_OUT):
        assert take_a_step(apply(job, retry, 2)[0]).state is State.DONE
    else:
        with pytest.raises(ValueError, match="no results"):
            apply(job, retry, 2)
    with pytest.raises(ValueError, match="only an owner"):
        protocol.decode_from_manager(protocol.encode(retry)[4:])


def test_a_job_cannot_start_before_it_is_approved():
    with pytest.raises(ValueError, match="approved"):
        apply(changed(NEW, approved_at=None), Report(events=tuple(EVENTS[:3])), 0)


COMMANDS = [controls.cancel, controls.suspend, controls.resume, controls.release, controls.discard]
COMMANDS += [partial(controls.hold, step) for step in Hold]
NEXT_EVENT = {state: event for state, event in reversed(TRANSITIONS) if event in EVENTS}


def take_a_step(job):
    """Return the job after the next step of the gatekeeper or of a working manager."""
    if job.awaits_approval:
        return job.with_approval(1)
    if not job.needs_manager:
        return job
    if job.state.is_final:
        return apply(job, Report(files=Files.GONE), 1)[0]
    if job.is_failing:
        event = Event.FAILED
    elif job.state in (State.ACTIVE, State.SUSPENDED) and job.control.wants_suspension:
        return (
            job
            if job.state is State.SUSPENDED
            else apply(job, Report(events=(Event.SUSPENDED,)), 1)[0]
        )
    else:
        event = Event.RESUMED if job.state is State.SUSPENDED else NEXT_EVENT[job.state]
    return apply(job, Report(events=(event,)), 1)[0]


@given(st.lists(st.sampled_from(COMMANDS + [take_a_step] * 6), max_size=40))
def test_no_sequence_of_commands_skips_a_hold_or_leaves_a_job_stuck(actions):
    job = changed(NEW, approved_at=None)
    for action in actions:
        before = job
        with suppress(GramError):
            job = action(job)
        if action is take_a_step and before.held_before:
            assert job == before
        assert not (job.is_with_adapter and job.held_before)
    for _ in range(20):
        for action in (controls.resume, controls.release):
            with suppress(GramError):
                job = action(job)
        job = take_a_step(job)
    assert (job.state.is_final, job.status.files) == (True, Files.GONE)


PHASE_AFTER = {"hold": Phase.PENDING, "suspend": Phase.SUSPENDED, "resume": Phase.RUNNING}


def take_a_batch_step(job, is_refused=False):
    """Return the job after its next step, with a scheduler that obeys at once or refuses."""
    if not job.is_with_adapter or job.is_failing:
        return take_a_step(job)
    if order := job.next_order:
        report = Report(
            order=order, priority=job.control.priority, order_error="no" if is_refused else ""
        )
        if order in PHASE_AFTER and not is_refused:
            report = replace(report, sighting=Sighting(PHASE_AFTER[order]))
    elif not job.status.scheduler_id:
        report = Report(is_withdrawn=True) if job.held_before else Report(scheduler_id="1")
    elif job.has_left_scheduler:
        report = Report(events=(Event.EXITED,))
    elif job.status.sent_hold or job.state is State.SUSPENDED:
        return job
    else:
        report = Report(sighting=Sighting(Phase.ENDED if job.status.started_at else Phase.RUNNING))
    assert job.needs_manager or job.is_polled  # Otherwise nothing would send the report.
    return apply(job, report, 1)[0]


def report_phase(phase, job):
    return apply(job, Report(sighting=Sighting(phase)), 1)[0] if job.is_polled else job


BATCH_ACTIONS = [take_a_batch_step] * 8 + [partial(take_a_batch_step, is_refused=True)]
BATCH_ACTIONS += [
    *COMMANDS,
    partial(controls.prioritize, 5),
    *(partial(report_phase, p) for p in Phase),
]


@settings(max_examples=500)
@given(st.lists(st.sampled_from(BATCH_ACTIONS), max_size=40))
def test_no_action_of_an_owner_or_a_scheduler_leaves_a_batch_job_stuck(actions):
    job = changed(NEW, adapter="slurm", approved_at=None)
    for _ in range(3):
        job = take_a_batch_step(job)
    for action in actions:
        with suppress(GramError):
            job = action(job)
    for _ in range(30):
        for action in (controls.resume, controls.release):
            with suppress(GramError):
                job = action(job)
        job = take_a_batch_step(job)
    assert (job.state.is_final, job.status.files) == (True, Files.GONE)


def test_an_illegal_event_is_named():
    with pytest.raises(IllegalEvent, match="DONE cannot have started"):
        advance(State.DONE, Event.STARTED)


anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("a\n\x1b"),
    st.lists,
    max_leaves=3,
)


MESSAGES = [
    Report(),
    protocol.Wait(1),
    protocol.Outcome(),
    protocol.Observation(0, Sighting(Phase.GONE)),
]


@given(st.sampled_from(MESSAGES), anything, st.data())
def test_an_invalid_message_from_a_manager_is_refused_or_harmless(message, value, data):
    kind, fields = json.loads(protocol.encode(message)[4:])
    fields[data.draw(st.sampled_from(sorted(vars(message))))] = value
    try:
        decoded = protocol.decode_from_manager(json.dumps([kind, fields]).encode())
    except ValueError:
        return
    assert protocol.decode_from_manager(protocol.encode(decoded)[4:]) == decoded
    assert is_plain_text(getattr(decoded, "reason", ""))


@pytest.mark.parametrize(
    ("revision", "wait", "watched", "is_slowed"),
    [
        pytest.param(2, protocol.Wait(2, 101), None, False, id="changed the job"),
        pytest.param(1, protocol.Wait(1, 105), None, False, id="long wait"),
        pytest.param(1, protocol.Wait(1, 101), None, True, id="short wait"),
        pytest.param(1, None, None, True, id="died"),
        pytest.param(1, protocol.Wait(0, 105), None, True, id="outdated wait"),
        pytest.param(1, protocol.Wait(1, 105), 7, True, id="watches a descriptor"),
    ],
)
def test_only_managers_that_could_restart_in_a_tight_loop_back_off(
    revision, wait, watched, is_slowed
):
    before, after = changed(NEW, revision=1), changed(NEW, revision=revision)
    assert NO_BACKOFF.after(before, after, wait, watched, now=100).runs == is_slowed


DELAYED, DIED = protocol.Wait(NEW.revision, 101), None


def backoff_after(waits, job=NEW):
    backoff = NO_BACKOFF
    for wait in waits:
        backoff = backoff.after(job, job, wait, None, now=100)
    return backoff


@pytest.mark.parametrize(
    ("waits", "is_unreachable", "fails"),
    [
        pytest.param([DELAYED] * 50 + [DIED], False, False, id="one death after a long delay"),
        pytest.param(
            [DIED] * 7 + [DELAYED, DIED], False, False, id="one manager survived in between"
        ),
        pytest.param([DIED] * 4, False, False, id="four deaths"),
        pytest.param([DIED] * 5, True, False, id="five deaths"),
        pytest.param([DIED] * 7, True, False, id="seven deaths"),
        pytest.param([DELAYED] + [DIED] * 8, True, True, id="eight deaths"),
    ],
)
def test_only_manager_deaths_in_a_row_count_against_a_job(waits, is_unreachable, fails):
    backoff = backoff_after(waits)
    assert (backoff.is_unreachable, backoff.fails(NEW)) == (is_unreachable, fails)
    failing = {state for state in State if backoff.fails(changed(NEW, state=state))}
    assert failing == ({State.UNSUBMITTED, State.STAGE_IN} if fails else set())


@pytest.mark.parametrize("deaths", [1, 5, 8])
def test_an_earlier_delay_does_not_lengthen_the_pause_after_deaths(deaths):
    late, early = backoff_after([DELAYED] * 50 + [DIED] * deaths), backoff_after([DIED] * deaths)
    assert late.pause(NEW) == early.pause(NEW) <= 10


@pytest.mark.parametrize(
    ("state", "field"), [(State.STAGE_IN, "staged_in"), (State.STAGE_OUT, "staged_out")]
)
@pytest.mark.parametrize(
    ("positions", "deaths"),
    [
        pytest.param([50, 10, 40, 20, 30], 4, id="transfer restarts"),
        pytest.param([10, 20, 30, 40, 50], 0, id="transfer resumes"),
    ],
)
def test_a_death_in_a_transfer_counts_unless_it_made_progress(state, field, positions, deaths):
    backoff, job = NO_BACKOFF, changed(NEW, state=state)
    for position in positions:
        figures = {field: json.dumps(vars(Moved(bytes=position)))}
        before, job = job, changed(job, revision=job.revision + 1, **figures)
        backoff = backoff.after(before, job, DIED, None, now=100)
    assert backoff.deaths == deaths


def test_old_transfer_figures_and_the_job_s_own_progress_do_not_reset_the_back_off():
    job = changed(NEW, state=State.STAGE_IN, staged_in=json.dumps(vars(Moved(bytes=9))))
    assert backoff_after([DIED] * 8, job).fails(job)
    assert NO_BACKOFF.after(job, changed(job, progress='{"a": "1"}'), DIED, None, 100).deaths == 1


@pytest.mark.parametrize(("state", "deaths"), [(State.ACTIVE, 0), (State.STAGE_IN, 6)])
def test_a_manager_that_reached_its_job_resets_the_deaths_but_not_the_pause(state, deaths):
    job = changed(NEW, state=state)
    backoff = backoff_after([DIED] * 5, job).after(job, job, DIED, None, 100, has_reported=True)
    assert (backoff.deaths, backoff.pause(job)) == (deaths, 3.2)


def test_a_death_after_a_step_does_not_count():
    begun = changed(NEW, state=State.STAGE_IN, revision=1)
    assert backoff_after([DIED] * 7).after(NEW, begun, DIED, None, now=100) == NO_BACKOFF


def test_the_pause_stays_short_for_a_subjob_at_its_barrier():
    running = changed(NEW, state=State.ACTIVE)
    waiting = changed(running, has_barrier=True)
    assert backoff_after([DELAYED] * 50, waiting).pause(waiting) == 5
    assert backoff_after([DELAYED] * 50, running).pause(running) == 60
    assert backoff_after([DIED] * 50, waiting).pause(waiting) == 60


@pytest.mark.parametrize(
    ("state", "events", "changes", "reached"),
    [
        (State.UNSUBMITTED, (Event.BEGUN, Event.QUEUED), {}, State.PENDING),
        (State.UNSUBMITTED, (Event.BEGUN, Event.QUEUED), {"holds": Hold.STAGE_IN}, State.STAGE_IN),
        (State.ACTIVE, (Event.EXITED, Event.DELIVERED), {}, State.DONE),
        (State.ACTIVE, (Event.EXITED, Event.DELIVERED), {"holds": Hold.STAGE_OUT}, State.STAGE_OUT),
        (State.ACTIVE, (Event.EXITED, Event.DELIVERED), {"amendments": 1}, State.STAGE_OUT),
        (State.ACTIVE, (Event.EXITED, Event.DELIVERED), {"failure_code": 8}, State.FAILED),
    ],
)
def test_two_steps_in_one_report_skip_no_order_stored_meanwhile(state, events, changes, reached):
    job = changed(NEW, state=state, **changes)
    assert apply(job, Report(events=events), 0)[0].state is reached
