"""The steps of an array under a scheduler.

The workers' records show how the tasks end. The scheduler matters only when a worker was killed or
never started. So polls ask about the oldest open piece, whose id is the job's scheduler id.
"""

import time
from contextlib import suppress

from adapters.base import Phase, Sighting
from adapters.errors import Refused
from adapters.tags import SubmittedJob
from gram.errors import Code
from gram.states import State
from jobmanager.actions.scheduler_queries import with_readable_reason
from jobmanager.model.job import LOST_ID, Order
from jobmanager.model.lifecycle import Event
from jobmanager.model.reports import Report
from jobmanager.runners.array_run import ArrayTurn, array_turn
from jobmanager.runners.pieces import PieceSubmitter
from jobmanager.runners.scheduler import (
    CANCEL_AGAIN_SECONDS,
    ORDER_REFUSED,
    SchedulerRunner,
    refusal_as_failure,
)
from jobmanager.workspace import heartbeat
from jobmanager.workspace.exit_record import unknown_outcome
from jobmanager.workspace.failures import failing_as
from jobmanager.workspace.ledger import Piece

_STOP_CHECK_SECONDS = 0.5


class SchedulerArrayRunner(SchedulerRunner):
    """The runner of an array under a scheduler."""

    def step(self) -> None:
        run = self._run
        with array_turn(run) as turn:
            if not run.job.status.scheduler_id:
                self._submit_first(turn)
                return
            if order := run.job.next_order:
                self._order_pieces(turn, order)
                return
            turn.collect()
            self._close_lost_pieces(turn)
            try:
                if not run.job.held_before:
                    self._submit_more(turn)
            finally:
                self._report(turn)
            if turn.ledger.open_pieces() or turn.ledger.counts().held_back:
                turn.wait()
            else:
                turn.report_end()

    def _report(self, turn: ArrayTurn) -> None:
        oldest = next(iter(turn.ledger.open_pieces()), None)
        turn.report(Report(scheduler_id=oldest.scheduler_id if oldest else None))

    def _submitter(self, turn: ArrayTurn) -> PieceSubmitter:
        return PieceSubmitter(self._run.link, self._workspace, turn.ledger)

    def _submit_more(self, turn: ArrayTurn) -> None:
        with refusal_as_failure(self._scheduler):
            self._submitter(turn).submit_what_fits()

    def _submit_first(self, turn: ArrayTurn) -> None:
        with failing_as(Code.IO, f"cannot prepare the job in {self._workspace.run_folder}"):
            if self._may_submit():
                self._submit_more(turn)
            else:
                self._submitter(turn).recover()
        if last := turn.ledger.last_piece():
            oldest = [*turn.ledger.open_pieces(), last][0]
            turn.report(Report(scheduler_id=oldest.scheduler_id))
        elif self._run.job.status.is_restored:
            raise unknown_outcome(self._workspace)
        else:
            self._run.report(Report(is_withdrawn=True))

    def _as_submitted(self, piece: Piece) -> SubmittedJob:
        return SubmittedJob(piece.scheduler_id, self._workspace.run_folder)

    def _order_pieces(self, turn: ArrayTurn, order: Order) -> None:
        job, refusal = self._run.job, ""
        arguments = [job.control.priority] if order is Order.PRIORITIZE else []
        try:
            if order in (Order.SUSPEND, Order.RESUME) and not job.is_forked:
                raise Refused("the job is an array, whose tasks start and end separately")
            for piece in turn.ledger.open_pieces():
                self._scheduler.order(order, self._as_submitted(piece), *arguments)
        except Refused as error:
            refusal = f"{self._scheduler.adapter.title}{ORDER_REFUSED}{order} it: {error}"
        changes = {
            (Order.SUSPEND, State.ACTIVE): (Event.SUSPENDED,),
            (Order.RESUME, State.SUSPENDED): (Event.RESUMED,),
        }
        events = () if refusal else changes.get((order, job.state), ())
        self._run.report(
            Report(events=events, order=order, priority=job.control.priority, order_error=refusal)
        )

    def _poll(self, pieces: list[Piece]) -> list[Sighting]:
        known = [self._as_submitted(piece) for piece in pieces if piece.scheduler_id != LOST_ID]
        sightings = self._scheduler.poll(known)
        return [sightings.get(self._as_submitted(piece), Sighting(Phase.GONE)) for piece in pieces]

    def _close_lost_pieces(self, turn: ArrayTurn) -> None:
        """Close the pieces that have left the scheduler although not every worker has exited.

        The disk may lag behind the scheduler, and a scheduler may fail to list a running job. So a
        piece must be missing twice, `lag_seconds` apart, and have no heartbeat.
        """
        status, pieces = self._run.job.status, turn.ledger.open_pieces()
        is_suspect = _has_left(status.phase) or status.scheduler_id == LOST_ID
        if not (is_suspect and pieces and pieces[0].scheduler_id == status.scheduler_id):
            return
        now, lag_seconds, lost = time.time(), self._workspace.host.service.lag_seconds, []
        if now < pieces[0].left_at + lag_seconds:
            return
        sightings = [
            with_readable_reason(sighting, self._scheduler.adapter)
            for sighting in self._poll(pieces)
        ]
        for piece, sighting in zip(pieces, sightings, strict=True):
            folder = self._workspace.run_folder / piece.tag
            if not _has_left(sighting.phase):
                piece.left_at = 0
            elif now < (piece.left_at or now) + lag_seconds:
                piece.left_at = piece.left_at or now
            elif sighting.phase is Phase.GONE and heartbeat.is_recent(self._workspace, folder):
                piece.left_at = now
            else:
                lost.append(piece)
            if _has_left(sighting.phase):
                piece.reason = piece.reason or sighting.reason
            if sighting.phase is Phase.STUCK:
                self._cancel_piece(piece)
            turn.ledger.save_piece(piece)
        turn.collect(ending=lost)
        if not _has_left(sightings[0].phase):
            self._run.report(Report(sighting=sightings[0]))

    def _cancel_piece(self, piece: Piece) -> None:
        if piece.scheduler_id != LOST_ID:
            with suppress(Refused):
                self._scheduler.order(Order.CANCEL, self._as_submitted(piece))

    def stop(self) -> bool:
        """Cancel every piece. Return True once no worker runs."""
        run, workspace = self._run, self._workspace
        with array_turn(run) as turn:
            self._submitter(turn).abandon()
            pieces = turn.ledger.open_pieces()
            if time.time() > (run.job.status.sent_cancel_at or 0) + CANCEL_AGAIN_SECONDS:
                # A worker that starts after this finds no tasks.
                workspace.disk.remove_each([workspace.task_list(one.tag) for one in pieces], [])
                for piece in reversed(pieces):
                    self._cancel_piece(piece)
                run.report(Report(order=Order.CANCEL))
            turn.collect()
            pieces = turn.ledger.open_pieces()
            active = [
                piece
                for piece in pieces
                if not all(worker.has_exited for worker in turn.ledger.workers(piece).values())
            ]
            if active and not all(sighting.phase._is_over for sighting in self._poll(active)):
                run.return_job(time.time() + _STOP_CHECK_SECONDS)
            turn.collect(ending=pieces)
            self._report(turn)
        return True


def _has_left(phase: Phase) -> bool:
    return phase._is_over or phase is Phase.STUCK
