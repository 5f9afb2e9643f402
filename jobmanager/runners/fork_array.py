"""The steps of an array on the fork service, where one script starts a pool of workers."""

import os

from gram.states import State
from jobmanager.runners.array_run import ArrayTurn, array_turn
from jobmanager.runners.fork import ForkRunner
from jobmanager.script import worker_script
from jobmanager.workspace.ledger import Piece, open_ledger
from jobmanager.workspace.worker_record import POOL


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
                elif not self._apply_suspension(script):
                    turn.collect()
                    turn.report()
                    turn.wait(script.ended)
        finally:
            if script:
                os.close(script.ended)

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
            piece = Piece(0, len(ledger.array), packs=0, tag=POOL)
            ledger.save_piece(piece)
            ledger.commit()
        worker_script.write_scripts(self._workspace)
        worker_script.write_task_list(self._workspace, piece, POOL)
