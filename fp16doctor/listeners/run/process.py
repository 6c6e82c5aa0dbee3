"""Starts a script for `run`, and puts each of its processes under the map once that imports torch.

Torch reads variables such as OMP_NUM_THREADS as it is imported, and a script may set them first. So nothing here
imports torch before the script does.
"""

import contextlib
import importlib
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import wrapt

from fp16doctor.errors import InputError
from fp16doctor.launch import children
from fp16doctor.launch.script import Ending, Script
from fp16doctor.records.precision_map import PrecisionMap
from fp16doctor.runtime.off_switch import is_switched_off

if TYPE_CHECKING:
    from fp16doctor.listeners.run.runner import Training

# The libraries that fp16doctor patches. That cannot be done halfway through their import, where they import torch.
PATCHED_LIBRARIES = ("accelerate", "transformers", "ultralytics", "lightning", "lightning_fabric", "pytorch_lightning")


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
    at_exit(process.close)
    ending = script.execute(BaseException)
    process.end(ending)
    return ending.crash


@dataclass
class _Process:
    """One of the script's processes, as a `children.Follower`. Its ranks get copies of this."""

    given: PrecisionMap | None
    catch: bool
    amp: bool
    save_to: Path | None
    refuse: Callable[[str], NoReturn]
    follows_daemons: bool = True

    def __reduce__(self) -> tuple[Any, ...]:
        return _Process, tuple(getattr(self, one.name) for one in fields(self))

    def arrive(self) -> None:
        self._training: Training | None = None
        self._thread, self._undo = threading.get_ident(), contextlib.ExitStack()
        # Whether the script has no other process, which might be the one that calls its models.
        self._is_alone = True
        self._undo.enter_context(children.followed(self))
        sys.meta_path.insert(0, _TorchFirst)
        self._undo.callback(_TorchFirst.remove)
        wrapt.register_post_import_hook(self._on_torch, "torch")

    def started(self, process: int, kind: str) -> None:
        self._is_alone = False

    def begin(self, kind: str) -> None:
        self._is_alone = False
        if self._training is not None:
            # A fork has its parent's.
            self._training.rank = None

    def end(self, ending: Ending) -> None:
        if self._training is not None:
            self._training.end(is_complete=ending.crash is None, is_alone=self._is_alone)

    def close(self) -> None:
        """Lift the map, and put back all that was patched."""
        self._undo.close()

    def _on_torch(self, _: object) -> None:
        from fp16doctor.listeners.run.runner import Training

        _TorchFirst.remove()
        try:
            self._training = Training(self.given, self.catch, self.amp, self.save_to, self.refuse, self._thread)
        except InputError as error:
            self.refuse(str(error))
        self._undo.callback(self._training.loop.close)


class _TorchFirst:
    """An import finder that finds nothing, but imports torch ahead of each of the `PATCHED_LIBRARIES`."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name in PATCHED_LIBRARIES:
            importlib.import_module("torch")

    @classmethod
    def remove(cls) -> None:
        # A new list, since an import may be going through the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not cls]
