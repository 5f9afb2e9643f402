"""The submission of an array to a scheduler, in pieces that fit its limits.

A scheduler does not tell users all of its limits. So a piece that is refused for lack of room is
tried at half the size, or after another piece has ended.
"""

import math
import re
import time
from dataclasses import replace
from pathlib import Path

from adapters.base import BatchJob
from adapters.errors import Refused, Unavailable
from jobmanager.link import Link
from jobmanager.model.job import LOST_ID
from jobmanager.runners.submissions import Submissions
from jobmanager.script import worker_script
from jobmanager.workspace import checks
from jobmanager.workspace.layout import Workspace
from jobmanager.workspace.ledger import Ledger, Piece
from jobmanager.workspace.worker_record import POOL


class _PieceSubmissions(Submissions):
    """The submissions of one piece. All pieces of a job share one count of submissions."""

    def __init__(self, link: Link, workspace: Workspace, piece: Piece, after: str = "") -> None:
        """`after` is the id of a piece that must end before this one starts, if any."""
        super().__init__(link, workspace, piece.earlier_attempts)
        self._piece, self._after = piece, after

    @property
    def tag(self) -> str:
        return self._marker_folder.name if self._piece.packs else POOL

    def markers(self) -> list[Path]:
        """Return the records of the workers, or the marker of the script that starts them."""
        return [path for path in super().markers() if re.fullmatch(r"\d+|started", path.name)]

    def _job(self) -> BatchJob:
        packs, limit = self._piece.packs or 1, self._workspace.array.limit
        at_once = limit if limit and limit < packs else None
        return replace(super()._job(), _packs=packs, _packs_at_once=at_once)

    def _write_scripts(self) -> None:
        if not self._piece.position:  # Later, running workers read the script.
            checks.check_before_start(self._workspace)
            worker_script.write_scripts(self._workspace)

    def _write_batch_script(self, job: BatchJob) -> None:
        worker_script.write_task_list(self._workspace, self._piece, self.tag)
        super()._write_batch_script(job)

    def _unfinished_parents(self) -> tuple[str, ...]:
        return (self._after,) if self._after else super()._unfinished_parents()


class PieceSubmitter:
    """The submitter of an array's pieces. Its methods raise `Refused` or `Unavailable`."""

    def __init__(self, link: Link, workspace: Workspace, ledger: Ledger) -> None:
        self._link, self._workspace, self._ledger = link, workspace, ledger
        self._array, self._scheduler = ledger.array, workspace.host.scheduler
        self._room: int | None = None  # what is left of the room that the scheduler has reported

    def recover(self) -> None:
        """Find out whether the scheduler has the piece whose submission was interrupted."""
        if (piece := self._ledger.last_piece()) and not piece.tag:
            submissions = _PieceSubmissions(self._link, self._workspace, piece)
            self._settle(piece, submissions, submissions.recover())

    def abandon(self) -> None:
        """Like `recover`, but if the scheduler cannot be asked, keep the piece from starting."""
        if (piece := self._ledger.last_piece()) and not piece.tag:
            submissions = _PieceSubmissions(self._link, self._workspace, piece)
            self._settle(piece, submissions, submissions.abandon())

    def _settle(
        self, piece: Piece, submissions: _PieceSubmissions, scheduler_id: str | None
    ) -> None:
        if scheduler_id:
            self._ledger.save_piece(replace(piece, tag=submissions.tag, scheduler_id=scheduler_id))
        else:
            self._ledger.drop_piece(piece)
        self._ledger.commit()

    def submit_what_fits(self) -> None:
        ledger, size = self._ledger, self._scheduler.adapter._max_array_size
        self.recover()
        while (unsent := ledger.counts().held_back) and not ledger.variable("is full"):
            queued = ledger.open_pieces()
            size = min((queued and queued[-1].packs) or size, math.ceil(unsent / self._array.pack))
            if (room := self._room_for(size, queued)) < size and queued:
                self._note_full()
                return
            if (size := min(size, room)) < 1:
                raise Unavailable(f"{self._scheduler.adapter.title} has no room for more jobs")
            try:
                self._submit(unsent, size, queued)
                self._room = self._room and self._room - size
            except (Refused, Unavailable) as error:
                lacks_room = re.search(self._scheduler.adapter._no_room, str(error))
                can_wait = queued and (lacks_room or isinstance(error, Refused))
                if not (can_wait or (lacks_room and size > 1)):
                    raise
                self.recover()
                if can_wait:
                    self._note_full()
                size = max(1, size // 2)
            self._link.wait([], time.time())  # A cancel must not wait for thousands of pieces.
            if self._link.job.is_failing:
                return

    def _room_for(self, size: int, queued: list[Piece]) -> int:
        """Return how many packs may be submitted now, by the array's limit and the scheduler's."""
        limit, queued_packs = self._array.limit, sum(piece.packs or 0 for piece in queued)
        overlaps = queued and (queued[-1].scheduler_id == LOST_ID or not self._chains_pieces)
        if limit and overlaps and queued_packs + size > limit:
            return 0
        if size == 1 and not queued:
            return 1
        if self._room is None:
            self._room = self._scheduler.room_for_packs(queued_packs)
        return self._room

    @property
    def _chains_pieces(self) -> bool:
        """True if the limit on running tasks holds because each piece waits for the one before."""
        adapter = self._scheduler.adapter
        return bool(self._array.limit) and adapter._chains_jobs and adapter._max_array_size > 1

    def _note_full(self) -> None:
        self._ledger.set_variable("is full", True)  # Closing a piece clears this.
        self._ledger.commit()

    def _submit(self, unsent: int, packs: int, queued: list[Piece]) -> None:
        is_pool = self._workspace.job.is_forked
        piece = Piece(
            position=len(self._array) - unsent,
            count=unsent if is_pool else min(unsent, packs * self._array.pack),
            packs=None if is_pool else packs,
            earlier_attempts=Submissions(self._link, self._workspace).count,
        )
        self._ledger.save_piece(piece)
        self._ledger.commit()
        after = queued[-1].scheduler_id if queued and self._chains_pieces else ""
        submissions = _PieceSubmissions(self._link, self._workspace, piece, after)
        self._settle(piece, submissions, submissions.submit())
