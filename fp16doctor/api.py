"""The Python API for notebooks: `capture`, `scan` and `tune`, which run in the caller's own process."""

import contextlib
import dataclasses
import html
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from fp16doctor.analysis.thresholds import DEFAULT_HEADROOM
from fp16doctor.diagnosis.selection import choose
from fp16doctor.errors import OUT_OF_MEMORY, InputError, is_out_of_memory
from fp16doctor.listeners.capture.capture import Capture
from fp16doctor.records.files import StrPath
from fp16doctor.records.map_file import as_map, dtype_for, mode_for
from fp16doctor.records.report import Report
from fp16doctor.records.request import MAX_COUNT
from fp16doctor.records.tuning import Tuning
from fp16doctor.replay.step_runner import Settings
from fp16doctor.reporting.html import pages
from fp16doctor.reporting.terminal import report as report_text
from fp16doctor.reporting.terminal import tuning as tuning_text
from fp16doctor.reporting.terminal.parts import as_text
from fp16doctor.runtime.precision import MapSource
from fp16doctor.scanning import scan as scanning
from fp16doctor.workload.workload import Workload

Batches = Iterable[Any] | Callable[[], Iterable[Any]]
Loss = Callable[[Any, Any], torch.Tensor]
BuildOptimizer = Callable[[Any], torch.optim.Optimizer] | None


class ScanResult(Report):
    """A report that prints as the command does."""

    def __repr__(self) -> str:
        return as_text(report_text.render(self, width=100, with_next=False))

    def _repr_html_(self) -> str:
        return _framed(pages.report_page(self))


class TuneResult(Tuning):
    """The result of `tune`. Its `map` is None if nothing passed, and `failure` says why."""

    def save(self, path: StrPath) -> None:
        """Write the precision map as JSON."""
        as_map(self).save(path)

    def __repr__(self) -> str:
        return as_text(tuning_text.render(self, None))

    def _repr_html_(self) -> str:
        return _framed(pages.tuning_page(self))


def capture(steps: int = 16, *, skip: int = 0) -> Capture:
    """Capture a training loop's steps for `scan` and `tune`. The `with` block ends quietly once it has them.

    While it captures, the loop runs in FP32 and its optimizers change nothing.

    Args:
        steps: How many backward passes to capture. `scan` takes 8 by default, and `tune` 8 more for its proof.
        skip: Let the loop first train for this many optimizer steps, as it is written.
    """
    _refuse_huge_counts(steps=steps)
    return Capture(steps, skip)


def scan(
    model: nn.Module | Capture,
    batches: Batches | None = None,
    loss: Loss | None = None,
    *,
    steps: int = 8,
    seed: int = 0,
    precision_map: MapSource = None,
    mode: str | None = None,
    device: str | None = None,
    build_optimizer: BuildOptimizer = None,
    dtype: str | None = None,
) -> ScanResult:
    """Run a training step in FP32 and in FP16, and name what FP16 breaks. The model is left as it was.

    Args:
        model: The model, as it is loaded for training or inference. Several go in one `nn.ModuleDict`.
            Or the result of `capture`, which needs no `batches` or `loss`.
        batches: Any iterable of batches, or a function that returns one.
        loss: `loss(model, batch)` runs the forward pass and returns a scalar, or in inference mode any tensors.
        steps: How many batches to run.
        seed: For dropout and every other random draw.
        precision_map: A map, its file, or a result of `tune`. The verdict is then about training under it.
        mode: "autocast", "master", "memory-efficient" or "inference". The default is the map's, or else "autocast".
        device: "cuda", "cuda:N", or "cpu", where CUDA's numerics are emulated. The default is a GPU if there is one.
        build_optimizer: `build_optimizer(model)` returns an optimizer, so that the weights move between batches.
        dtype: The format to judge: "fp16" or "bf16". The default is the map's, or else "fp16".

    Returns:
        A report with a `verdict` and `findings`, which prints as the command does.
    """
    _refuse_huge_counts(steps=steps)
    given = None if precision_map is None else as_map(precision_map)
    workload = _workload(model, batches, loss, build_optimizer)
    settings = Settings(steps, seed, device, dtype_for(given, dtype))
    with _saying_what_to_lower():
        return ScanResult(**vars(scanning.scan(workload, settings, given, mode_for(given, mode), choose())))


def tune(
    model: nn.Module | Capture,
    batches: Batches | None = None,
    loss: Loss | None = None,
    *,
    steps: int = 8,
    seed: int = 0,
    mode: str = "autocast",
    device: str | None = None,
    build_optimizer: BuildOptimizer = None,
    headroom: float = DEFAULT_HEADROOM,
    keep_fp32: Sequence[str] = (),
    keep_fp16: Sequence[str] = (),
    trials: int = 100,
    verify: int = 0,
    dtype: str = "fp16",
    rescale: bool = False,
) -> TuneResult:
    """Find the fewest modules to keep in FP32, and the scaler's settings. The model is left as it was.

    Args:
        model: The model, as it is loaded for training or inference. Several go in one `nn.ModuleDict`.
            Or the result of `capture`, which needs no `batches` or `loss`.
        batches: Any iterable of batches, or a function that returns one. The proof needs `steps` further ones.
        loss: `loss(model, batch)` runs the forward pass and returns a scalar, or in inference mode any tensors.
        steps: How many batches each trial runs.
        seed: For dropout and every other random draw, and for the search.
        mode: "autocast", or "master", "memory-efficient" or "inference", in which the weights are stored in FP16.
        device: "cuda", "cuda:N", or "cpu", where CUDA's numerics are emulated. The default is a GPU if there is one.
        build_optimizer: `build_optimizer(model)` returns an optimizer, so that the weights move between batches.
        headroom: Every FP16 value must stay this many times below FP16's largest.
        keep_fp32: Names or patterns of modules that must be in FP32.
        keep_fp16: Names or patterns of modules that must not be.
        trials: The most sets of modules to try.
        verify: Then train for this many steps in FP32, in plain FP16 and under the map, and compare the losses.
        dtype: The format to tune for: "fp16" or "bf16".
        rescale: Where a power of two cures a fault and passes the same proof, use that and not FP32.

    Returns:
        A result to `save`, or to pass to `apply`.
    """
    from fp16doctor.tuning import tuner

    _refuse_huge_counts(steps=steps, verify=verify)
    pins = [(names,) if isinstance(names, str) else tuple(names) for names in (keep_fp32, keep_fp16)]
    options = tuner.Options(mode_for(None, mode), headroom, pins[0], pins[1], trials, verify=verify, rescale=rescale)
    workload = _workload(model, batches, loss, build_optimizer)
    with _saying_what_to_lower():
        return TuneResult(**vars(tuner.tune(workload, Settings(steps, seed, device, dtype_for(None, dtype)), options)))


def _refuse_huge_counts(**counts: int) -> None:
    for name, count in counts.items():
        if count > MAX_COUNT:
            raise InputError(f"{name} is {count:,}, but must be at most {MAX_COUNT:,}.")


@contextlib.contextmanager
def _saying_what_to_lower() -> Iterator[None]:
    """Add a note to an out-of-memory error that says how to use less."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            error.add_note(OUT_OF_MEMORY)
        raise


def _workload(
    model: nn.Module | Capture, batches: Batches | None, loss: Loss | None, build_optimizer: BuildOptimizer
) -> Workload:
    if isinstance(model, Capture):
        if batches is not None or loss is not None:
            raise InputError("Captured steps hold their own batches and loss.")
        return dataclasses.replace(model.workload("captured steps"), build_optimizer=build_optimizer)
    if batches is None:
        raise InputError("Give a model with its batches and loss, or the result of fp16doctor.capture().")
    if not callable(loss):
        raise InputError(f"loss must be a function of (model, batch), not {type(loss).__name__}.")
    return Workload(type(model).__name__, lambda: model, _repeatable(batches), loss, build_optimizer, borrowed=True)


def _repeatable(batches: Batches) -> Callable[[], Iterable[Any]]:
    """Return a function that gives the batches from the start on each call. An iterator's are cached for that."""
    if callable(batches):
        return batches
    if not isinstance(batches, Iterator):
        return lambda: batches
    seen: list[Any] = []

    def again() -> Iterator[Any]:
        yield from itertools.islice(seen, len(seen))
        for batch in batches:
            seen.append(batch)
            yield batch

    return again


def _framed(page: str) -> str:
    """Wrap an HTML page in an iframe, so that its styles and the notebook's do not mix."""
    style = "width:100%;height:720px;border:0"
    return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(page)}"></iframe>'
