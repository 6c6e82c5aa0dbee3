"""Script and map → a training run."""

import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from fp16doctor.emulation.dtypes import also_emulating
from fp16doctor.emulation.switch import as_on_a_gpu, pretends_gpu
from fp16doctor.errors import InputError
from fp16doctor.formats import FORMATS
from fp16doctor.launch.script import Script
from fp16doctor.listeners.amp.autocast import AddedAutocast, turn_bf16_blocks_to_fp16
from fp16doctor.listeners.amp.need import Need
from fp16doctor.listeners.amp.scaling import AddedScaling
from fp16doctor.listeners.following import keep_to_one_process
from fp16doctor.listeners.run.listener import RunListener
from fp16doctor.listeners.run.plain_pickles import keep_pickles_plain
from fp16doctor.listeners.run.precision import ScriptPrecision
from fp16doctor.loop.loop import Loop
from fp16doctor.records.precision_map import PrecisionMap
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
        return script.execute().crash

    def save() -> None:
        # Every rank has the same map. A script that never reached its model must not wipe an earlier run's.
        if (
            save_to is not None
            and os.environ.get("RANK", "0") == "0"
            and (precision.has_models or not save_to.exists())
        ):
            precision.map.save(save_to)

    loop = Loop(stop=lambda: refuse("The run was stopped."))
    at_exit(loop.close)
    keep_to_one_process(loop, refuse)
    # With a GPU, a model on the CPU keeps the CPU's own kernels.
    if pretends_gpu(None):
        loop.hold(as_on_a_gpu(None, script.package))
    precision = put_under(loop, given, save if catch else None, Need() if amp else None, refuse)
    crash = script.execute().crash
    save()
    if crash is None and (unused := precision.unused_entries()):
        warnings.warn(f"The map's entry {unused[0]!r} matches no model that the script called.", stacklevel=1)
    return crash


def put_under(
    loop: Loop,
    given: PrecisionMap | None,
    on_promote: Callable[[], None] | None,
    amp: Need | None,
    refuse: Callable[[str], NoReturn],
) -> ScriptPrecision:
    """Have the loop run under the map. With `on_promote`, catch is on."""
    precision = ScriptPrecision(given or PrecisionMap(), on_promote)
    loop.hold(also_emulating(FORMATS[precision.given.dtype].dtype))
    keep_pickles_plain(loop)
    if amp:
        turn_bf16_blocks_to_fp16(loop, amp)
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
