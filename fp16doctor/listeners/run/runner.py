"""Script and map → a training run."""

import contextlib
import os
import warnings
from pathlib import Path

import torch

from fp16doctor.emulation.dtypes import also_emulating
from fp16doctor.emulation.switch import as_on_a_gpu
from fp16doctor.errors import InputError
from fp16doctor.formats import FORMATS
from fp16doctor.launch.script import Script
from fp16doctor.listeners.run.listener import Takeover
from fp16doctor.listeners.run.plain_pickles import plain_pickles
from fp16doctor.listeners.run.precision import Governor
from fp16doctor.records.precision_map import PrecisionMap
from fp16doctor.runtime.precision import is_switched_off


def run(script: Script, given: PrecisionMap | None, catch: bool, save_to: Path | None) -> BaseException | None:
    """Gives the script's own exception, if it had one."""
    if given is not None and given.mode in ("master", "memory-efficient"):
        raise InputError(
            f"In mode {given.mode!r} the optimizer must be replaced, which run cannot do. Call fp16doctor.apply() and "
            "precision.prepare() in the script, or tune in autocast mode."
        )
    if is_switched_off():
        return script.execute().crash

    def save() -> None:
        # Every rank has the same map.
        if save_to is not None and os.environ.get("RANK", "0") == "0":
            governor.map.save(save_to)

    governor = Governor(given or PrecisionMap(), catch, save)
    takeover = Takeover(governor, keeps_scaler_settings=given is None)
    # With a GPU, a model on the CPU keeps the CPU's own kernels.
    surroundings = contextlib.nullcontext() if torch.cuda.device_count() else as_on_a_gpu(None, script.package)
    with (
        surroundings,
        also_emulating(FORMATS[governor.given.dtype].dtype),
        plain_pickles(),
        takeover.installed(),
        contextlib.closing(governor),
    ):
        crash = script.execute(takeover.refuse).crash
        if takeover.refusal is not None:
            raise InputError(takeover.refusal)
        save()
    if crash is None and (unused := governor.unused_entries()):
        warnings.warn(f"The map's entry {unused[0]!r} matches no model that the script called.", stacklevel=1)
    return crash
