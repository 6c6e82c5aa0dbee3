"""Waits, in the script's first process, for the result of every rank."""

import os
import time
from collections.abc import Callable
from typing import Any

from fp16doctor.launch import processes
from fp16doctor.listeners.ranks import merging
from fp16doctor.listeners.ranks.board import Board, Done, Joined, Note, Request, Started, Stopped

_POLL_SECONDS = 0.01
# A rank that has not stopped along with the others is probably waiting for them in a collective. It gets this long,
# or the shorter time if another rank has found a fault already.
_PATIENCE_SECONDS, _SHORT_PATIENCE_SECONDS = 60.0, 5.0


class Gathering:
    """Reads the board until the run is over. `serve` makes a rank's call to one of the command's services."""

    def __init__(self, board: Board, serve: Callable[[Request], Any]) -> None:
        self._board, self._serve = board, serve
        self._kinds: dict[int, str] = {}
        self._ranks: dict[int, int] = {}
        self._stopped: set[int] = set()
        self._done: dict[int, Done] = {}
        self._last_news = time.monotonic()

    def result(self) -> Any:
        """Wait for the ranks' results and merge them. Raises a rank's exception, unless another has found its cause."""
        while True:
            # Look for exits before reading notes, or a process that posts its result and exits would seem lost.
            gone = [process for process in self._awaited() if not processes.is_running(process)]
            for number, note in self._board.new_notes():
                self._take(number, note)
            if lost := [process for process in gone if process not in self._done]:
                which = f"Rank {self._ranks[lost[0]]}" if lost[0] in self._ranks else "A rank"
                raise ChildProcessError(f"{which} was ended before there was a result, as when memory runs out.")
            if self._is_over():
                left_out = [self._ranks.get(process) for process in self._awaited()]
                return merging.merged([(one.rank, one.outcome) for one in self._that_count()], left_out)
            time.sleep(_POLL_SECONDS)

    def _take(self, number: int, note: Note) -> None:
        match note:
            case Request():
                try:
                    self._board.answer(number, (self._serve(note), None))
                except Exception as error:
                    self._board.answer(number, (None, error))
            case Started():
                self._kinds[note.process] = note.kind
            case Joined():
                self._ranks[note.process] = note.rank
            case Stopped():
                self._stopped.add(note.process)
            case Done():
                self._done[note.process], self._last_news = note, time.monotonic()

    def _awaited(self) -> set[int]:
        """The processes that still owe a result: the ranks, those that have stopped, and others of their kind."""
        kinds = {self._kinds.get(process) for process in (*self._ranks, *self._stopped)}
        alike = {process for process, kind in self._kinds.items() if kind in kinds}
        return (self._ranks.keys() | self._stopped | alike) - self._done.keys()

    def _is_over(self) -> bool:
        if not any(one.ends_the_run for one in self._done.values()):
            return False
        awaited, has_fault = self._awaited(), any(merging.is_fault(one.outcome) for one in self._that_count())
        is_late = time.monotonic() - self._last_news > (_SHORT_PATIENCE_SECONDS if has_fault else _PATIENCE_SECONDS)
        return not awaited or (is_late and awaited.isdisjoint(self._stopped))

    def _that_count(self) -> list[Done]:
        """The outcomes to merge: the ranks' if there are any, else those that matter, else the first process's.

        So a helper process that only evaluates is ignored beside ranks that train, unless it has ended the run.
        """
        mattering = [one for one in self._done.values() if one.matters]
        of_ranks = [one for one in mattering if one.process in self._ranks or one.ends_the_run]
        is_trained = any(one.process in self._ranks for one in of_ranks)
        own = [one for one in self._done.values() if one.process == os.getpid()]
        return of_ranks if is_trained else mattering or own
