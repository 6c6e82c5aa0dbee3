"""Looks after a script that a scan leaves to run: says how far it is, and has its old checkpoints dropped."""

import os
import time
import traceback

from fp16doctor.launch.worker import Services

_PRUNING_SECONDS, _PROGRESS_SECONDS = 0.25, 30.0
# Looking for checkpoints, and finding none to empty, may take this share of the time at most.
_PRUNING_SHARE = 0.01
_NO_TRAINING_YET = "No training step yet. If this script only runs its model, --mode inference stops it early."


class LongRun:
    """Shows progress and empties old checkpoints, each at intervals."""

    def __init__(self, link: Services) -> None:
        self._link, self._emptied = link, set[str]()
        self._since: float | None = None
        self._next_pruning, self._next_progress = 0.0, time.monotonic() + _PROGRESS_SECONDS

    def tick(self, steps: int) -> None:
        """Do whichever is due. Call it after each untraced step, with the number of steps so far."""
        now, self._since = time.monotonic(), self._since or time.time()
        if steps and now > self._next_pruning:
            self._emptied.update(emptied := self._link.service("files").prune(self._since))
            # Emptying takes longer the more has piled up, so waiting in proportion would make each pile larger.
            wasted = 0.0 if emptied else time.monotonic() - now
            self._next_pruning = now + max(_PRUNING_SECONDS, wasted / _PRUNING_SHARE)
        if now > self._next_progress:
            self._link.service("progress").show(f"fp16doctor: {steps:,} steps so far." if steps else _NO_TRAINING_YET)
            self._next_progress = now + _PROGRESS_SECONDS

    def emptied_file_read_by(self, crash: BaseException) -> str | None:
        """The checkpoint that the script was reading as it raised, if that is one which we have emptied."""
        if not self._emptied:
            return None
        stack = list(traceback.walk_tb(crash.__traceback__))[1:]
        values = [one for frame, _ in stack for one in frame.f_locals.values()]
        paths = (one for one in values if issubclass(type(one), (str, os.PathLike)) and "\0" not in str(one))
        return next((path for path in map(os.path.realpath, paths) if path in self._emptied), None)
