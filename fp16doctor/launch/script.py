"""Runs the user's script in this process, as `python train.py` or `python -m package.module` would."""

import contextlib
import functools
import importlib.machinery
import os
import runpy
import shlex
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch

from fp16doctor.errors import InputError, is_out_of_memory
from fp16doctor.loop.patching import wrapped
from fp16doctor.workload.model_file import read_code


class Stop(BaseException):
    """Ends the script early. It is no Exception, so that the script's own handlers let it by."""


class Ending(NamedTuple):
    """The script's own exception, if it had one, and its global names if it ran to its end."""

    crash: BaseException | None = None
    names: dict[str, Any] | None = None


@dataclass(frozen=True)
class Script:
    """A file or, with `is_module`, a module's dotted name, and its own arguments."""

    target: str
    arguments: tuple[str, ...] = ()
    is_module: bool = False

    def __str__(self) -> str:
        return f"-m {self.target}" if self.is_module else self.target

    def command(self) -> str:
        return shlex.join(["-m"] * self.is_module + [self.target, *self.arguments])

    @property
    def package(self) -> str | None:
        return self.target.partition(".")[0] if self.is_module else None

    def path(self) -> Path:
        """Raises InputError if there is no such script. Unlike an import, this runs no `__init__.py`."""
        path = self._module_path() if self.is_module else Path(self.target)
        read_code(path)
        return path.resolve()

    def execute(self, on_workers: Callable[[str], None] = warnings.warn) -> Ending:
        """`on_workers` is told if the script starts processes of its own to train in."""
        path, process = self.path(), os.getpid()
        try:
            with (
                _as_main(self, Path.cwd() if self.is_module else path.parent),
                _no_saving_after_stop(),
                wrapped(torch.multiprocessing, "spawn", functools.partial(_spawn, on_workers)),
            ):
                if self.is_module:
                    ending = Ending(None, runpy.run_module(self.target, run_name="__main__", alter_sys=True))
                else:
                    ending = Ending(None, runpy.run_path(str(path), run_name="__main__"))
        except Stop:
            ending = Ending()
        except (Exception, SystemExit) as error:
            if is_out_of_memory(error):
                raise
            ending = Ending(None if isinstance(error, SystemExit) and not error.code else error)
        if os.getpid() != process:
            _end_forked_child(ending.crash)
        return ending

    def _module_path(self) -> Path:
        folders, spec = [str(Path.cwd()), *sys.path], None
        for part in (*self.target.split("."), "__main__"):
            spec = importlib.machinery.PathFinder.find_spec(part, folders) if part else None
            if spec is None or spec.submodule_search_locations is None:
                break
            folders = list(spec.submodule_search_locations)
        if spec is None or spec.origin is None or part not in ("__main__", self.target.rpartition(".")[2]):
            raise InputError(f"There is no module {self.target} to run, in this folder or installed.")
        return Path(spec.origin)


def exit_status(crash: BaseException | None) -> int:
    """What Python would exit with."""
    if isinstance(crash, SystemExit) and isinstance(crash.code, int):
        return crash.code
    return int(crash is not None)


@contextlib.contextmanager
def _as_main(script: Script, root: Path) -> Iterator[None]:
    argv, folder = sys.argv, Path.cwd()
    sys.argv = [script.target, *script.arguments]
    # It stays there, as a model that is run again may import its neighbours only then.
    sys.path.insert(0, str(root))
    try:
        yield
    finally:
        sys.argv = argv
        os.chdir(folder)


@contextlib.contextmanager
def _no_saving_after_stop() -> Iterator[None]:
    """A `finally` block would save a model that has barely trained, perhaps over a good one."""

    def unless_stopping(original: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(stop := sys.exception(), Stop):
            raise stop
        return original(*args, **kwargs)

    with wrapped(torch, "save", unless_stopping), wrapped(safetensors.torch, "save_file", unless_stopping):
        yield


def _end_forked_child(crash: BaseException | None) -> None:
    """It has left the script, and must not go on to write a report of its own."""
    if isinstance(crash, Exception):
        traceback.print_exception(crash)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(exit_status(crash))


def _spawn(
    on_workers: Callable[[str], None],
    original: Callable[..., Any],
    fn: Callable[..., Any],
    args: Any = (),
    nprocs: int = 1,
    join: bool = True,
    *more: Any,
    **options: Any,
) -> Any:
    """A lone worker runs in this process, where it can be followed. The names are those of torch's arguments."""
    if nprocs == 1 and join:
        fn(0, *args)
        return None
    on_workers(
        f"The script spawns {nprocs} processes, which fp16doctor cannot follow. Give it one GPU, as with "
        "CUDA_VISIBLE_DEVICES=0, or start its ranks with torchrun."
    )
    return original(fn, args, nprocs, join, *more, **options)
