"""Puts a training loop under a map: for `run`, and for the scans and proofs that must act as it does."""

import contextlib
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from fp16doctor.emulation.dtypes import also_emulating
from fp16doctor.emulation.switch import as_on_a_gpu, pretends_gpu
from fp16doctor.formats import FORMATS
from fp16doctor.listeners.amp.autocast import AddedAutocast, turn_bf16_blocks_to_fp16
from fp16doctor.listeners.amp.data_parallel import TrainersAutocast
from fp16doctor.listeners.amp.need import Need
from fp16doctor.listeners.amp.scaling import AddedScaling
from fp16doctor.listeners.amp.weights import WidenedWeights
from fp16doctor.listeners.run import telling
from fp16doctor.listeners.run.listener import RunListener
from fp16doctor.listeners.run.precision import ScriptPrecision
from fp16doctor.listeners.run.saving import save_map
from fp16doctor.loop import events
from fp16doctor.loop.loop import Loop
from fp16doctor.records.precision_map import PrecisionMap
from fp16doctor.runtime import parallel, roles


class Training:
    """One process of a script under `run`. `thread` is the one that the script runs on."""

    def __init__(
        self,
        given: PrecisionMap | None,
        catch: bool,
        amp: bool,
        save_to: Path | None,
        refuse: Callable[[str], NoReturn],
        thread: int,
    ) -> None:
        # None until this process has trained.
        self.rank: int | None = None
        self.loop, self._save_to = Loop(lambda: refuse("The run was stopped."), thread), save_to
        with contextlib.ExitStack() as on_error:
            on_error.callback(self.loop.close)
            # With a GPU, a model on the CPU keeps the CPU's own kernels.
            if pretends_gpu(None):
                self.loop.hold(as_on_a_gpu(None))
            on_error.pop_all()
        self.loop.on(events.Backward, self._note_rank)
        self.loop.on(events.Grad, self._note_rank)
        need = Need(self.loop) if amp else None
        self._precision = put_under(self.loop, given, self._save if catch else None, need, refuse)
        telling.add_to_logs(self.loop, self._precision)

    def end(self, is_complete: bool, is_alone: bool) -> None:
        """Save the map and print the summary. If the script `is_complete`, warn of entries that it never used."""
        self._save()
        if self.rank == 0 and (line := telling.summary(self._precision)) is not None:
            # The script may have closed stderr.
            with contextlib.suppress(OSError, ValueError):
                print(line, file=sys.stderr, flush=True)
        speaks_for_all = self.rank == 0 or (self.rank is None and is_alone)
        if is_complete and speaks_for_all and (unused := self._precision.unused_entries()):
            warnings.warn(f"The map's entry {unused[0]!r} matches no model that the script called.", stacklevel=1)

    def _note_rank(self, call: events.Call[Any]) -> Any:
        if self.rank is None:
            self.rank = parallel.rank()
        return call.proceed()

    def _save(self) -> None:
        """Save the map on the first rank. A process that has not trained must not wipe that of one which has."""
        if self._save_to is not None and (self.rank == 0 or (self.rank is None and not self._save_to.exists())):
            save_map(self._precision, self._save_to)


def put_under(
    loop: Loop,
    given: PrecisionMap | None,
    on_promote: Callable[[], None] | None,
    amp: Need | None,
    refuse: Callable[[str], NoReturn],
) -> ScriptPrecision:
    """Have the loop run under the map. With `on_promote`, catch is on."""
    precision = ScriptPrecision(given, on_promote)
    loop.hold(also_emulating(FORMATS[precision.given.dtype].dtype))
    loop.hold(roles.keeping_classes())
    loop.hold(precision.followers_patches)
    loop.on(events.Pickling, _without_ours)
    TrainersAutocast(loop)
    if amp:
        turn_bf16_blocks_to_fp16(loop, amp)
        WidenedWeights(loop, amp)
    RunListener(loop, precision, refuse, sets_scaler=given is not None, amp=amp)
    if amp:
        AddedAutocast(loop, precision.block_on, amp)
        AddedScaling(
            loop,
            precision.own_scaler,
            lambda: amp.is_added and precision.has_models and not precision.has_scaler,
            refuse,
        )
    return precision


def _without_ours(call: events.Pickling) -> Any:
    """Hide our attributes from a module's `__getstate__`, so that the script's checkpoints load without fp16doctor.

    A deep copy is plain too, until it is first called.
    """
    module, attributes = call.subject, vars(call.subject)
    ours = {name: value for name, value in attributes.items() if name.startswith("_fp16doctor_")}
    if not ours:
        return call.proceed()
    # Another dict, since the state may hold the module's `__dict__` itself.
    plain = {name: value for name, value in attributes.items() if name not in ours}
    object.__setattr__(module, "__dict__", plain)
    try:
        return call.proceed()
    finally:
        attributes.clear()
        attributes.update(plain | ours)
        object.__setattr__(module, "__dict__", attributes)
