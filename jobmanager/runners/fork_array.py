"""The steps of an array on the fork service, where one script starts a pool of workers."""

import os
import time

from adapters.base import OVER_WALL_TIME
from gram.errors import Code, GramError
from gram.states import State
from jobmanager.runners.array_run import ArrayTurn, array_turn
from jobmanager.runners.fork import ForkRunner
from jobmanager.script import worker_script
from jobmanager.workspace.ledger import Piece, open_ledger
from jobmanager.workspace.worker_record import POOL

_SPARE_SECONDS = 60  # for copying a task's inputs, and for tidying its directory


class ForkArrayRunner(ForkRunner):
    """The runner of an array on the fork service. All of its tasks are one piece."""

    def step(self) -> None:
        if self._run.job.state is State.PENDING:
            self._start()
            return
        script = self._fork.observe(self._job)
        try:
            with array_turn(self._run) as turn:
                if not script:
                    self._finish(turn)
                elif self._apply_suspension(script):
                    self._workspace.ledger.touch()
                else:
                    turn.collect()
                    turn.report()
                    self._check_time()
                    turn.wait(script.ended)
        finally:
            if script:
                os.close(script.ended)

    def _check_time(self) -> None:
        """Fail the job if a set-up or a task has gone on for much longer than a task may run."""
        workspace, limit = self._workspace, self._workspace.resources.wall_seconds
        quiet_seconds = time.time() - workspace.ledger.stat().st_mtime
        allowed = limit and 2 * limit + workspace.assignment.grace_seconds + _SPARE_SECONDS
        if allowed and quiet_seconds > allowed and self._run.job.state is State.ACTIVE:
            raise GramError(Code.SYSTEM_CANCELLED, OVER_WALL_TIME)

    def _finish(self, turn: ArrayTurn) -> None:
        turn.collect()
        if pieces := turn.ledger.open_pieces():  # The script or one of its workers was killed.
            super().stop()
            turn.collect(ending=pieces)
        turn.report_end()

    def stop(self) -> bool:
        super().stop()
        if self._workspace.ledger.exists():
            with array_turn(self._run) as turn:
                turn.collect(ending=turn.ledger.open_pieces())
                turn.report()
        return True

    def _write_scripts(self) -> None:
        with open_ledger(self._workspace, creates=True) as ledger:
            piece = Piece(0, len(ledger.array), packs=None, tag=POOL)
            ledger.save_piece(piece)
            ledger.commit()
        worker_script.write_scripts(self._workspace)
        worker_script.write_task_list(self._workspace, piece, POOL)
