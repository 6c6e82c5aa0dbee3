"""Script and map → a training run."""

import contextlib
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NoReturn

from fp16doctor.emulation.dtypes import also_emulating
from fp16doctor.emulation.switch import as_on_a_gpu, pretends_gpu
from fp16doctor.errors import InputError
from fp16doctor.formats import FORMATS
from fp16doctor.launch import children
from fp16doctor.launch.script import Ending, Script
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
from fp16doctor.runtime.precision import is_switched_off


def run(
    script: Script,
    given: PrecisionMap | None,
    catch: bool,
    amp: bool,
    save_to: Path | None,
    refuse: Callable[[str], NoReturn],
    at_exit: Callable[[Callable[[], None]], object],
) -> BaseException | None:
    """Run the script in this process, and give its exception, if it had one.

    The map stays in force for the script's threads and exit handlers. `at_exit` is given the function that lifts it.
    """
    if given is not None and given.mode in ("master", "memory-efficient"):
        raise InputError(
            f"In mode {given.mode!r} the optimizer must be replaced, which run cannot do. Call fp16doctor.apply() and "
            "precision.prepare() in the script, or tune in autocast mode."
        )
    if amp and given is not None and (given.mode, given.dtype) != ("autocast", "fp16"):
        raise InputError(f"--amp trains under FP16 autocast, and this map is for {given.dtype} in mode {given.mode!r}.")
    if is_switched_off():
        return script.execute(BaseException).crash

    process = _Process(given, catch, amp, save_to, refuse)
    process.arrive()
    at_exit(process.loop.close)
    ending = script.execute(BaseException)
    process.end(ending)
    return ending.crash


@dataclass
class _Process:
    """Puts one of the script's processes under the map. Its ranks get copies of this."""

    given: PrecisionMap | None
    catch: bool
    amp: bool
    save_to: Path | None
    refuse: Callable[[str], NoReturn]
    follows_daemons: bool = True

    def __reduce__(self) -> tuple[Any, ...]:
        return _Process, tuple(getattr(self, one.name) for one in fields(self))

    def arrive(self) -> None:
        self.loop = Loop(stop=lambda: self.refuse("The run was stopped."))
        # `rank` is None until it has trained.
        self._rank: int | None = None
        self._has_children = self._is_child = False
        self.loop.hold(children.followed(self))
        # With a GPU, a model on the CPU keeps the CPU's own kernels.
        if pretends_gpu(None):
            self.loop.hold(as_on_a_gpu(None))
        self.loop.on(events.Backward, self._on_first_backward)
        on_promote = self._save if self.catch else None
        self._precision = put_under(self.loop, self.given, on_promote, Need() if self.amp else None, self.refuse)
        telling.add_to_logs(self.loop, self._precision)

    def started(self, process: int, kind: str) -> None:
        self._has_children = True

    def begin(self, kind: str) -> None:
        self._is_child, self._rank = True, None

    def end(self, ending: Ending) -> None:
        self._save()
        if self._rank == 0 and (line := telling.summary(self._precision)) is not None:
            # The script may have closed it.
            with contextlib.suppress(OSError, ValueError):
                print(line, file=sys.stderr, flush=True)
        leaves_it_to_others = self._rank != 0 and (self._has_children or self._is_child or self._rank is not None)
        if ending.crash is None and not leaves_it_to_others and (unused := self._precision.unused_entries()):
            warnings.warn(f"The map's entry {unused[0]!r} matches no model that the script called.", stacklevel=1)

    def _on_first_backward(self, call: events.Backward) -> Any:
        self._rank = parallel.rank()
        self.loop.off(events.Backward, self._on_first_backward)
        return call.proceed()

    def _save(self) -> None:
        """Every rank has the same map. A process that has not trained must not wipe that of one which has."""
        if self.save_to is not None and (self._rank == 0 or (self._rank is None and not self.save_to.exists())):
            save_map(self._precision, self.save_to)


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
    loop.on(events.Pickling, _without_ours)
    TrainersAutocast(loop)
    if amp:
        turn_bf16_blocks_to_fp16(loop, amp)
        WidenedWeights(loop, amp)
    RunListener(loop, precision, refuse, sets_scaler=given is not None, adds_amp=amp is not None)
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
    """A script's checkpoints load without fp16doctor. A deep copy is plain too, until it is first called."""
    reduced = call.proceed()
    if isinstance(reduced, str) or len(reduced) < 3 or not isinstance(reduced[2], dict):
        return reduced
    state = {name: value for name, value in reduced[2].items() if not str(name).startswith("_fp16doctor_")}
    return reduced if len(state) == len(reduced[2]) else (*reduced[:2], state, *reduced[3:])
