"""Keeps the weights of a script's steps on disk, so that each tape is replayed on the weights that it had."""

import functools
import os
import tempfile
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp16doctor.identity import IdentitySet
from fp16doctor.listeners.watch.updates import total_of
from fp16doctor.torch_support import private

# Past this, a step that shows nothing new shares the weights of an earlier one.
_MOST_BYTES = 2**30


class Moment(NamedTuple):
    """One snapshot: its offset in the file, the weights it is for, and their sum, which shows if they have changed."""

    offset: int
    weights: list[Tensor]
    total: float


class KeptWeights:
    """Saves and restores snapshots of weights, all in one temporary file."""

    def __init__(self) -> None:
        self._moments: list[Moment] = []
        self._restored: IdentitySet[Tensor] = IdentitySet()
        self._current: Moment | None = None

    @functools.cached_property
    def _file(self) -> Any:
        """The file, opened on first use so that each forked rank has its own. Being unnamed, it never outlives us."""
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def keep(self, given: Iterable[Tensor], must_be_exact: bool) -> tuple[Moment, bool]:
        """Snapshot these weights. Returns the snapshot, and whether it holds their current values.

        An earlier one is reused if nothing has changed, or if the file is full and not `must_be_exact`.
        """
        weights = list(IdentitySet(given))
        earlier = next(
            (one for one in self._moments[::-1] if list(map(id, one.weights)) == list(map(id, weights))), None
        )
        with private.without_modes():
            total, end = total_of(weights), self._file.seek(0, os.SEEK_END)
            if earlier is not None and earlier.total == total:
                return earlier, True
            if earlier is not None and not must_be_exact and end + sum(one.nbytes for one in weights) > _MOST_BYTES:
                return earlier, False
            # Torch's zip format must have a file to itself.
            torch.save([weight.data for weight in weights], self._file, _use_new_zipfile_serialization=False)
        self._moments.append(Moment(end, weights, total))
        return self._moments[-1], True

    def go_to(self, moment: Moment) -> None:
        """Load a snapshot into its weights. A dtype is restored only the first time, since a replay may widen it."""
        if moment is self._current:
            return
        self._file.seek(moment.offset)
        for weight, values in zip(moment.weights, torch.load(self._file, "cpu", weights_only=True), strict=True):
            if weight.shape != values.shape or (weight not in self._restored and weight.dtype != values.dtype):
                weight.grad, weight.data = None, values.to(weight.device)
            else:
                weight.data.copy_(values)
            self._restored.add(weight)
        self._current = moment
